"""A PyTorch model as an ONNX file. PyTorch's own exporter gives the nodes of each operator that the engine lacks."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
import sympy
import torch
from torch import Tensor, fx, nn

from leanlstm.core.format.atomic import PathLike, write_atomically
from leanlstm.formats.onnx import operator_export
from leanlstm.formats.onnx.builder import OPSET, Builder
from leanlstm.formats.onnx.export import check_file, write_checked
from leanlstm.formats.onnx.exported import with_record
from leanlstm.formats.onnx.graphs import fixed_sizes, reads
from leanlstm.formats.onnx.writer import model_of, standard_layer
from leanlstm.graph import Node
from leanlstm.pytorch import compat
from leanlstm.pytorch.capture.reader import Foreign, inputs_among
from leanlstm.pytorch.capture.recording import quietly, tensors_in
from leanlstm.pytorch.capture.values import Value
from leanlstm.pytorch.capture.whole import Capture, refuse
from leanlstm.pytorch.provenance import record_of
from leanlstm.runtime import PackedGraph
from leanlstm.runtime.model import PackedModel

WHOLE = {torch.bool: "bool", torch.int32: "int32"}  # which a graph holds as int64


def export_onnx(model: Any, path: PathLike, sample: Any, dynamic_shapes: Any) -> None:
    capture, calls = _captured(model, sample, dynamic_shapes)
    write_checked(with_record(model_of(capture.graph, standard_layer, calls), record_of(model)), path, capture.trials())


def export_with_operator(model: Any, path: PathLike, sample: Any, dynamic_shapes: Any) -> None:
    """One node if the whole model runs in the engine, and otherwise one for each call of a layer that does."""
    capture = Capture(model, _required(sample), dynamic_shapes)
    try:
        graph = capture.for_engine()
    except ValueError:
        capture, calls = _captured(model, sample, dynamic_shapes)
        layer = operator_export.operators_for(capture.parts)
        check_file(model_of(capture.graph, layer, calls), (each._replace(rounded=None) for each in capture.trials()))
        rounded = model_of(capture.graph.with_parts(capture.parts), layer, calls)
        write_atomically(path, check_file(with_record(rounded, record_of(model)), ()))
    else:
        whole = PackedModel(PackedGraph.of(graph), record=record_of(model))
        operator_export.export_with_operator(whole, path, next(capture.trials()).feeds)


def _required(sample: Any) -> Any:
    if sample is None:
        raise ValueError("a PyTorch model is captured, which takes a sample: export_onnx(model, path, sample)")
    return sample


def _captured(model: Any, sample: Any, dynamic_shapes: Any) -> tuple[Capture, "_ForeignCalls | None"]:
    capture = Capture(model, _required(sample), dynamic_shapes, for_onnx=True)
    try:
        refuse(capture.obstacles)
        return capture, _ForeignCalls(capture.foreign) if capture.foreign else None
    except ValueError as error:
        raise ValueError(f"nothing was written, as {error}") from None


class _ForeignCalls:
    """All are exported at once, side by side, each with inputs of its own."""

    def __init__(self, calls: Mapping[int, Foreign]) -> None:
        self._calls = calls
        try:
            self._model = _exported(calls)
        except ValueError:
            refuse(
                [f"PyTorch cannot export {reason}" for key, call in calls.items() if (reason := _failure(key, call))]
            )
            raise

    def begin(self, builder: Builder) -> ir.Model:
        """Takes a copy of the export apart. What depends on no input is written at once."""
        graph = self._model.graph.clone()
        self._ends = {each.name: each for each in (*graph.inputs, *graph.outputs)}
        owners = {each: int(str(each.name).split("/")[1]) for each in graph.inputs}
        self._nodes: dict[int | None, list[ir.Node]] = {}
        for node in graph:
            owner = next((owners[each] for each in reads(node) if each in owners), None)
            owners |= dict.fromkeys(node.outputs, owner) if owner is not None else {}
            self._nodes.setdefault(owner, []).append(node)
            graph.remove(node)
            for each in node.outputs:
                each.type = each.shape = None  # they are those of the examples
        builder.nodes += self._nodes.get(None, ())
        builder.constants += graph.initializers.values()
        graph.initializers.clear()
        graph.outputs.clear()
        return self._model

    def __call__(self, builder: Builder, node: Node, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        key = node.outputs[0]
        call = self._calls[key]
        for at, (given, value) in enumerate(zip(inputs_among(call.arguments), inputs, strict=True)):
            if (own := self._ends.get(_name(key, "input", at))) is None:
                continue
            if not isinstance(given, Value):
                shape = builder.join([builder.add("Unsqueeze", value, builder.integers([0])), builder.integers([0])], 0)
                value, given = builder.add("ConstantOfShape", shape), Value(like=_example(given, call))
            elif given.like.dtype in WHOLE:
                value = builder.cast(value, WHOLE[given.like.dtype])
            for axis, size in enumerate(fixed_sizes(own)[: given.ndim]):
                if size is not None and not isinstance(given.shape[axis], int):
                    found = builder.pick(builder.add("Shape", value), axis, 0)
                    gap = builder.add("Neg", builder.add("Abs", builder.add("Sub", found, builder.integers(size))))
                    value = builder.require(value, gap, f"{call.obstacle.partition(': ')[0]} needs a size of {size}")
            own.replace_all_uses_with(value)
        builder.nodes += self._nodes.get(key, ())
        made = [(self._ends[_name(key, "output", at)], each) for at, each in enumerate(tensors_in(call.result))]
        return [builder.cast(value, "int64") if each.dtype in WHOLE else value for value, each in made]


def _name(key: int, role: str, at: int) -> str:
    return f"pytorch/{key}/{role}_{at}"


def _example(given: Any, call: Foreign) -> Tensor:
    """A size is passed as the length of an empty tensor, so that the exporter keeps it open."""
    if not isinstance(given, Value):
        if not given.is_integer:
            raise ValueError(f"{call.obstacle.partition(': ')[0]} is given a float that depends on the inputs")
        return torch.zeros(int(call.example(given)), 0)
    shape = [size if isinstance(size, int) else int(call.example(size)) for size in given.shape]
    return torch.zeros(shape, dtype=given.like.dtype)


def _exported(calls: Mapping[int, Foreign]) -> ir.Model:
    class Calls(nn.Module):
        def forward(self, tensors: list[Tensor]) -> list[Tensor]:
            given = iter(tensors)

            def filled(each: Any) -> Any:
                if isinstance(each, Value):
                    return next(given) if each.constant is None else each.constant
                return next(given).shape[0] if isinstance(each, sympy.Basic) else each

            arguments = [(call.target, fx.node.map_aggregate(call.arguments, filled)) for call in calls.values()]
            return [each for target, (args, kwargs) in arguments for each in tensors_in(target(*args, **kwargs))]

    try:
        import onnxscript  # noqa: F401
    except ImportError:
        first = next(iter(calls.values())).obstacle.partition(": ")[0]
        raise ImportError(
            f"exporting {first} needs onnxscript: install leanlstm with its extras torch and onnx"
        ) from None
    inputs = [(key, at, each) for key, call in calls.items() for at, each in enumerate(inputs_among(call.arguments))]
    examples = [_example(each, calls[key]) for key, _, each in inputs]
    shapes = [each.shape if isinstance(each, Value) else [each, 0] for _, _, each in inputs]
    axes = [[None if isinstance(size, int) else torch.export.Dim.AUTO for size in shape] for shape in shapes]
    outputs = [_name(key, "output", at) for key, call in calls.items() for at in range(len(tensors_in(call.result)))]
    try:
        with quietly(), compat.sizes_of_one_stay_open(), torch.inference_mode(False), torch.no_grad():
            program = torch.export.export(Calls(), (examples,), dynamic_shapes=(axes,), strict=False)
            names = [_name(key, "input", at) for key, at, _ in inputs]
            found = torch.onnx.export(
                program, input_names=names, output_names=outputs, opset_version=OPSET, dynamo=True, verbose=False
            )
    except Exception as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        raise ValueError(str(error).strip().partition("\n")[0]) from None
    assert found is not None
    return found.model


def _failure(key: int, call: Foreign) -> str | None:
    try:
        _exported({key: call})
    except ValueError as error:
        return f"{call.obstacle.partition(': ')[0]}: {error}"
    return None
