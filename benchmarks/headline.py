"""Tests and times the models that applications.py saved, beside PyTorch, ONNX Runtime and its int8.

    python benchmarks/headline.py FOLDER [NAME ...] --results RESULTS [--file onnx|keras | --write]

It takes every seed that it finds. With --write, the tables and the plot replace those of the README and the docs.
With --file, the results are those of applications.py --file, and a session or a Model takes the place of each module.
"""

import argparse
import json
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import peers
import suite
import torch
from report import ROOT, heading, microseconds, table, write_into
from torch import Tensor, nn

import leanlstm

TORCH, EXACT, INT8, OURS, MODULE = "PyTorch", "ONNX Runtime", "ONNX Runtime int8", "Model", "module"


class Outcome(NamedTuple):
    """`seconds`, the metric's `figures` and the `losses`, as shares of the limit, go by runtime."""

    name: str
    seed: int
    metric: str
    seconds: dict[str, float]
    figures: dict[str, float]
    losses: dict[str, float]
    searched: float
    float32_error: float

    def gain(self, peer: str) -> float:
        """A model that lost more than the limit counts as PyTorch's."""
        return self.seconds[peer] / self.seconds[OURS if self.losses[OURS] <= 1 else TORCH]


def sessions(model: nn.Module, x: Tensor, *, fixed: bool) -> dict[str, Any]:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    options = peers.onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        paths = {EXACT: Path(folder, "exact.onnx"), INT8: Path(folder, "int8.onnx")}
        suite.export(model, x, paths[EXACT], fixed=fixed)
        quantize_dynamic(paths[EXACT], paths[INT8], weight_type=QuantType.QInt8, per_channel=True, reduce_range=True)
        open_session = partial(peers.onnxruntime.InferenceSession, providers=["CPUExecutionProvider"])
        return {name: open_session(path, options) for name, path in paths.items()}


def saved_runs(results: Path, name: str) -> dict[int, Path]:
    """By seed."""
    found = {int(path.stem.rpartition("-")[2]): path for path in sorted(results.glob(f"{name}-[0-9]*.safetensors"))}
    if not found:
        raise SystemExit(f"{results} has no result for {name}; run applications.py first")
    return found


def float32_error(workload: Any, baseline: nn.Module) -> float:
    """Of the original as a `Model`, on a batch of another length and size than it was captured with."""
    whole, (x, _) = leanlstm.Model(baseline, workload.request()), next(iter(workload.batches("valid")))
    with torch.inference_mode():
        return peers.relative_error(whole(x.numpy()), baseline(x).numpy())


def measure(
    name: str, workload: Any, baseline: nn.Module, results: Path, split: str, file: str | None = None
) -> list[Outcome]:
    """All seeds run in one race."""
    x, paths = workload.request(), saved_runs(results, name)
    like = {None: baseline, "onnx": results / f"{name}.onnx", "keras": None}[file]
    modules, given = {seed: leanlstm.load(path, like=like) for seed, path in paths.items()}, x.numpy() if file else x
    wholes = {seed: each if file == "keras" else leanlstm.Model(each, given) for seed, each in modules.items()}
    calls = {key: partial(each.run, None, {"x": x.numpy()}) for key, each in sessions(baseline, x, fixed=True).items()}
    calls |= {f"{OURS} {seed}": partial(each, x.numpy()) for seed, each in wholes.items()}
    calls |= {
        f"{MODULE} {seed}": partial(each.run, None, {"x": given}) if file == "onnx" else partial(each, given)
        for seed, each in modules.items()
    }
    with torch.inference_mode():
        times = peers.race({TORCH: partial(baseline, x), **calls}, rounds=9, seconds=0.15)
    others = {TORCH: baseline, INT8: suite.as_model(sessions(baseline, x, fixed=False)[INT8])}
    theirs = {key: workload.score(model, split) for key, model in others.items()}
    error = float32_error(workload, baseline)

    def outcome(seed: int) -> Outcome:
        seconds = times | {key: times[f"{key} {seed}"] for key in (OURS, MODULE)}
        figures = theirs | {OURS: workload.score(lambda x: torch.from_numpy(wholes[seed](x.numpy())), split)}
        losses = {key: suite.share_of_limit(workload, figures[TORCH], figure) for key, figure in figures.items()}
        searched = json.loads(paths[seed].with_suffix(".json").read_text())["measured"]["seconds"]
        return Outcome(name, seed, workload.metric, seconds, figures, losses, searched, error)

    return list(map(outcome, paths))


