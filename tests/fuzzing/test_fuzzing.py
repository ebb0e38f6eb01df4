import shutil
import subprocess
import sys
from pathlib import Path

import frozen_job
import torch


def test_a_short_run_of_each_fuzzer_finds_nothing():
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), "--cases", "100"]
    done = subprocess.run(
        [*command, "model", "graph", "plan", "checkpoint", "samples", "onnx"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("100 cases") == len(done.stdout.splitlines()) > 0


def test_a_checkpoint_of_version_1_resumes_for_ever(tmp_path, capsys):
    model = frozen_job.job(shutil.copy(frozen_job.FILE, tmp_path), steps=6)
    assert "at step 6 of 12" in capsys.readouterr().err
    torch.testing.assert_close(
        model(frozen_job.X[1])[0], torch.tensor([-0.0313, -0.33165, -0.22418]), rtol=0, atol=1e-4
    )
