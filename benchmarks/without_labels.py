"""What fine-tuning without labels adds to a search of NSNet2, at budgets that leave it some room.

    python benchmarks/without_labels.py FOLDER [--budgets 0.05 0.1]

FOLDER holds real_models.py. It trains on the speech between the samples, and never on that of the test speakers.
"""

import argparse
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import peers
import soundfile
import torch
from deployed_models import open_cases
from numpy.lib.stride_tricks import sliding_window_view
from report import heading, microseconds, table

import leanlstm

FRAMES, HOP, WINDOW = 100, 160, 320  # as in real_models.py


def training_clips(cases: ModuleType) -> list[np.ndarray]:
    paths = sorted((cases.SHARED / "data/librispeech_clips").glob("*/*.flac"))
    noise, found = np.random.default_rng(1), []
    for path in paths[: len(paths) * 3 // 5]:
        wave = soundfile.read(path, dtype="float32")[0]
        windows = sliding_window_view(wave + 0.003 * noise.standard_normal(len(wave), np.float32), WINDOW)[::HOP]
        powers = abs(np.fft.rfft(windows * np.hanning(WINDOW) ** 0.5)) ** 2
        rows = np.log10(powers.clip(1e-12)).astype(np.float32)[None]
        found += [rows[:, at : at + FRAMES] for at in range(FRAMES, len(windows) - 2 * FRAMES, FRAMES // 10)]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budgets", nargs="+", type=float, default=[0.05, 0.1])
    parser.add_argument("--minutes", type=float, default=2)
    args = parser.parse_args()
    cases = open_cases(parser, args.folder)
    torch.set_num_threads(1)
    case, train, rows = cases.nsnet2(), training_clips(cases), []
    clips, first_test = [clip[0]["input"] for clip in case.clips], len(case.clips) * 3 // 5
    samples, test, original = clips[:first_test], clips[first_test:], leanlstm.Model(case.path)
    expected = np.stack([original(clip) for clip in test])
    for budget in args.budgets:
        optimize = partial(leanlstm.optimize, original, samples, max_error=budget, minutes=args.minutes)
        models = {"no": optimize().model, "yes": optimize(train=train).model}
        times = peers.race({key: partial(each, test[0]) for key, each in models.items()}, rounds=9)
        for key, model in models.items():
            error = peers.relative_error(np.stack([model(clip) for clip in test]), expected)
            gain = times["no"] / times[key]
            rows.append([str(budget), key, microseconds(times[key]), f"{gain:.2f}x", f"{error:.3f}"])
    header = ["max_error", "trained", "µs", "faster", "error on the test clips"]
    print(heading(1), f"With {len(train)} training clips:", table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
