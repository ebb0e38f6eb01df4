"""The hardware-guided width beside the plain smallest one, in latency and in quality.

    python benchmarks/widths.py FOLDER [NAME ...]

A plain width is what repeated cuts of a fifth leave. Each is narrowed to, and trained, for the same time as the next
good width above it.
"""

import argparse
import random
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

import peers
import suite
import torch
from report import heading, microseconds, table
from torch import nn

import leanlstm
from leanlstm import Engine, Plan, Recipe
from leanlstm.machine.widths import good_widths, next_good_width, time_widths

CUTS = (4, 8, 10)
LOOSE = 10  # times the limit of no loss: narrowing alone misses that, and so is trained, and then passes


def hysteresis(most: int = 256) -> str:
    times = time_widths(range(1, most + 1))
    good = good_widths(times)
    gains = [
        times[width] / times[min(each for each in good if each >= width)] - 1 for width in times if width not in good
    ]
    beyond = [width for width in times if width % 16 == 0 and width not in good]
    return (
        f"Of the widths up to {most}, {len(good)} are good. The others take {median(gains):.0%} longer than the next "
        f"good one at the median, and {max(gains):.0%} at most. Multiples of 16 that are not good: {beyond or 'none'}."
    )


def narrowed(workload: Any, model: nn.Module, width: int) -> nn.Module:
    random.seed(0)
    score = partial(suite.validation_score, workload)
    result = leanlstm.optimize(
        model,
        [x for x, _ in islice(workload.batches("train"), 32)],
        plan=Plan({}, widths={f"lstm.l{layer}": width for layer in range(model.lstm.num_layers)}),
        train=suite.TrainingBatches(workload),
        loss=workload.loss,
        score=score,
        max_drop=LOOSE * suite.allowed_loss(workload, score(model)),
        minutes=1,
    )
    if not result.plan.widths:
        raise SystemExit(f"a width of {width} was not kept: {result.notes}")
    return result.model


def compare(name: str, workload: Any, baseline: nn.Module, cuts: int) -> list[str]:
    full = baseline.lstm.hidden_size
    plain = round(full * 0.8**cuts)
    models = {width: narrowed(workload, baseline, width) for width in {plain, next_good_width(plain, full)}}
    with torch.no_grad():
        x = baseline.embed(workload.request()).transpose(0, 1).numpy()
    calls = {str(width): partial(Engine(each.lstm, Recipe(precision="int8")).run, x) for width, each in models.items()}
    times = peers.race(calls, rounds=15)
    cells = [
        [str(width), microseconds(times[str(width)]), f"{workload.score(models[width], 'test'):.4f}"]
        for width in (plain, max(models))
    ]
    return [name, *cells[0], *cells[1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    suite.add_arguments(parser)
    args = parser.parse_args()
    workloads, names = suite.open_suite(parser, args)

    torch.set_num_threads(1)
    print(heading(1), hysteresis(), sep="\n\n", end="\n\n")
    loaded = {name: workloads.load(name) for name in names}
    rows = [compare(name, *loaded[name], cuts) for name in names for cuts in CUTS]
    print(table(["workload", "plain width", "µs", "quality", "good width", "µs", "quality"], rows))


if __name__ == "__main__":
    main()
