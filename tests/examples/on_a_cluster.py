"""Runs both examples for Ray on a local cluster, in the folder that it is given. It must have only loopback."""

import http.client
import runpy
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.parquet
import ray.serve
import safetensors.numpy
from c_library.voice_detector import RATE, chances, detector, noise, windows, write_wav

EXAMPLES, PORT = Path(__file__).resolve().parents[2] / "examples", 8000


def post(body):
    """As a client does, it sends again what a lost replica did not answer."""
    for _ in range(300):
        connection = http.client.HTTPConnection("127.0.0.1", PORT, timeout=120)
        connection.request("POST", "/", body)
        if (response := connection.getresponse()).status < 500 and response.status != 408:
            break
        time.sleep(0.2)
    return response.status, response.read()


def listen(samples, before_frame):
    state, found = {}, []
    for at, window in enumerate(windows(samples)):
        before_frame(at)
        body = safetensors.numpy.save({"input": window, "sr": np.array(RATE), **state})
        answer = post(body)
        assert answer[0] == 200, answer
        state = safetensors.numpy.load(answer[1])
        found.append(state.pop("output")[0, 0])
    return found


def replicas():
    return [each for each in ray.util.list_named_actors(all_namespaces=True) if "SERVE_REPLICA" in each["name"]]


def check_serving(model, recordings):
    runpy.run_path(str(EXAMPLES / "serve.py"))["start"](model, 1, PORT)
    (first,) = replicas()
    frame = {"input": windows(noise())[0], "sr": np.array(RATE)}
    other = {f"state/{name}": each for name, each in detector(features=4).stream().state.items()}
    wrong = [{"sr": frame["sr"]}, frame | other, frame | {"input": frame["input"][0]}]
    wrong = [b"nonsense", *map(safetensors.numpy.save, wrong)]

    def disturb(at):
        assert post(wrong[at % len(wrong)])[0] == 400

    def kill(at):
        if at == 12:
            ray.kill(ray.get_actor(**first))

    with ThreadPoolExecutor(len(recordings)) as clients:
        found = list(clients.map(listen, recordings, [kill, *[disturb] * len(recordings)]))
    np.testing.assert_equal(found, [list(chances(model, each)) for each in recordings])
    assert first not in replicas()
    ray.serve.shutdown()


def check_scoring(model, recordings, folder):
    (folder / "sounds").mkdir()
    for at, samples in enumerate(recordings):
        write_wav(folder / "sounds" / f"{at}.wav", samples)
    runpy.run_path(str(EXAMPLES / "score_recordings.py"))["score"](model, folder / "sounds", folder / "scores", 1)
    rows = pyarrow.parquet.read_table(folder / "scores").sort_by("path")["speech"].to_pylist()
    np.testing.assert_equal(rows, [chances(model, each).tolist() for each in recordings])


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    folder, recordings = Path(sys.argv[1]), [noise(12_000 + 900 * at)[::-1] for at in range(8)]
    ray.init("local", num_cpus=3, include_dashboard=False, object_store_memory=100 << 20, _node_ip_address="127.0.0.1")
    check_serving(detector(), recordings)
    check_scoring(detector(), recordings, folder)
