"""Silero's voice detector in a C program, on libleanlstm and on ONNX Runtime: the first answer, and each later one.

    python benchmarks/without_python.py FOLDER --results RESULTS --prefix PREFIX --headers HEADERS

RESULTS is the --out of deployed_models.py. PREFIX is where CMake installed the shared library, and HEADERS holds
onnxruntime_c_api.h. ONNX Runtime's library is the one in its Python package. It needs Linux.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import peers
from deployed_models import open_cases
from report import heading, microseconds, table

import leanlstm

SOURCES = Path(__file__).parent / "c"
ROUNDS, CALLS = 21, 2000


class Run(NamedTuple):
    process_seconds: float
    call_seconds: float
    kilobytes: float
    chance: float


def built(name: str, headers: Path, library: Path, folder: Path) -> Path:
    (folder / f"lib{name}.so.1").symlink_to(library.resolve())
    options = [f"-I{headers}", library, f"-Wl,-rpath,{folder}", "-o", folder / name]
    subprocess.run(["cc", "-O2", SOURCES / f"silero_{name}.c", *options], check=True)
    return folder / name


def in_c(program: Path, model: Path, calls: int) -> Run:
    start = time.perf_counter()
    printed = subprocess.run([program, model, str(calls)], capture_output=True, check=True).stdout
    return Run(time.perf_counter() - start, *map(float, printed.split()))


def in_python(model: Path) -> tuple[float, float]:
    """The seconds of a call, and the last chance."""
    stream, window, rate = leanlstm.load(model).stream(), np.zeros((1, 576), np.float32), np.array(16000)
    start = time.perf_counter()
    for _ in range(CALLS):
        chance = stream(window, rate)
    return (time.perf_counter() - start) / CALLS, chance.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    for name in ("--results", "--prefix", "--headers"):
        parser.add_argument(name, type=Path, required=True)
    args = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    theirs = next(Path(peers.onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    libraries = {"onnxruntime": theirs, "leanlstm": args.prefix / "lib/libleanlstm.so"}
    headers = {"onnxruntime": args.headers, "leanlstm": args.prefix / "include"}
    original = open_cases(parser, args.folder).CASES["silero"]().path
    models = {"onnxruntime": original, "leanlstm": args.results / "silero.safetensors"}
    runs: dict[tuple[str, int], list[Run]] = {(name, calls): [] for name in libraries for calls in (1, CALLS)}
    python = []
    with tempfile.TemporaryDirectory() as folder:
        programs = {name: built(name, headers[name], each, Path(folder)) for name, each in libraries.items()}
        for _ in range(ROUNDS):
            for (name, calls), found in runs.items():
                found.append(in_c(programs[name], models[name], calls))
            python.append(in_python(models["leanlstm"]))

    def row(name: str) -> list[str]:
        first, later = (Run(*map(median, zip(*runs[name, calls], strict=True))) for calls in (1, CALLS))
        figures = libraries[name].stat().st_size / 1e6, first.process_seconds * 1e3, first.kilobytes * 1.024e-3
        return [name, *(f"{each:.1f}" for each in figures), microseconds(later.call_seconds)]

    header = ["", "library, MB", "a process with one call, ms", "its peak memory, MB", "a later call, µs"]
    same = np.float32(python[0][1]) == np.float32(runs["leanlstm", CALLS][0].chance)
    last = f"From Python a call takes {microseconds(median(each for each, _ in python))} µs"
    print(heading(1), table(header, map(row, libraries)), f"{last}; the same bits: {same}.", sep="\n\n")


if __name__ == "__main__":
    main()
