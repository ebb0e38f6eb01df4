"""One convolution and a ReLU in float32, against ONNX Runtime, on shapes that are drawn at random.

    python benchmarks/convolutions.py [--seed 0] [--count 24]

Both take and give channels first, as the file has them, so our time includes turning the input and the output.
"""

import argparse
import math
import os
from functools import partial
from statistics import geometric_mean
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto, helper, numpy_helper

import leanlstm
from leanlstm.machine import probe, race

KINDS = ("plain", "plain", "plain", "depthwise", "grouped", "transposed")
MOST_MULTIPLY_ADDS = 4e8


def random_case(rng: np.random.Generator, kind: str) -> tuple[str, ModelProto, Any]:
    """Its description, its model and an input."""
    while True:
        axes = int(rng.integers(1, 3))
        channels, outputs = rng.choice([1, 2, 8, 16, 24, 32, 48, 64, 96, 128, 256], 2).tolist()
        groups = {"depthwise": channels, "grouped": int(rng.choice([2, 4, 8]))}.get(kind, 1)
        outputs = channels if kind == "depthwise" else outputs
        size = [[int(rng.choice([1, 3, 5, 7, 11]))], [[3, 3], [3, 3], [1, 3], [2, 5], [5, 5], [1, 1]][rng.integers(6)]]
        size, lengths = size[axes - 1], rng.integers(*[(50, 3000), (8, 100)][axes - 1], axes).tolist()
        strides = [1] * (axes - 1) + [int(rng.choice([2, 4] if kind == "transposed" else [1, 1, 2]))]
        work = math.prod([*lengths, *size, channels, outputs]) / groups
        if not (channels % groups or outputs % groups) and work < MOST_MULTIPLY_ADDS:
            break
    shape = (channels, outputs) if kind == "transposed" else (outputs, channels // groups)
    arrays = {"w": rng.standard_normal((*shape, *size), np.float32), "b": rng.standard_normal(outputs, np.float32)}
    options = {"group": groups, "strides": strides, "pads": [(each - 1) // 2 for each in size] * 2}
    layer = helper.make_node("ConvTranspose" if kind == "transposed" else "Conv", ["x", "w", "b"], ["z"], **options)
    x = rng.standard_normal((1, channels, *lengths), np.float32)
    ends = [
        [helper.make_tensor_value_info(*each)]
        for each in (("x", TensorProto.FLOAT, x.shape), ("y", TensorProto.FLOAT, None))
    ]
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = helper.make_graph([layer, helper.make_node("Relu", ["z"], ["y"])], "convolution", *ends, weights)
    words = f"{kind} {channels} to {outputs} in {groups}, window {size}, strides {strides}, on {lengths}"
    return words, helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=24)
    args = parser.parse_args()
    rng, options, ratios = np.random.default_rng(args.seed), onnxruntime.SessionOptions(), []
    options.intra_op_num_threads = 1
    for index in range(args.count):
        words, model, x = random_case(rng, KINDS[index % len(KINDS)])
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        calls = {"theirs": partial(session.run, None, {"x": x}), "ours": partial(leanlstm.Model(model, x), x)}
        times = race(calls, seconds=0.2)
        ratios.append(times["theirs"] / times["ours"])
        print(f"{words:72}{times['theirs'] * 1e6:8.0f} us ->{times['ours'] * 1e6:7.0f} us{ratios[-1]:7.2f}x")
    print(
        f"{geometric_mean(ratios):.2f}x in geometric mean, and {min(ratios):.2f}x at worst, on {probe(brief=True).cpu}"
    )


if __name__ == "__main__":
    main()
