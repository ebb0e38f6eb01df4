"""Real ONNX models in ONNX Runtime alone, and with their LSTM nodes in the engine.

    python benchmarks/onnx_models.py MODELS CLIP

MODELS holds the folders dtln, silero-vad, thai2rom and resemblyzer. CLIP is a file of speech at 16 kHz.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import deployed
import numpy as np
import soundfile
import speaker
import torch
from peers import race
from report import heading, microseconds, table

import leanlstm


def in_float32(folder: Path, clip: np.ndarray) -> str:
    rows = []
    for path, drive in deployed.drivers(folder, clip).items():
        sessions = {"theirs": deployed.stock(path), "ours": leanlstm.accelerate(path)}
        error = np.abs(drive(leanlstm.accelerate(path, include="*")) - drive(sessions["theirs"])).max()
        times = race({name: partial(drive, each) for name, each in sessions.items()}, rounds=31)
        nodes = f"{len(leanlstm.inspect(sessions['ours']).modules)} of {len(leanlstm.inspect(path).modules)}"
        speed = [*map(microseconds, times.values()), f"{times['theirs'] / times['ours']:.2f}x"]
        rows.append([f"{path.parent.name}/{path.stem}", nodes, *speed, f"{error:.0e}"])
    return table(["model", "nodes in the engine", "ONNX Runtime, µs", "leanlstm", "faster", "largest error"], rows)


def from_the_command_line(folder: Path, work: Path) -> str:
    model, _, test = speaker.load(folder)
    path, out, axes = work / "speaker.onnx", work / "fast.safetensors", {"mels": {0: "batch", 1: "steps"}}
    torch.onnx.export(model, (test[:1],), path, input_names=["mels"], dynamic_axes=axes, dynamo=False)
    options = ["--samples", folder / "mels.npz", "--array", "calibration", "--max-error", "0.04", "-o", out]
    subprocess.run([sys.executable, "-m", "leanlstm", "optimize", path, *options], check=True, stdout=sys.stderr)
    sessions = {"theirs": deployed.stock(path), "ours": leanlstm.load(out, like=path)}
    feeds = [{"mels": window.numpy()} for window in test.split(1)]
    times = race({name: partial(each.run, None, feeds[0]) for name, each in sessions.items()}, rounds=9)
    theirs, ours = (np.concatenate([each.run(None, one)[0] for one in feeds]) for each in sessions.values())
    cosines = (theirs * ours).sum(1)  # both are normalised
    return (
        f"The speaker encoder: {microseconds(times['theirs'])} µs in ONNX Runtime and {microseconds(times['ours'])} "
        f"optimised, {times['theirs'] / times['ours']:.2f}x; "
        f"mean cosine {cosines.mean():.5f}, lowest {cosines.min():.5f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("clip", type=Path)
    args = parser.parse_args()
    print(heading(1), in_float32(args.models, soundfile.read(args.clip, dtype="float32")[0]), sep="\n\n", end="\n\n")
    with tempfile.TemporaryDirectory() as work:
        print(from_the_command_line(args.models / "resemblyzer", Path(work)))


if __name__ == "__main__":
    main()
