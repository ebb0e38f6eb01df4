"""The speed-up that `optimize` prints on a core that three busy processes share, against a quiet core's.

    python benchmarks/shared_core.py

The very model that was returned is timed again once the core is quiet. It needs Linux, to pin the processes.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from peers import race
from report import heading, table

import leanlstm

# Inputs, units, layers and steps. The calls range from far less than a time slice to many of them.
SIZES = ((16, 32, 1, 5), (64, 128, 1, 50), (8, 96, 2, 400), (40, 256, 3, 160), (256, 512, 2, 200))
BUSY = 3


@contextmanager
def busy_neighbours() -> Iterator[None]:
    children = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(BUSY)]
    try:
        yield
    finally:
        for child in children:
            child.kill()
            child.wait()


def main() -> None:
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    rows = []
    for inputs, units, layers, steps in SIZES:
        torch.manual_seed(0)
        model, samples = torch.nn.LSTM(inputs, units, layers).eval(), list(torch.randn(24, steps, 1, inputs))
        with busy_neighbours():
            result = leanlstm.optimize(model, samples, techniques=["precision"], minutes=0.4)
        with torch.no_grad():
            quiet = race({"before": partial(model, samples[0]), "after": partial(result.model, samples[0])}, rounds=9)
        request = result.plan.measured["request"]
        printed, real = request["seconds_before"] / request["seconds_after"], quiet["before"] / quiet["after"]
        figures = [f"{printed:.2f}x", f"{real:.2f}x", f"{printed / real - 1:+.0%}", str(request["reliable"])]
        rows.append([f"{layers} x {units} units, {steps} steps", *figures])
    print(heading(1), table(["model", "printed", "on a quiet core", "difference", "reliable"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
