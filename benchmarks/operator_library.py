"""Races two ONNX files in a process that never imports leanlstm: a plain one, and the same with our operator.

    python benchmarks/operator_library.py PLAIN.onnx OPERATOR.onnx INPUT.npy $(leanlstm config --operator-library)

It needs only NumPy and ONNX Runtime, so that any release of that can run it.
"""

import argparse
import os
import timeit
from functools import partial
from statistics import median

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("plain", "operator", "input", "library"):
        parser.add_argument(name)
    args = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.register_custom_ops_library(args.library)
    sessions = [onnxruntime.InferenceSession(path, options) for path in (args.plain, args.operator)]
    calls = [partial(each.run, None, {each.get_inputs()[0].name: np.load(args.input)}) for each in sessions]
    expected, found = (call()[0] for call in calls)
    rounds = [[median(timeit.repeat(call, number=1, repeat=5)) for call in calls] for _ in range(25)]
    plain, ours = (1e6 * median(each) for each in zip(*rounds, strict=True))
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    print(
        f"ONNX Runtime {onnxruntime.__version__}: {plain:,.0f} µs plain and {ours:,.0f} µs with the operator, "
        f"{median(a / b for a, b in rounds):.2f}x, at an error of {error:.4f}."
    )


if __name__ == "__main__":
    main()
