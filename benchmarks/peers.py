"""The runtimes that leanlstm is measured against, each set up the way its own documentation advises.

Needs torch, onnx, onnxruntime and, optionally, openvino: see requirements/benchmarks.txt.
"""

import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # on by default in ONNX Runtime's wheels
sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its no-op stub

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

from leanlstm.machine.shapes import Shape

Call = Callable[[], np.ndarray]

CELLS = ("lstm", "gru", "rnn")
ONNX_ORDER = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}  # of PyTorch's gates


def state_names(layer: torch.nn.RNNBase) -> str:
    return "hc" if isinstance(layer, torch.nn.LSTM) else "h"


def make_case(shape: Shape, seed: int = 0, cell: str = "lstm") -> tuple[torch.nn.RNNBase, np.ndarray]:
    """A layer with PyTorch's initial weights, and a (steps, batch, inputs) input for it."""
    torch.manual_seed(seed)
    lstm = getattr(torch.nn, cell.upper())(shape.inputs, shape.hidden, shape.layers, bidirectional=shape.bidirectional)
    return lstm.eval(), torch.randn(shape.steps, shape.batch, shape.inputs).numpy()


def to_onnx(lstm: torch.nn.RNNBase, shape: Shape) -> onnx.ModelProto:
    """The leanest graph for `lstm`: fixed shapes, constant weights, the state as input and output."""
    suffixes, operator, states = ["", "_reverse"][: 1 + shape.bidirectional], type(lstm).__name__, state_names(lstm)
    order = ONNX_ORDER[operator]

    def stacked(name: str, layer: int) -> np.ndarray:
        gates = [getattr(lstm, f"{name}_l{layer}{s}").detach().chunk(len(order)) for s in suffixes]
        return np.stack([torch.cat([each[gate] for gate in order]).numpy() for each in gates])

    def tensor(name: str, *dims: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)

    width, state = shape.hidden * len(suffixes), (len(suffixes), shape.batch, shape.hidden)
    constants = {"flat": np.array([shape.steps, shape.batch, width])}
    inputs = [tensor("x0", shape.steps, shape.batch, shape.inputs)]
    outputs = [tensor(f"x{shape.layers}", shape.steps, shape.batch, width)]
    nodes = []
    for k in range(shape.layers):
        constants[f"W{k}"], constants[f"R{k}"] = stacked("weight_ih", k), stacked("weight_hh", k)
        constants[f"B{k}"] = np.concatenate([stacked("bias_ih", k), stacked("bias_hh", k)], axis=1)
        inputs += [tensor(f"{name}{k}", *state) for name in states]
        outputs += [tensor(f"{name}n{k}", *state) for name in states]
        nodes.append(
            helper.make_node(
                operator,
                [f"x{k}", f"W{k}", f"R{k}", f"B{k}", "", *(f"{name}{k}" for name in states)],
                [f"y{k}", *(f"{name}n{k}" for name in states)],
                hidden_size=shape.hidden,
                direction="bidirectional" if shape.bidirectional else "forward",
                **({"linear_before_reset": 1} if operator == "GRU" else {}),
            )
        )
        last = f"y{k}"
        if shape.bidirectional:
            nodes.append(helper.make_node("Transpose", [last], [f"t{k}"], perm=[0, 2, 1, 3]))
            last = f"t{k}"
        nodes.append(helper.make_node("Reshape", [last, "flat"], [f"x{k + 1}"]))
    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "lstm", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def peers(lstm: torch.nn.RNNBase, shape: Shape, x: np.ndarray, threads: int) -> dict[str, Call]:
    """Ready calls by name. Names ending in `-int8` are approximate; the others compute in float32."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    torch.set_num_threads(threads)
    zeros = np.zeros((1 + shape.bidirectional, shape.batch, shape.hidden), np.float32)
    feed = {"x0": x} | {f"{part}{k}": zeros for k in range(shape.layers) for part in state_names(lstm)}

    def in_torch(module: torch.nn.Module) -> Call:
        tensor = torch.from_numpy(x)

        def call() -> np.ndarray:
            with torch.inference_mode():
                return module(tensor)[0].numpy()

        return call

    def in_onnxruntime(path: Path) -> Call:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda: session.run(None, feed)[0]

    def in_openvino(path: Path) -> Call:
        import openvino

        config = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        request = openvino.Core().compile_model(str(path), "CPU", config).create_infer_request()
        return lambda: request.infer(feed, share_inputs=True, share_outputs=True)[0]

    def torch_int8() -> Call:
        if isinstance(lstm, torch.nn.RNN):
            raise RuntimeError("PyTorch does not quantise a plain RNN")
        return in_torch(torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(lstm), {type(lstm)})[0])

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exact, small = Path(folder, "exact.onnx"), Path(folder, "int8.onnx")
        onnx.save(to_onnx(lstm, shape), exact)
        quantize_dynamic(exact, small, weight_type=QuantType.QInt8, per_channel=True, reduce_range=True)
        calls = {
            "torch": in_torch(lstm),
            "onnxruntime": in_onnxruntime(exact),
        }
        if isinstance(lstm, torch.nn.LSTM):  # it has none for other cells
            calls["onnxruntime-int8"] = in_onnxruntime(small)
        for name, build in {"openvino": lambda: in_openvino(exact), "torch-int8": torch_int8}.items():
            try:
                calls[name] = build()
            except (ImportError, AttributeError, RuntimeError) as error:
                print(f"{name} is left out: {error}", file=sys.stderr)
    return calls


def race(calls: dict[str, Call], rounds: int = 5, seconds: float = 0.08) -> dict[str, float]:
    """Seconds per call. Runtimes take turns, so that drift on a shared machine hits all alike.

    The benchmarks have a timer of their own, so that the library is never judged by the one that it tunes itself with.
    """
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.03)  # lets the previous runtime's threads stop spinning
            call()
            times, end = [], time.perf_counter() + seconds
            while len(times) < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            medians[name].append(statistics.median(times))
    return {name: statistics.median(values) for name, values in medians.items()}


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64)))