def mean_gains(outcomes: list[Outcome]) -> list[str]:
    return [f"**{geometric_mean(each.gain(peer) for each in outcomes):.1f}x**" for peer in (TORCH, INT8)]


def every_run(outcomes: list[Outcome]) -> str:
    runtimes = (TORCH, EXACT, INT8, MODULE, OURS)

    def row(each: Outcome) -> list[str]:
        quality = f"{each.metric} {each.figures[TORCH]:.4g} → {each.figures[OURS]:.4g}"
        times = [microseconds(each.seconds[key]) for key in runtimes]
        gains = [f"{each.gain(peer):.1f}x" for peer in (TORCH, INT8)]
        return [each.name, str(each.seed), *times, *gains, quality + ", over the limit" * (each.losses[OURS] > 1)]

    header = ["", "seed", f"{TORCH}, µs", EXACT, "its int8", MODULE, OURS, f"against {TORCH}", "against int8"]
    last = ["geometric mean", *[""] * (len(runtimes) + 1), *mean_gains(outcomes), ""]
    return table([*header, "quality"], [*map(row, outcomes), last])


def summary(outcomes: list[Outcome]) -> str:
    """The mean over the seeds, and their range."""

    def spread(gains: list[float]) -> str:
        return f"{geometric_mean(gains):.1f}x" + f" ({min(gains):.1f} to {max(gains):.1f})" * (len(gains) > 1)

    def row(name: str) -> list[str]:
        own = [each for each in outcomes if each.name == name]
        kept = f"{sum(each.losses[OURS] <= 1 for each in own)} of {len(own)}"
        return [name, *(spread([each.gain(peer) for each in own]) for peer in (TORCH, INT8)), kept]

    rows = map(row, dict.fromkeys(each.name for each in outcomes))
    header = ["application", f"against {TORCH}", f"against {EXACT}'s int8", "seeds at no loss"]
    return table(header, [*rows, ["geometric mean", *mean_gains(outcomes), ""]])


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
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100, 200, 500], list(map(str, ticks)))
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
    way = parser.add_mutually_exclusive_group().add_argument
    way("--file", choices=["onnx", "keras"])
    way("--write", action="store_true")
    args = parser.parse_args()
    workloads, names = suite.open_suite(parser, args)
    if args.write and (args.split != "test" or set(names) != set(workloads.WORKLOADS)):
        parser.error("--write is for all the workloads, on the test split")

    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # the quantiser repeats its advice for every model
    outcomes = [
        each for name in names for each in measure(name, *workloads.load(name), args.results, args.split, args.file)
    ]
    longest, error = max(each.searched for each in outcomes), max(each.float32_error for each in outcomes)
    notes = f"The longest search took {longest:.0f} s. In float32, each `Model` is within {error:.0e} of PyTorch."
    brief, full = f"{summary(outcomes)}\n\n{heading(1)}.", f"{every_run(outcomes)}\n\n{heading(1)}.\n{notes}"
    print(f"On the {args.split} split:", full, brief, sep="\n\n")
    if args.write:
        write_into("README.md", "applications", brief)
        write_into("docs/benchmarks/applications.md", "runs", full)
        plot(outcomes, ROOT / "docs/benchmarks/speed-and-quality.png")


if __name__ == "__main__":
    main()
