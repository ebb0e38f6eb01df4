"""`leanlstm.nn.fit` from scratch, beside the dense baselines.

    python benchmarks/scratch.py FOLDER [NAME ...]

FOLDER holds `workloads.py`, which finds the data and the baselines' weights; none is part of this repository.
Every workload gets the same call, with its own loss, optimiser and number of epochs.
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
from sampled_softmax import DeferredHead, SampledSoftmax
from torch import nn

import leanlstm

RIVALS = 2000  # an output layer with more words than this trains through a sample of them, in half the time


def fit_as_baseline(workload: Any, model: Any, **options: Any) -> nn.Module:
    """With the baseline's own optimiser, peak rate and clipping, unless `options` name others."""

    def optimizer(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        made = workload.optimizer(nn.ParameterList(parameters))
        made.param_groups[0]["lr"] = workload.learning_rate
        return made

    loss = workload.loss
    if sampled := model.head.out_features > RIVALS:
        targets = torch.cat([target for _, target in workload.splits["train"]])
        loss = SampledSoftmax(targets.bincount(minlength=model.head.out_features), RIVALS)
        model.head = DeferredHead(model.head)
    batches, score = suite.TrainingBatches(workload), partial(suite.validation_score, workload)
    options = {"score": score, "clip": workload.clip, "optimizer": optimizer} | options
    model = leanlstm.nn.fit(model, batches, loss, **options)
    if sampled:
        model.head = model.head.linear
    return model


def train(workload: Any, seed: int) -> nn.Module:
    random.seed(seed)
    torch.manual_seed(seed)
    return fit_as_baseline(workload, workload.build(), epochs=workload.epochs)


def multiply_adds(model: nn.Module) -> int:
    """Of one step of the model's LSTMs: one for each weight of a matrix or factor."""
    layers = [module for module in model.modules() if isinstance(module, nn.LSTM)]
    return sum(weight.numel() for layer in layers for weight in layer.parameters() if weight.ndim == 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    suite.add_arguments(parser)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--split", choices=["valid", "test"], default="test", help="use valid while changing fit")
    args = parser.parse_args()
    workloads, names = suite.open_suite(parser, args)

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    rows = []
    for name in names:
        workload, baseline = workloads.load(name)
        start = time.process_time()
        model = train(workload, args.seed)
        took = time.process_time() - start
        dense, ours = (workload.score(each, args.split) for each in (baseline, model))
        worst = dense - suite.sign(workload) * suite.allowed_loss(workload, dense)
        within = suite.share_of_limit(workload, dense, ours) <= 1
        figures = [f"{figure:.4f}" for figure in (dense, worst, ours)]
        share = f"{multiply_adds(model) / multiply_adds(baseline):.3f}"
        rows.append([name, workload.metric, *figures, "yes" if within else "no", share, f"{took:.0f}"])
        print(*rows[-1], sep=", ", file=sys.stderr)  # a whole run takes hours, and may be cut short
    header = ["workload", "metric", "dense", "limit", "fit", "within", "share of multiply-adds", "CPU seconds"]
    print(heading(1), f"On the {args.split} split, with seed {args.seed}:", table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
