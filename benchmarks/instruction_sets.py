"""Our own kernels for each instruction set that this CPU runs, on the nine standard shapes, against its fastest.

python benchmarks/instruction_sets.py [NAME ...]
"""

import argparse
import os
from functools import partial
from statistics import geometric_mean
from unittest import mock

import numpy as np
from peers import race
from report import heading, table

from leanlstm import Engine, Recipe
from leanlstm.machine.shapes import SHAPES, Shape
from leanlstm.runtime import active_instruction_set

PRECISIONS = ("float32", "int8")


def shares(shape: Shape, names: list[str]) -> list[float]:
    """Of the first one's speed, for each of the others in each precision."""
    rng, found = np.random.default_rng(0), []
    original, x = shape.random_network(rng), rng.standard_normal((shape.steps, shape.batch, shape.inputs), np.float32)
    for precision in PRECISIONS:
        network, calls = Engine(original, Recipe(precision)).network, {}
        for name in names:
            with mock.patch.dict(os.environ, LEANLSTM_ISA=name):
                calls[name] = partial(Engine(network).run, x)
        fastest, *others = race(calls, rounds=5, seconds=0.04).values()
        found += [fastest / each for each in others]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["avx2"])
    names, fastest = parser.parse_args().names, active_instruction_set().name
    found = {key: shares(shape, [fastest, *names]) for key, shape in SHAPES.items()}
    found["**geometric mean**"] = [geometric_mean(column) for column in zip(*found.values(), strict=True)]
    header = [f"speed against {fastest}", *(f"{name}, {precision}" for precision in PRECISIONS for name in names)]
    print(heading(1), table(header, [[key, *(f"{x:.2f}x" for x in own)] for key, own in found.items()]), sep="\n\n")


if __name__ == "__main__":
    main()
