"""What a recipe gains on a standard shape, and how well the cost model predicts the kernels.

python benchmarks/rewrites.py
"""

from functools import partial
from itertools import combinations, product
from statistics import median, quantiles

import peers
import torch
from report import heading, microseconds, table

from leanlstm import Engine, Recipe
from leanlstm.core import LSTM
from leanlstm.machine import probe
from leanlstm.machine.cost_model import Block, Sketch, predict
from leanlstm.machine.map_timing import time_maps
from leanlstm.machine.shapes import SHAPES

INT8 = Recipe(precision="int8")
PRECISIONS = ("float32", "float16", "int8")
RECIPES = {
    "lm-medium": [Recipe(precision="int8", density=density) for density in (0.5, 0.25, 0.1)],
    "lm-large": [Recipe(precision="int8", rank=375), Recipe(precision="int8", rank=375, decomposition="cp")],
}


def gains(name: str, recipes: list[Recipe]) -> list[list[str]]:
    lstm, x = peers.make_case(SHAPES[name])
    engines = {str(recipe): Engine(lstm, recipe) for recipe in (INT8, *recipes)}
    calls = {form: partial(engine.run, x) for form, engine in engines.items()}
    with torch.inference_mode():
        times = peers.race({"torch": partial(lstm, torch.from_numpy(x)), **calls}, rounds=9)
    return [
        [name, form, microseconds(times[form]), f"{engine.nbytes / 1e6:.2f}"]
        + [f"{times[rival] / times[form]:.1f}x" for rival in ("torch", "int8")]
        for form, engine in engines.items()
    ]


def forms(role: str, units: int) -> list[Sketch]:
    """A map from `units` values to their gates: dense, and by SVD and CP at two ranks, in three precisions."""
    dense = [(Block(LSTM.gate_count * units, units, precision),) for precision in PRECISIONS]
    factored = [
        (Block(rank, units, precision), Block(LSTM.gate_count * units // copies, rank, precision, copies))
        for precision, rank, copies in product(PRECISIONS, (units // 8, units // 2), (1, LSTM.gate_count))
    ]
    return [Sketch(role, blocks) for blocks in dense + factored]


def cost_model_error(role: str) -> list[str]:
    machine, errors, ordered = probe(), [], []
    for units, (steps, batch) in product((64, 128, 256, 512, 1024), ((32, 1), (16, 16))):
        timed = time_maps(machine, forms(role, units), steps, batch, 1.0)
        predicted = {sketch: predict(machine, sketch, steps, batch) for sketch in timed}
        errors += [abs(predicted[sketch] / seconds - 1) for sketch, seconds in timed.items()]
        ordered += [(predicted[a] < predicted[b]) == (timed[a] < timed[b]) for a, b in combinations(timed, 2)]
    shares = median(errors), quantiles(errors, n=10)[-1], sum(ordered) / len(ordered)
    return [role, str(len(errors)), *(f"{share:.0%}" for share in shares)]


def main() -> None:
    torch.set_num_threads(1)
    rows = [row for name, recipes in RECIPES.items() for row in gains(name, recipes)]
    print(heading(1), table(["shape", "recipe", "µs", "MB", "against PyTorch", "against our int8"], rows), sep="\n\n")
    header = ["map", "forms", "median error", "90th percentile", "pairs in the right order"]
    print("", table(header, map(cost_model_error, ("input", "recurrent"))), sep="\n")


if __name__ == "__main__":
    main()
