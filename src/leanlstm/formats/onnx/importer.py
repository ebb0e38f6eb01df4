"""Reads a whole ONNX graph as one of ours. Its recurrent nodes must be our operator already."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import onnx_ir as ir

from leanlstm.core import Affine, Network, Part
from leanlstm.formats.onnx import loops
from leanlstm.formats.onnx.constants import evaluate
from leanlstm.formats.onnx.definitions import definition_of
from leanlstm.formats.onnx.graphs import attributes, fed, fixed_sizes, initializers, is_standard, needed_for, opset_of
from leanlstm.formats.onnx.translations import DTYPES, TRANSLATIONS, Translation, array_of, dtype_of
from leanlstm.graph import Graph, Port, layers
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes import with_settled_parts
from leanlstm.runtime.onnx_slot import DOMAIN

WITH_WEIGHTS = ("MatMul", "Gemm", "Conv")
LOOPS = {"Scan": loops.scan, "Loop": loops.loop}


class RefusalError(ValueError):
    """It names its node already."""


def import_graph(model: ir.Model, parts: Mapping[str, Part]) -> Graph:
    """`parts` has those that our nodes name, and any linear layers that are to replace the graph's own.

    Raises ValueError, with the reason, for a graph that the engine cannot run.
    """
    return Importer(model, parts).graph().with_parts(parts)


class Importer:
    """
    Attributes:
        linear_nodes: by its output, the part that each node with a matrix became, and its weights' shape.
        rearranged: the other affine parts, whose weights could not be written back into their nodes.
    """

    def __init__(self, model: ir.Model, parts: Mapping[str, Part], *, strict: bool = True) -> None:
        inputs = [each for each in fed(model.graph) if strict or _dtype(each) in DTYPES]
        self._model, self._given, self._opset = model, parts, opset_of(model)
        self._builder = GraphBuilder(list(map(port_of, inputs)))
        self._builder.parts = {name: part for name, part in parts.items() if not isinstance(part, Affine)}
        # What each value stands for. A tensor becomes a constant when it is first read.
        self._known: dict[ir.Value | None, int | ir.TensorProtocol | None] = {}
        self._known.update({each: each.const_value for each in initializers(model)})
        self._known.update({each: number for number, each in enumerate(inputs)})
        self._graphs = set(model.graphs())
        self.linear_nodes: dict[str | None, tuple[str, tuple[int, ...]]] = {}
        self.rearranged: set[str] = set()

    def graph(self) -> Graph:
        results = self._block(self._model.graph)
        graph = with_settled_parts(read := self._builder.finish(list(map(port_of, self._model.graph.outputs)), results))
        changed = {name for name, part in graph.parts.items() if read.parts.get(name, part) is not part}
        self.linear_nodes = {key: each for key, each in self.linear_nodes.items() if each[0] not in changed}
        self.rearranged |= changed
        return graph

    def obstacles(self, types: Mapping[str | None, ir.DataType | None]) -> dict[int, str | None]:
        """For each node of the outermost graph that is not constant, by its place: why the engine cannot run it.

        `types` are the known types of values. What follows such a node is judged as if it were an input.
        """
        builder, found = self._builder, dict[int, str | None]()
        for place, node in enumerate(self._model.graph):
            try:
                self._read(node, with_bias=False)
                made = [value for each in node.outputs if isinstance(value := self._known.get(each), int)]
                if not all(value in builder.constants for value in made):
                    found[place] = None
            except ValueError as error:
                found[place] = str(error)
                for each in [each for each in node.outputs if types.get(each.name) in DTYPES]:
                    self._known[each] = builder.unknown(real=types[each.name] == ir.DataType.FLOAT)
        return found

    def _block(self, graph: ir.Graph, wanted: Sequence[ir.Value] | None = None) -> list[int]:
        """A loop's body is read only as far as the `wanted` values need, and maybe more than once."""
        for each in (each for node in graph for each in node.outputs):
            self._known.pop(each, None)
        nodes = graph if wanted is None else needed_for(graph, wanted)
        for node in sorted(nodes, key=lambda node: not is_standard(node, "Constant")):  # a bias may follow its product
            if self._known.keys().isdisjoint(node.outputs):  # or it is an addition that became a bias
                self._read(node, with_bias=True)
        return list(map(self._value, wanted or graph.outputs))

    def _body(self, graph: ir.Graph, given: Mapping[ir.Value, int], wanted: Sequence[ir.Value]) -> list[int]:
        self._known.update(given.items())
        label = self._builder.label
        results, self._builder.label = self._block(graph, wanted), label
        return results

    def _read(self, node: ir.Node, *, with_bias: bool) -> None:
        self._builder.last_affine = None
        self._builder.label = label = str(node.name or next((each.name for each in node.outputs), ""))
        try:
            outputs, values = (with_bias and self._with_bias(node)) or (node.outputs, self._node(node))
            if any(each.name for each in outputs[len(values) :]):
                raise ValueError(f"the engine gives only the first {len(values)} of its outputs")
        except RefusalError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            with suppress(ValueError, TypeError, LookupError, AttributeError):
                return self._fold(node)
            raise RefusalError(f"the {node.op_type} node {label!r} cannot run in the engine: {error}") from None
        self._known.update({each: value for each, value in zip(outputs, values, strict=False) if each.name})

    def _fold(self, node: ir.Node) -> None:
        """Any operator on constants, of any type, is left to ONNX Runtime."""
        if not (outputs := [each for each in node.outputs if each.name and node.graph in self._graphs]):
            raise ValueError("it gives no value of the model")
        for each, array in zip(outputs, evaluate(self._model, node, outputs)[0], strict=True):
            self._known[each] = ir.Tensor(array, name=each.name)

    def _with_bias(self, node: ir.Node) -> tuple[Sequence[ir.Value], list[int]] | None:
        """A MatMul and the Add after it as one layer: the outputs of that addition, and their values."""
        if not is_standard(node, "MatMul") or (product := node.outputs[0]).is_graph_output():
            return None
        if len(uses := list(product.uses())) != 1 or not is_standard(addition := uses[0].node, "Add"):
            return None
        builder, (x, weights), other = self._builder, map(self._value, node.inputs), addition.inputs[1 - uses[0].idx]
        is_near = addition.graph is node.graph and other in self._known
        bias, matrix = builder.constants.get(self._value(other) if is_near else -1), builder.constants.get(weights)
        if bias is None or matrix is None or bias.ndim != 1 or bias.shape != matrix.shape[1:]:
            return None
        y = layers.linear(builder, builder.label, x, matrix.T, bias)
        return addition.outputs, self._noting_its_part(node, [x, weights], [y])

    def _node(self, node: ir.Node) -> list[int]:
        builder = self._builder
        if node.domain not in ("", DOMAIN):
            raise ValueError("the engine lacks this operator")
        inputs, given = [self._value(each) if each else None for each in node.inputs], attributes(node)
        if node.domain == DOMAIN:
            return self._own(str(node.name), inputs)
        if node.op_type == "If":
            ways = (partial(self._block, given[key]) for key in ("then_branch", "else_branch"))
            return builder.branch(self._value(node.inputs[0]), *ways)
        name = builder.label
        translation = Translation(builder, inputs, given, len(node.outputs), self._opset, name, self._given.get(name))
        if node.op_type in LOOPS:
            return LOOPS[node.op_type](translation, self._body)
        if node.op_type not in TRANSLATIONS:
            return self._as_defined(node, inputs)
        made = TRANSLATIONS[node.op_type](translation)
        if translation.attributes:
            raise ValueError(f"the engine does not know its attribute {min(map(str, translation.attributes))}")
        return self._noting_its_part(node, inputs, made if isinstance(made, list) else [made])

    def _own(self, name: str, inputs: list[int | None]) -> list[int]:
        """A session's operator."""
        builder, part = self._builder, self._given[name]
        assert isinstance(part, Network)
        y, *state = builder.add_layer("recurrent", name, [*inputs, *[None] * (5 - len(inputs))], 3)
        shape = [0, 0, len(part.layers[-1]), part.outputs // len(part.layers[-1])]
        return [builder("transpose", builder("reshape", y, shape, None), [0, 2, 1, 3]), *state]

    def _as_defined(self, node: ir.Node, inputs: list[int | None]) -> list[int]:
        """By the standard's own definition of it in other operators."""
        reals = [None if value is None else self._builder.is_real(value) for value in inputs]
        body, outer = definition_of(node, self._opset, reals), self._opset
        self._known.update(zip(body.inputs, inputs, strict=False))
        label, self._opset = self._builder.label, opset_of(body)
        try:
            for inner in body:
                inner.name = label
                self._read(inner, with_bias=False)
        except RefusalError as error:
            raise ValueError(f"in its definition, {error}") from None
        finally:
            self._opset = outer
        return list(map(self._value, body.outputs))

    def _noting_its_part(self, node: ir.Node, inputs: Sequence[int | None], outputs: list[int]) -> list[int]:
        if (name := self._builder.last_affine) is not None:
            is_own = node.op_type in WITH_WEIGHTS and node.graph in self._graphs
            if is_own and (weights := self._builder.constants.get(inputs[1] or -1)) is not None:
                self.linear_nodes[node.outputs[0].name] = name, weights.shape
            else:
                self.rearranged.add(name)
        return outputs

    def _value(self, value: ir.Value | None) -> int:
        if (found := self._known.get(value)) is None:
            raise ValueError(f"nothing makes {value and value.name!r}, or it is of a type that the engine lacks")
        if not isinstance(found, int):
            self._known[value] = found = self._builder.constant(array_of(found))
        return found


def _dtype(value: ir.Value) -> ir.DataType:
    return value.type.dtype if isinstance(value.type, ir.TensorType) else ir.DataType.UNDEFINED


def port_of(value: ir.Value) -> Port:
    shape = None if value.shape is None else tuple(fixed_sizes(value))
    return Port(str(value.name), dtype_of(_dtype(value), repr(value.name)), shape)
