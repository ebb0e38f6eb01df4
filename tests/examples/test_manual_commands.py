"""Runs the manual's examples that are not Python: commands, C and JSON."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from cli.small_graphs import write_model
from manual import ROOT, blocks, commands

import leanlstm
from leanlstm.cli import bench, bench_model, main
from leanlstm.search.stages import conclusion

pytest.importorskip("onnxruntime")

EXAMPLES = [line for line in commands("leanlstm ") if "[" not in line and "--operator-library" not in line]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "SECONDS_PER_SHAPE", 0.01)
    monkeypatch.setattr(bench_model, "SECONDS", 0.02)
    monkeypatch.setattr(conclusion, "is_a_gain", lambda gain: True)  # so that no test depends on who wins a race


def encoder(run, rng):
    write_model("encoder.onnx", hidden=32)
    np.savez("mels.npz", calibration=rng.standard_normal((24, 9, 3), np.float32), test=np.zeros(1))
    assert run("--minutes", "0.1")["samples"] == 24
    feeds = {"x": rng.standard_normal((1, 9, 3), np.float32)}
    session = leanlstm.load("fast.safetensors", like="encoder.onnx")
    np.testing.assert_allclose(session.run(None, feeds)[0], leanlstm.Model("encoder.onnx")(**feeds), atol=0.05)


def write_with_one_state(path, features, given, made):
    """Its LSTM carries only h."""
    model = onnx.load(write_model(path, (1, 1, features), state=True))
    graph, lstm = model.graph, model.graph.node[1]
    del graph.input[2], graph.output[2], lstm.input[6], lstm.output[2]
    graph.input[1].name = lstm.input[5] = given
    graph.output[1].name = lstm.output[1] = made
    onnx.save(model, path)


def detector(run, rng):
    write_with_one_state("vad.onnx", 3, "state", "stateN")
    Path("clips").mkdir()
    for index in range(24):
        np.save(f"clips/{index}.npy", rng.standard_normal((5, 3), np.float32))
    found = run("--minutes", "0.1")
    assert (found["samples"], found["error"] <= 0.02) == (24, True)
    assert "vad.onnx" in Path("report.html").read_text("utf-8")


def checked(run, rng):
    write_with_one_state("vad.onnx", 3, "state", "stateN")
    Path("new-clips").mkdir()
    np.save("new-clips/0.npy", clip := rng.standard_normal((5, 1, 1, 3), np.float32))
    model = leanlstm.Model("vad.onnx", state={"stateN": "state"})
    leanlstm.save(leanlstm.optimize(model, [clip], minutes=0.1).model, "fast.safetensors")
    assert run()["passed"]


def weather(run, rng):
    write_model("model.onnx", ("n", "t", 2))
    rows = [f"2020-01-{1 + at // 24:02} {at % 24:02}:00,{rng.random():.3f},{rng.random():.3f}" for at in range(48)]
    Path("weather.csv").write_text("\n".join(["timestamp,rain,wind", *rows]))
    found = run()
    assert found["feeds"] == {"x": [1, 24, 2]}
    assert commands("leanlstm:")[0] in found["log"]


def shapes(run, _):
    assert [len(each["seconds"]) >= 4 for each in run()["shapes"].values()] == [True, True]


def keras(run, rng):
    pytest.importorskip("h5py")
    with zipfile.ZipFile(ROOT / "tests/keras_files/saved/whole.zip") as archive:
        Path("model.keras").write_bytes(archive.read("forecaster.keras"))
    np.save("inputs.npy", x := rng.standard_normal((30, 40, 4), np.float32))
    run("--minutes", "0.1")
    np.testing.assert_allclose(leanlstm.load("fast.safetensors")(x), leanlstm.Model("model.keras")(x), atol=0.05)


CASES = {"encoder.onnx": encoder, "vad.onnx": detector, "model.onnx": weather, "--shape": shapes, "model.keras": keras}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("line", EXAMPLES)
def test_every_command_gives_the_right_result(line, rng, capsys):
    def run(*more):
        code = main([*shlex.split(line), *more, "--json"])
        out, err = capsys.readouterr()
        assert code == 0, err
        return json.loads(out) | {"log": err}

    (checked if line.startswith("check") else CASES[line.split()[1]])(run, rng)


@pytest.mark.parametrize("line", commands("python benchmarks/"))
def test_every_benchmark_that_is_named_exists_with_those_options(line):
    source = (ROOT / "benchmarks" / line.split()[0]).read_text("utf-8")
    assert all(f'"{option}"' in source for option in re.findall(r"--[a-z-]+", line))


@pytest.mark.parametrize("machines", [1, 2])
def test_the_torchrun_commands_train_one_model(machines):
    """Two agents on loopback stand for the four machines."""
    pytest.importorskip("torch")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    line = re.findall(r"^torchrun (.*)", blocks("distributed.md", "sh")[0].replace("\\\n", ""), re.M)[machines - 1]
    words = line.replace("--nnodes 4", "--nnodes 2").replace("HOST:29400", address).split()
    Path("examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}

    def agent(index):
        own = ["--local-addr=127.0.0.1", f"--rdzv-conf=is_host={not index}"]
        command = [sys.executable, "-m", "torch.distributed.run", *own, *words]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True, timeout=300).stdout

    with ThreadPoolExecutor() as pool:
        (error,) = re.findall(r"error: (\S+)", "".join(pool.map(agent, range(machines))))
    assert float(error) < 0.1  # the targets' variance is 0.5


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_lines_of_c_stream_a_frame(capsys):
    write_with_one_state("model.onnx", 257, "h", "hn")
    leanlstm.save(whole := leanlstm.Model("model.onnx", state={"hn": "h"}), "fast.safetensors")
    lines = blocks("c.md", "c")[0].replace("frame[257];", "frame[257] = {1, 2};")
    use = 'void use(const void* y) { printf("%.9g", *(const float*)y); }'
    Path("lines.c").write_text(f"#include <leanlstm.h>\n#include <stdio.h>\n{use}\nint main(void) {{\n{lines}}}\n")
    main(["config", "--cflags", "--libs"])
    subprocess.run(["cc", "lines.c", *shlex.split(capsys.readouterr().out), "-o", "lines"], check=True)
    frame = np.pad(np.float32([[[1, 2]]]), [(0, 0), (0, 0), (0, 255)])
    assert np.float32(subprocess.check_output("./lines")) == whole.stream()(frame).flat[0] != 0


def test_the_plan_is_one():
    plan = leanlstm.Plan.from_json(blocks("plans.md", "json")[0])
    assert (plan.widths, plan.maps["words"].bands) == ({"lstm.l0": 96}, ((500, 200), (1500, 96)))


def test_the_manifest_is_what_save_writes():
    torch, safetensors = map(pytest.importorskip, ("torch", "safetensors"))
    layers = {"lstm": torch.nn.LSTM(4, 128), "head": torch.nn.Linear(128, 128, bias=False)}
    fast = leanlstm.accelerate(torch.nn.ModuleDict(layers | {"embedding": torch.nn.Embedding(3, 4)}))
    leanlstm.save(fast, "fast.safetensors")
    with safetensors.safe_open("fast.safetensors", "np") as file:
        written = next(json.loads(text) for text in file.metadata().values() if text.startswith("{"))
    shown = json.loads(blocks("file-format.md", "json")[0])
    del shown["parts"]["lstm"]["layers"][0][0]["recurrent"][0]["scales"]  # that matrix is int8 there
    assert shown["parts"] == written["parts"]
    assert shown["tensors"].items() <= written["tensors"].items()
