"""Eighteen deployed ONNX models through one and the same call of `optimize`, raced against ONNX Runtime and its int8.

    python benchmarks/deployed_models.py FOLDER [NAME ...] [--out RESULTS] [--write]

FOLDER holds real_models.py and more_models.py, which have the models' inputs and do the measuring. With --write, the
table replaces the README's.
"""

import argparse
import logging
import sys
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
from report import heading, table, write_into

import leanlstm

FIRST_TEN = {
    "speaker": ("Resemblyzer", "speaker encoder", "Resemble AI"),
    "silero": ("Silero VAD", "voice detector", "the Silero team"),
    "dtln-1": ("DTLN, stage 1", "speech denoiser", "Nils Westhausen"),
    "dtln-2": ("DTLN, stage 2", "speech denoiser", "Nils Westhausen"),
    "nsnet2": ("NSNet2", "speech denoiser", "Sebastian Braun and Ivan Tashev"),
    "gtcrn": ("GTCRN", "speech denoiser", "Xiaobin Rong et al."),
    "thai-encoder": ("thai2rom encoder", "Thai romanisation", "PyThaiNLP"),
    "thai-decoder": ("thai2rom decoder", "Thai romanisation", "PyThaiNLP"),
    "g2p-encoder": ("g2p_en encoder", "English pronunciation", "Kyubyong Park and Jongseok Kim"),
    "g2p-decoder": ("g2p_en decoder", "English pronunciation", "Kyubyong Park and Jongseok Kim"),
}
ABOUT = FIRST_TEN | {
    "deepfilter-encoder": ("DeepFilterNet 3, encoder", "speech denoiser", "Hendrik Schröter et al."),
    "deepfilter-gains": ("DeepFilterNet 3, gains", "speech denoiser", "Hendrik Schröter et al."),
    "deepfilter-taps": ("DeepFilterNet 3, taps", "speech denoiser", "Hendrik Schröter et al."),
    "pyannote": ("PyanNet", "speaker segmentation", "Hervé Bredin et al."),
    "plcmos": ("PLCMOS", "speech quality", "Microsoft"),
    "nakdimon": ("Nakdimon", "Hebrew vowel points", "Elazar Gershuni"),
    "rnnoise": ("RNNoise", "speech denoiser", "Jean-Marc Valin"),
    "unitree": ("G1 policy", "a robot's walk", "Unitree Robotics"),
}


def open_cases(parser: argparse.ArgumentParser, folder: Path) -> ModuleType:
    """real_models.py, with the cases of more_models.py added to its own."""
    if not (folder / "real_models.py").is_file():
        parser.error(f"{folder / 'real_models.py'} is missing")
    sys.path.insert(0, str(folder))
    cases = import_module("real_models")
    cases.CASES |= import_module("more_models").CASES
    return cases


def run_clip(model: leanlstm.Model, clip: list[dict[str, np.ndarray]]) -> list[Any]:
    """What each call gives that is not state."""
    carried = model.state.values()
    call = model.stream(**{name: clip[0][name] for name in carried}) if carried else model
    return [call(**{name: x for name, x in feeds.items() if name not in carried}) for feeds in clip]


def outputs_of(model: leanlstm.Model, clips: list[Any]) -> dict[str, np.ndarray]:
    """Each of those over all the clips."""
    names = [port.name for port in model.outputs if port.name not in model.state]
    calls = [each if names[1:] else [each] for clip in clips for each in run_clip(model, clip)]
    return {name: np.concatenate([each[at].ravel() for each in calls]) for at, name in enumerate(names)}


def measure(cases: ModuleType, name: str, minutes: float, out: Path | None) -> Any:
    """Also prints the search's own account, and saves the result: as a `Model` where all of it runs in the engine."""
    case, results, optimize = cases.CASES[name](), [], leanlstm.optimize

    def kept(*arguments: Any, **options: Any) -> Any:
        results.append(optimize(*arguments, **options))
        return results[-1]

    with mock.patch.object(leanlstm, "optimize", kept):
        found = cases.measure(name, case, minutes)
    for result in results:
        print(result, end="\n\n", flush=True)
        if out is not None:
            try:
                model = leanlstm.Model(result, state=case.state or None)
            except ValueError:
                model = result.model
            leanlstm.save(model, out / f"{name}.safetensors")
    return found


def summary(found: dict[str, Any]) -> str:
    rows = [
        [
            *ABOUT[name],
            f"{each.over_plain:.1f}x",
            f"{each.over_best:.1f}x" + f", {each.outcome}" * (each.outcome != "ok"),
        ]
        for name, each in found.items()
    ]
    means = [f"**{geometric_mean(each[column] for each in found.values()):.1f}x**" for column in (0, 1)]
    header = ["model", "task", "authors", "against ONNX Runtime", "against the best peer"]
    return table(header, [*rows, ["geometric mean", "", "", *means]], words=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="all by default")
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--out", type=Path, help="the folder for each result")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in ABOUT]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(ABOUT)}")
    if args.write and args.names:
        parser.error("--write is for all the models")
    if args.out is not None:
        args.out.mkdir(parents=True, exist_ok=True)
    cases = open_cases(parser, args.folder)
    logging.disable(logging.WARNING)  # ONNX Runtime's quantiser repeats its advice for every model
    found = {name: measure(cases, name, args.minutes, args.out) for name in args.names or ABOUT}
    print(cases.summary(found), text := f"{summary(found)}\n\n{heading(1)}.", sep="\n\n")
    if args.write:
        write_into("README.md", "deployed", text)


if __name__ == "__main__":
    main()
