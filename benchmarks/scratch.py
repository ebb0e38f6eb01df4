"""`leanlstm.nn.fit` from scratch, beside the dense baselines.

    python benchmarks/scratch.py FOLDER [NAME ...]

FOLDER holds `workloads.py`, which finds the data and the baselines' weights; none is part of this repository.
Every workload gets the same call, with its own loss and number of epochs.
"""

import argparse
import random
import sys
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from report import heading, table
from torch import nn

import leanlstm


class TrainingBatches:
    def __init__(self, workload: Any) -> None:
        self.workload = workload

    def __iter__(self) -> Iterator[Any]:
        return self.workload.batches("train")


def train(workload: Any, seed: int) -> nn.Module:
    random.seed(seed)
    torch.manual_seed(seed)
    sign = 1 if workload.higher_is_better else -1
    return leanlstm.nn.fit(
        workload.build(),
        TrainingBatches(workload),
        workload.loss,
        epochs=workload.epochs,
        score=lambda model: sign * workload.score(model, "valid"),
    )


def multiply_adds(model: nn.Module) -> int:
    """Of one step of the model's LSTMs: one for each weight of a matrix or factor."""
    layers = [module for module in model.modules() if isinstance(module, nn.LSTM)]
    return sum(weight.numel() for layer in layers for weight in layer.parameters() if weight.ndim == 2)


def limit(metric: str, baseline: float) -> float:
    """The worst figure that still counts as no loss."""
    return {"accuracy": baseline - 0.003, "word error rate": baseline + 0.01}.get(metric, baseline * 1.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="the workloads to train; all by default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--split", choices=["valid", "test"], default="test", help="use valid while changing fit")
    args = parser.parse_args()
    if not (args.folder / "workloads.py").is_file():
        parser.error(f"{args.folder / 'workloads.py'} is missing")
    sys.path.insert(0, str(args.folder))
    workloads = import_module("workloads")
    if unknown := [name for name in args.names if name not in workloads.WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(workloads.WORKLOADS)}")

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    rows = []
    for name in args.names or workloads.WORKLOADS:
        workload, baseline = workloads.load(name)
        start = time.process_time()
        model = train(workload, args.seed)
        took = time.process_time() - start
        dense, ours = (workload.score(each, args.split) for each in (baseline, model))
        worst = limit(workload.metric, dense)
        within = ours >= worst if workload.higher_is_better else ours <= worst
        figures = [f"{figure:.4f}" for figure in (dense, worst, ours)]
        share = f"{multiply_adds(model) / multiply_adds(baseline):.3f}"
        rows.append([name, workload.metric, *figures, "yes" if within else "no", share, f"{took:.0f}"])
        print(*rows[-1], sep=", ", file=sys.stderr)  # a whole run takes hours, and may be cut short
    header = ["workload", "metric", "dense", "limit", "fit", "within", "share of multiply-adds", "CPU seconds"]
    print(heading(1), f"On the {args.split} split, with seed {args.seed}:", table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
