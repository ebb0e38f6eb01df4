"""Races this build against another on the nine standard shapes, to see whether a change has slowed the LSTM.

    python benchmarks/two_builds.py PYTHON

PYTHON is the interpreter of an environment that holds the other build. Each build runs in a process of its own, on one
and the same core, and the two take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

import numpy as np
from report import heading, table

from leanlstm import Engine, Recipe
from leanlstm.machine.shapes import SHAPES

PRECISIONS = ("float32", "float16", "int8", "int4")
ROUNDS, TURN = 15, 0.02
COPIES = 3  # each engine is packed anew so often, since where its weights lie changes its speed


def serve() -> None:
    """For each line of a shape, a precision and a copy, prints the median seconds of a call."""
    held = network = None
    for line in sys.stdin:
        name, precision, _ = wanted = line.split()
        if wanted != held:
            shape, rng = SHAPES[name], np.random.default_rng(0)
            if held is None or held[:2] != wanted[:2]:
                network = Engine(shape.random_network(rng), Recipe(precision)).network
            engine, held = Engine(network), wanted
            x = rng.standard_normal((shape.steps, shape.batch, shape.inputs), np.float32)
        engine.run(x)
        times, end = [], time.perf_counter() + TURN
        while (start := time.perf_counter()) < end or not times:
            engine.run(x)
            times.append(time.perf_counter() - start)
        print(statistics.median(times), flush=True)


def speed_up(builds: list[subprocess.Popen[str]], name: str, precision: str) -> float:
    ratios = []
    for turn in range(ROUNDS):
        seconds = []
        for build in builds:
            print(name, precision, turn * COPIES // ROUNDS, file=build.stdin, flush=True)
            seconds.append(float(build.stdout.readline()))
        ratios.append(seconds[0] / seconds[1])
    return statistics.median(ratios)


def main() -> None:
    if sys.argv[1:] == ["--serve"]:
        return serve()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("python")
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES), metavar="SHAPE")
    args = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([args.python, __file__, "--serve"], **pipes) as other,
        subprocess.Popen([sys.executable, __file__, "--serve"], **pipes) as own,
    ):
        found = {name: [speed_up([other, own], name, each) for each in PRECISIONS] for name in args.only}
    found["**geometric mean**"] = [statistics.geometric_mean(column) for column in zip(*found.values(), strict=True)]
    rows = [[name, *(f"{ratio:.2f}x" for ratio in ratios)] for name, ratios in found.items()]
    print(heading(1), table(["this build's speed against the other's", *PRECISIONS], rows), sep="\n\n")


if __name__ == "__main__":
    main()
