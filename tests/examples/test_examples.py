import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fresh_process import run_python

import leanlstm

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


def test_streams_outlive_a_replica_and_recordings_are_scored_on_a_ray_cluster(tmp_path):
    pytest.importorskip("ray")
    # With processes of its own too, so that none of the cluster outlives the test.
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*apart, "ip link set lo up"], check=False).returncode:
        pytest.skip("it needs ip, and a network namespace of its own")
    script = Path(__file__).with_name("on_a_cluster.py")
    command = [*apart, 'ip link set lo up && "$@"', "sh", sys.executable, script, tmp_path]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "PYTHONPATH": os.fspath(script.parents[1])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr[-3000:]  # Ray logs much before the cause
