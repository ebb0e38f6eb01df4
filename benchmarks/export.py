"""Times the models that applications.py saved once they are exported to standard ONNX: which gains survive.

    python benchmarks/export.py FOLDER [NAME ...] --results RESULTS

Both ONNX files take any length and batch size. The error is the relative L2 of the outputs for the timed request.
"""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import headline
import peers
import suite
import torch
from report import heading, microseconds, table
from torch import Tensor, nn

import leanlstm

ORIGINAL, EXPORT, INT8, OURS = "original", "export", "its int8", "leanlstm"


class Outcome(NamedTuple):
    """`seconds`, and the `errors` against the engine, go by runtime."""

    name: str
    seconds: dict[str, float]
    errors: dict[str, float]

    def gain(self, runtime: str) -> float:
        return self.seconds[ORIGINAL] / self.seconds[runtime]


def exported_sessions(fast: nn.Module, x: Tensor) -> dict[str, Any]:
    from onnxruntime.quantization import QuantType, quantize_dynamic

    options = peers.onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    with tempfile.TemporaryDirectory() as folder:
        paths = {EXPORT: Path(folder, "export.onnx"), INT8: Path(folder, "int8.onnx")}
        leanlstm.export_onnx(fast, paths[EXPORT], x)
        quantize_dynamic(paths[EXPORT], paths[INT8], weight_type=QuantType.QInt8, per_channel=True, reduce_range=True)
        open_session = partial(peers.onnxruntime.InferenceSession, providers=["CPUExecutionProvider"])
        return {name: open_session(path, options) for name, path in paths.items()}


def measure(name: str, workload: Any, baseline: nn.Module, results: Path) -> Outcome:
    fast = leanlstm.load(min(headline.saved_runs(results, name).values()), like=baseline)
    x = workload.request()
    sessions = {ORIGINAL: headline.sessions(baseline, x, fixed=False)[headline.EXACT], **exported_sessions(fast, x)}
    calls = {key: partial(each.run, None, {"x": x.numpy()}) for key, each in sessions.items()}
    with torch.inference_mode():
        seconds = peers.race({**calls, OURS: partial(fast, x)}, rounds=9, seconds=0.15)
        errors = {key: peers.relative_error(calls[key]()[0], fast(x).numpy()) for key in (EXPORT, INT8)}
    return Outcome(name, seconds, errors)


def summary(outcomes: list[Outcome]) -> str:
    runtimes = (EXPORT, INT8, OURS)

    def row(each: Outcome) -> list[str]:
        times = [f"{microseconds(each.seconds[key])} ({each.gain(key):.1f}x)" for key in runtimes]
        errors = [f"{each.errors[key]:.2g}" for key in (EXPORT, INT8)]
        return [each.name, microseconds(each.seconds[ORIGINAL]), *times, *errors]

    means = [f"**{geometric_mean(each.gain(key) for each in outcomes):.1f}x**" for key in runtimes]
    header = ["", f"{ORIGINAL} in ONNX Runtime, µs", *runtimes, "error of the export", "of its int8"]
    return table(header, [*map(row, outcomes), ["geometric mean", "", *means, "", ""]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    suite.add_arguments(parser)
    parser.add_argument("--results", type=Path, required=True, help="the --out of applications.py")
    args = parser.parse_args()
    workloads, names = suite.open_suite(parser, args)

    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # the quantiser repeats its advice for every model
    outcomes = [measure(name, *workloads.load(name), args.results) for name in names]
    print(f"{summary(outcomes)}\n\n{heading(1)}.")


if __name__ == "__main__":
    main()
