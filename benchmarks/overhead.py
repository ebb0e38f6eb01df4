"""What a module costs beyond `Engine` in a call of one step, what an empty call of a `Model` costs, and memory.

python benchmarks/overhead.py
"""

import timeit
from statistics import median

import numpy as np
import torch
from peers import make_case, race
from report import heading, microseconds, table

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.core import PRECISIONS
from leanlstm.machine.shapes import SHAPES


def call_times(precision: str) -> list[str]:
    """The module is called as most code calls it: in eval mode, with a state, and with gradients left on."""
    lstm, x = make_case(SHAPES["vad-step"])
    recipe = Recipe(precision=precision)
    engine, module = Engine(lstm, recipe), leanlstm.accelerate(lstm, recipe)
    _, state = engine.run(x)
    stream, frame = engine.stream(), x[0]
    tensor, tensors = torch.from_numpy(x), tuple(map(torch.from_numpy, state))
    calls = {
        "stream": lambda: stream.step(frame),
        "engine": lambda: engine.run(x, state),
        "module": lambda: module(tensor, tensors),
    }
    times = race(calls)
    with torch.no_grad():
        quiet = race(calls)
    extras = [found["module"] - found["engine"] for found in (times, quiet)]
    return [precision, *map(microseconds, [*times.values(), *extras])]


def int8_bytes(name: str) -> list[str]:
    shape = SHAPES[name]
    held = Engine(shape.random_network(np.random.default_rng(0)), Recipe(precision="int8")).nbytes
    return [name, str(shape.hidden), f"{4 * shape.weights:,}", f"{held:,}", f"{held / (4 * shape.weights):.1%}"]


def empty_call() -> str:
    whole, x = leanlstm.Model(torch.nn.ReLU(), torch.zeros(1, 1)), np.zeros((1, 1), np.float32)
    seconds = median(timeit.repeat(lambda: whole(x), number=10_000, repeat=15)) / 10_000
    return f"A Model that does next to nothing takes {seconds * 1e6:.2f} µs a call."


def main() -> None:
    torch.set_num_threads(1)
    header = ["precision", "Stream.step", "Engine.run", "module", "module - Engine", "the same under no_grad"]
    print(heading(1), "Microseconds per call on vad-step:", table(header, map(call_times, PRECISIONS)), sep="\n\n")
    print("", table(["shape", "units", "float32 bytes", "int8 Engine", "share"], map(int8_bytes, SHAPES)), sep="\n")
    print("", empty_call(), sep="\n")


if __name__ == "__main__":
    main()
