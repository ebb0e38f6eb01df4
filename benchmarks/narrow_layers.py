"""Narrow layers at a batch of one, where a step's latency sets the pace: exact activations against fast ones.

python benchmarks/narrow_layers.py
"""

from functools import partial
from itertools import product
from statistics import geometric_mean

import numpy as np
from peers import race
from report import heading, table

from leanlstm import Engine, Recipe
from leanlstm.machine.shapes import Shape

UNITS, STEPS = (16, 24, 40), 2048
PRECISIONS, ACTIVATIONS = ("float32", "int8"), ("exact", "fast")


def step_seconds(units: int, directions: int) -> dict[tuple[str, str], float]:
    rng = np.random.default_rng(0)
    network = Shape(1, units, 1, 1, 1, bidirectional=directions == 2).random_network(rng)
    x = rng.standard_normal((STEPS, 1, 1), np.float32)
    forms = list(product(PRECISIONS, ACTIVATIONS))
    calls = {str(form): partial(Engine(network, Recipe(form[0], activations=form[1])).run, x) for form in forms}
    return {form: seconds / STEPS for form, seconds in zip(forms, race(calls, rounds=15).values(), strict=True)}


def main() -> None:
    found = {size: step_seconds(*size) for size in product(UNITS, (1, 2))}
    rows = [[*map(str, size), *(f"{each * 1e9:.0f}" for each in own.values())] for size, own in found.items()]
    header = ["units", "directions", *(f"{precision}, {kind}" for precision, kind in product(PRECISIONS, ACTIVATIONS))]
    gain = geometric_mean(own[each, "exact"] / own[each, "fast"] for own in found.values() for each in PRECISIONS)
    last = f"Fast activations are {gain:.2f} times as fast in geometric mean."
    print(heading(1), "Nanoseconds a step:", table(header, rows), last, sep="\n\n")


if __name__ == "__main__":
    main()
