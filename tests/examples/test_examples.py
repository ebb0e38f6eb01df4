import http.client
import os
import re
import runpy
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from c_library.voice_detector import RATE, chances, detector, noise, windows
from fresh_process import run_python

import leanlstm
from leanlstm.machine.shapes import Shape

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(os.fspath(EXAMPLES / name), run_name="__main__")


def test_the_training_example_learns_and_resumes(tmp_path, monkeypatch, capsys):
    for _ in range(2):
        run_example(monkeypatch, "train_on_many_machines.py", tmp_path)
    out, err = capsys.readouterr()
    first, second = map(float, re.findall(r"error: (\S+)", out))
    assert first == second < 0.05  # the targets' variance is 0.5
    assert err.count("epoch 1/8") == err.count("resumed") == 1
    assert leanlstm.load(tmp_path / "forecaster.safetensors").network.inputs == 1


@pytest.mark.filterwarnings("ignore")
def test_the_lightning_forecaster_learns_and_ships_without_torch(tmp_path, monkeypatch, capsys):
    for name in "lightning", "onnxruntime":
        pytest.importorskip(name)
    run_example(monkeypatch, "lightning_forecaster.py", tmp_path / "model", "--minutes", 0.03)
    assert float(re.search(r"mean squared error: (\S+)", capsys.readouterr().out)[1]) < 0.06  # of a variance of 0.6
    code = f"""
        import sys
        sys.modules["torch"] = sys.modules["onnx"] = None
        import leanlstm, numpy
        print(leanlstm.load({os.fspath(tmp_path / "model")!r})(numpy.zeros((3, 20, 1))).shape)
    """
    assert run_python(code).strip() == "(3, 6)"


def test_the_demo_model_can_be_trained_again(tmp_path, monkeypatch, capsys):
    import torch

    (tmp_path / "text").write_text("To be, or not to be.\n\n" * 4000)
    for setting in ("set_num_threads", "set_flush_denormal"):  # they would outlast the test
        monkeypatch.setattr(torch, setting, lambda _: None)
    run_example(monkeypatch, "train_demo_model.py", tmp_path / "text", tmp_path / "out", "--updates", 12)
    assert float(re.search(r"held-out loss (\S+)", capsys.readouterr().out)[1]) < 3  # a blind guess gives 4.2
    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == ["held_out.txt", "model.safetensors"]


@contextmanager
def serving(model, tmp_path):
    leanlstm.save(model, tmp_path / "model")
    command = [sys.executable, EXAMPLES / "serve.py", tmp_path / "model", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(int(found[1]) for line in process.stderr if (found := re.search(r"127\.0\.0\.1:(\d+)", line)))

            def ask(method, path, body=b""):
                connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
                connection.request(method, path, bytes(body))
                response = connection.getresponse()
                return response.status, response.read()

            yield ask
        finally:
            process.terminate()


@pytest.fixture
def server(tmp_path, rng):
    engine = leanlstm.Engine(Shape(3, 8, 2, 1, 1).random_network(rng))
    with serving(engine, tmp_path) as ask:
        yield engine, ask


def test_the_server_streams_a_whole_model(tmp_path):
    bodies = [safetensors.numpy.save({"input": each, "sr": np.array(RATE)}) for each in windows(noise(1500))]
    with serving(detector(), tmp_path) as ask:
        answers = [ask("POST", "/streams/a", bodies[0]), ask("POST", "/streams/a", bodies[1])]
        assert ask("POST", "/streams/a", b"nonsense")[0] == 400
        assert ask("POST", "/streams/a", safetensors.numpy.save({"sr": np.array(RATE)}))[0] == 400
        answers += [ask("POST", "/streams/a", bodies[2]), ask("POST", "/run", bodies[0])]
    found = [safetensors.numpy.load(body)["output"][0, 0] for _, body in answers]
    assert found == list(chances(detector(), noise(1500))[[0, 1, 2, 0]])


def test_the_server_keeps_a_stream_for_each_client(server, rng):
    engine, ask = server
    x = rng.standard_normal((2, 6, 3), np.float32)
    whole = [(200, engine.stream().run(each)[-1].tobytes()) for each in x]
    for client, frames in enumerate(x):
        ask("POST", f"/streams/{client}", frames[:4])
    assert ask("POST", "/streams/0", b"12345")[0] == 400
    assert ask("POST", "/streams/0", x[0] * np.nan)[0] == 400
    assert [ask("POST", f"/streams/{client}", frames[4:]) for client, frames in enumerate(x)] == whole
    assert [ask("DELETE", "/streams/0")[0] for _ in range(2)] == [204, 404]
    assert ask("POST", "/streams/0", x[1]) == ask("POST", "/run", x[1]) == whole[1]
