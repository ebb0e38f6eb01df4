"""Tests and times the models that applications.py saved, beside PyTorch, ONNX Runtime and its int8.

    python benchmarks/headline.py FOLDER [NAME ...] --results RESULTS [--write]

With --write, the table replaces the README's and the plot goes into docs/.
"""

import argparse
import json
import logging
import re
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import peers
import suite
import torch
from report import heading, microseconds, table
from torch import Tensor, nn

import leanlstm

ROOT = Path(__file__).resolve().parent.parent
MARKED = re.compile(r"(?<=<!-- headline -->\n).*(?=<!-- /headline -->)", re.DOTALL)
TORCH, EXACT, INT8, OURS = "PyTorch", "ONNX Runtime", "ONNX Runtime int8", "leanlstm"


class Outcome(NamedTuple):
    """`seconds`, the metric's `figures` and the `losses`, as shares of the limit, go by runtime."""

    name: str
    metric: str
    seconds: dict[str, float]
    figures: dict[str, float]
    losses: dict[str, float]
    searched: float

    def gain(self, peer: str) -> float:
        """A model that lost more than the limit counts as PyTorch's."""
        return self.seconds[peer] / self.seconds[OURS if self.losses[OURS] <= 1 else TORCH]


def sessions(model: nn.Module, x: Tensor, *, fixed: bool) -> dict[str, Any]:
    """With `fixed`, for the shape of `x` alone, which lets ONNX Runtime fold the most."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    options = peers.onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        paths = {EXACT: Path(folder, "exact.onnx"), INT8: Path(folder, "int8.onnx")}
        axes = None if fixed else {"x": {0: "batch", 1: "steps"}}
        torch.onnx.export(model, (x,), paths[EXACT], input_names=["x"], dynamic_axes=axes, dynamo=False)
        quantize_dynamic(paths[EXACT], paths[INT8], weight_type=QuantType.QInt8, per_channel=True, reduce_range=True)
        open_session = partial(peers.onnxruntime.InferenceSession, providers=["CPUExecutionProvider"])
        return {name: open_session(path, options) for name, path in paths.items()}


def as_model(session: Any) -> Callable[[Tensor], Tensor]:
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def measure(name: str, workload: Any, baseline: nn.Module, results: Path, split: str) -> Outcome:
    fast = leanlstm.load(results / f"{name}.safetensors", like=baseline)
    x = workload.request()
    calls = {key: partial(each.run, None, {"x": x.numpy()}) for key, each in sessions(baseline, x, fixed=True).items()}
    with torch.inference_mode():
        seconds = peers.race({TORCH: partial(baseline, x), **calls, OURS: partial(fast, x)}, rounds=9, seconds=0.15)
    models = {TORCH: baseline, INT8: as_model(sessions(baseline, x, fixed=False)[INT8]), OURS: fast}
    figures = {key: workload.score(model, split) for key, model in models.items()}
    losses = {key: suite.share_of_limit(workload, figures[TORCH], figure) for key, figure in figures.items()}
    searched = json.loads((results / f"{name}.json").read_text())["measured"]["seconds"]
    return Outcome(name, workload.metric, seconds, figures, losses, searched)


def summary(outcomes: list[Outcome]) -> str:
    def row(each: Outcome) -> list[str]:
        quality = f"{each.metric} {each.figures[TORCH]:.4g} → {each.figures[OURS]:.4g}"
        times = [microseconds(each.seconds[key]) for key in (TORCH, EXACT, INT8, OURS)]
        gains = [f"{each.gain(peer):.1f}x" for peer in (TORCH, INT8)]
        return [each.name, *times, *gains, quality + ("" if each.losses[OURS] <= 1 else ", over the limit")]

    means = [f"**{geometric_mean(each.gain(peer) for each in outcomes):.1f}x**" for peer in (TORCH, INT8)]
    header = ["", f"{TORCH}, µs", EXACT, "its int8", OURS, f"against {TORCH}", "against int8", "quality"]
    return table(header, [*map(row, outcomes), ["geometric mean", "", "", "", "", *means, ""]])


def plot(outcomes: list[Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for runtime, marker in ((INT8, "s"), (OURS, "o")):
        points = [(each.seconds[TORCH] / each.seconds[runtime], each.losses[runtime]) for each in outcomes]
        axes.scatter(*zip(*points, strict=True), marker=marker, label=runtime)
    for each, point in zip(outcomes, points, strict=True):  # ours; the peer's lie too close together for names
        axes.annotate(each.name, point, (4, 4), textcoords="offset points", fontsize=8)
    axes.axhline(1, color="grey", linestyle="--", label="the limit of no loss")
    axes.set(xscale="log", xlabel="times as fast as PyTorch", ylabel="quality lost, as a share of the limit")
    axes.set_xticks([1, 2, 5, 10, 20, 50, 100], ["1", "2", "5", "10", "20", "50", "100"])
    axes.set_title(heading(1), fontsize=8)
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=100, metadata={"Software": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    suite.add_arguments(parser)
    parser.add_argument("--results", type=Path, required=True, help="the --out of applications.py")
    parser.add_argument(
        "--split", choices=["valid", "test"], default="test", help="use valid while changing the search"
    )
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    workloads, names = suite.open_suite(parser, args)
    if args.write and (args.split != "test" or set(names) != set(workloads.WORKLOADS)):
        parser.error("--write is for all the workloads, on the test split")

    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # the quantiser repeats its advice for every model
    outcomes = [measure(name, *workloads.load(name), args.results, args.split) for name in names]
    text = f"{summary(outcomes)}\n\n{heading(1)}.\n"
    print(f"{text}\nOn the {args.split} split. The longest search took {max(o.searched for o in outcomes):.0f} s.")
    if args.write:
        readme = ROOT / "README.md"
        readme.write_text(MARKED.sub(lambda _: text, readme.read_text(encoding="utf-8")), encoding="utf-8")
        plot(outcomes, ROOT / "docs" / "speed-and-quality.png")


if __name__ == "__main__":
    main()
