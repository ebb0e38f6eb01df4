"""The baselines' own recipes again, from scratch, with a compact tape and with skipping.

python benchmarks/training_quality.py FOLDER [NAME ...] [--settings full compact skip]
"""

import argparse
import random
import sys
import time
from functools import partial
from typing import Any

import suite
import torch
from report import heading, table
from torch import nn

import leanlstm

SETTINGS = {"full": {}, "compact": {"memory": "compact"}, "skip": {"skip": True}}


def train(workload: Any, setting: str, seed: int) -> tuple[nn.Module, float]:
    """The model, and the CPU seconds that it took apart from validation."""
    scoring = 0.0

    def score(model: nn.Module) -> float:
        nonlocal scoring
        start = time.process_time()
        value = suite.validation_score(workload, model)
        scoring += time.process_time() - start
        return value

    def one_cycle(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LRScheduler:
        cycle = partial(torch.optim.lr_scheduler.OneCycleLR, optimizer, workload.learning_rate, steps, pct_start=0.15)
        return cycle(cycle_momentum=isinstance(optimizer, torch.optim.AdamW))

    random.seed(seed)
    torch.manual_seed(seed)
    model, start = leanlstm.nn.convert(workload.build(), **SETTINGS[setting]), time.process_time()
    model = leanlstm.nn.fit(
        model,
        suite.TrainingBatches(workload),
        workload.loss,
        epochs=workload.epochs,
        score=score,
        clip=workload.clip,
        optimizer=lambda parameters: workload.optimizer(nn.ParameterList(parameters)),
        schedule=one_cycle,
        decompose=False,
    )
    return model, time.process_time() - start - scoring


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    suite.add_arguments(parser)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    workloads, names = suite.open_suite(parser, args)

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    rows = []
    for name in names:
        workload, baseline = workloads.load(name)
        dense = workload.score(baseline, "test")
        for setting in args.settings:
            model, seconds = train(workload, setting, args.seed)
            figure, skipper = workload.score(model, "test"), model.lstm._keeping.skipper
            within = "yes" if suite.share_of_limit(workload, dense, figure) <= 1 else "no"
            skipped = "" if skipper is None else f"{skipper.skipped / skipper.cells:.0%}"
            rows.append([name, setting, f"{dense:.4f}", f"{figure:.4f}", within, skipped, f"{seconds:.0f}"])
            print(*rows[-1], sep=", ", file=sys.stderr)  # a whole run is long, and may be cut short
    header = ["workload", "setting", "baseline", "test metric", "no loss", "cells skipped", "CPU seconds"]
    print(heading(1), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
