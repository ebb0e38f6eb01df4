"""The six applications: where they are found, and what counts as no loss on each."""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

ABSOLUTE_LIMITS = {"accuracy": 0.003, "word error rate": 0.01}
RELATIVE_LIMIT = 0.01  # for every other metric


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="holds workloads.py, which finds the data and the trained weights")
    parser.add_argument("names", nargs="*", help="the workloads to run; all by default")


def open_suite(parser: argparse.ArgumentParser, args: argparse.Namespace) -> tuple[ModuleType, list[str]]:
    """The module of workloads, and the names that were asked for."""
    if not (args.folder / "workloads.py").is_file():
        parser.error(f"{args.folder / 'workloads.py'} is missing")
    sys.path.insert(0, str(args.folder))
    workloads = import_module("workloads")
    if unknown := [name for name in args.names if name not in workloads.WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {', '.join(workloads.WORKLOADS)}")
    return workloads, args.names or list(workloads.WORKLOADS)


class TrainingBatches:
    def __init__(self, workload: Any) -> None:
        self.workload = workload

    def __iter__(self) -> Iterator[Any]:
        return self.workload.batches("train")


def export(model: nn.Module, x: Tensor, path: Path, *, fixed: bool = False) -> Path:
    """As ONNX. With `fixed`, for the shape of `x` alone, which lets ONNX Runtime fold the most."""
    with warnings.catch_warnings(action="ignore"):
        axes = None if fixed else {"x": {0: "batch", 1: "steps"}}
        torch.onnx.export(model, (x,), path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return path


def as_model(session: Any) -> Callable[[Tensor], Tensor]:
    """Of a session, or of a `Model`."""
    run = session if callable(session) else lambda x: session.run(None, {"x": x})[0]
    return lambda x: torch.from_numpy(run(x.numpy()))


def sign(workload: Any) -> int:
    return 1 if workload.higher_is_better else -1


def validation_score(workload: Any, model: Callable[[Tensor], Tensor]) -> float:
    """Higher is better."""
    return sign(workload) * workload.score(model, "valid")


def allowed_loss(workload: Any, baseline: float) -> float:
    return ABSOLUTE_LIMITS.get(workload.metric, RELATIVE_LIMIT * abs(baseline))


def share_of_limit(workload: Any, baseline: float, figure: float) -> float:
    """How much of the allowed loss `figure` uses. Up to 1 counts as no loss, and below 0 it beats the baseline."""
    share = sign(workload) * (baseline - figure) / allowed_loss(workload, baseline)
    return round(share, 4)  # the figures are float32, whose rounding must not decide a tie with the limit
