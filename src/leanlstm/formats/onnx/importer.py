"""Reads a whole ONNX graph as one of ours. Its recurrent nodes must be our operator already."""

from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, numpy_helper

from leanlstm.core import Affine, Network, Part
from leanlstm.formats.onnx import loops
from leanlstm.formats.onnx.constants import evaluate
from leanlstm.formats.onnx.definitions import definition_of
from leanlstm.formats.onnx.graphs import STANDARD_DOMAINS, attributes, needed_for, opset_of, padded, walk
from leanlstm.formats.onnx.translations import DTYPES, TRANSLATIONS, Translation, array_of, dtype_of
from leanlstm.graph import Graph, Port, layers
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes import with_fast_loops
from leanlstm.runtime.onnx_slot import DOMAIN

WITH_WEIGHTS = ("MatMul", "Gemm", "Conv")
LOOPS = {"Scan": loops.scan, "Loop": loops.loop}
Scope = ChainMap[str, int | TensorProto]
"""What each name stands for. A tensor becomes a value when it is first read."""


class RefusalError(ValueError):
    """It names its node already."""


def import_graph(model: ModelProto, parts: Mapping[str, Part]) -> Graph:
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

    def __init__(self, model: ModelProto, parts: Mapping[str, Part], *, strict: bool = True) -> None:
        self._model, weights = model, {each.name for each in model.graph.initializer}
        inputs = [each for each in model.graph.input if each.name not in weights]
        self._inputs = [_port(each) for each in inputs if strict or each.type.tensor_type.elem_type in DTYPES]
        self._builder = GraphBuilder(self._inputs)
        self._builder.parts = {name: part for name, part in parts.items() if not isinstance(part, Affine)}
        self._given = parts
        self._opset = opset_of(model)
        self.linear_nodes: dict[str, tuple[str, tuple[int, ...]]] = {}
        self.rearranged: set[str] = set()
        placed = list(walk(model.graph))
        self._scopes = {name: each.scope for each in placed for name in each.node.output}
        self._reads = Counter(name for each in placed for name in each.node.input)
        graphs = {id(each.graph): each.graph for each in placed}
        self._reads.update(each.name for graph in graphs.values() for each in graph.output)

    def graph(self) -> Graph:
        scope = Scope({port.name: value for value, port in enumerate(self._inputs)})
        results = self._block(scope, self._model.graph)
        return with_fast_loops(self._builder.finish([_port(each) for each in self._model.graph.output], results))

    def obstacles(self, types: Mapping[str, int]) -> dict[int, str | None]:
        """For each node of the outermost graph that is not constant, by its place: why the engine cannot run it.

        `types` are the known types of values. What follows such a node is judged as if it were an input.
        """
        graph, builder = self._model.graph, self._builder
        scope = Scope({port.name: value for value, port in enumerate(self._inputs)})
        scope = scope.new_child({each.name: each for each in graph.initializer})
        found: dict[int, str | None] = {}
        for place, node in enumerate(graph.node):
            try:
                scope.update(self._outputs(node, scope, {}))
                made = [value for name in node.output if name and isinstance(value := scope[name], int)]
                if not all(value in builder.constants for value in made):
                    found[place] = None
            except ValueError as error:
                found[place] = str(error)
                known = [name for name in node.output if types.get(name) in DTYPES]
                scope.update({name: builder.unknown(real=types[name] == TensorProto.FLOAT) for name in known})
        return found

    def _block(
        self, outer: Scope, graph: GraphProto, given: dict[str, int] | None = None, wanted: Sequence[str] | None = None
    ) -> list[int]:
        """A loop's body is `given` its inputs, and is read only as far as the `wanted` names need."""
        if graph.sparse_initializer:
            raise ValueError("it has sparse initializers, which the engine lacks")
        scope = outer.new_child({each.name: each for each in graph.initializer})
        scope.update(given or {})
        nodes = graph.node if wanted is None else needed_for(graph, wanted)
        sums = {name: node for node in graph.node if _is(node, "Add") for name in node.input if self._reads[name] == 1}
        for node in sorted(nodes, key=lambda node: not _is(node, "Constant")):  # a bias may follow its product
            if any(name in scope.maps[0] for name in node.output):
                continue  # an addition that became a bias
            scope.update(self._outputs(node, scope, sums))
        return [self._value(name, scope) for name in wanted or [each.name for each in graph.output]]

    def _body(self, scope: Scope, *arguments: Any) -> list[int]:
        label = self._builder.label
        results, self._builder.label = self._block(scope, *arguments), label
        return results

    def _outputs(self, node: NodeProto, scope: Scope, sums: Mapping[str, NodeProto]) -> Mapping[str, int | TensorProto]:
        self._builder.last_affine = None
        self._builder.label = label = str(node.name or next(iter(node.output), ""))
        try:
            names, values = self._node(node, scope, sums)
            if any(names[len(values) :]):
                raise ValueError(f"the engine gives only the first {len(values)} of its outputs")
        except RefusalError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            with suppress(ValueError, TypeError, LookupError, AttributeError):
                return self._folded(node)
            raise RefusalError(f"the {node.op_type} node {label!r} cannot run in the engine: {error}") from None
        return {name: value for name, value in zip(names, values, strict=False) if name}

    def _folded(self, node: NodeProto) -> dict[str, int | TensorProto]:
        """Any operator on constants, of any type, is left to ONNX Runtime."""
        names = list(filter(None, node.output))
        arrays, _ = evaluate(self._model, self._scopes[names[0]], names)
        return {name: numpy_helper.from_array(array, name) for name, array in zip(names, arrays, strict=True)}

    def _node(self, node: NodeProto, scope: Scope, sums: Mapping[str, NodeProto]) -> tuple[Sequence[str], list[int]]:
        """The names and the values of its outputs."""
        builder = self._builder
        if node.domain != DOMAIN and not any(_is(node, name) for name in ("If", *LOOPS, *TRANSLATIONS)):
            return node.output, self._as_defined(node, scope)
        inputs = [self._value(name, scope) if name else None for name in node.input]
        if node.domain == DOMAIN:
            return node.output, self._own(node, inputs)
        if node.op_type == "If":
            then, otherwise = (attributes(node)[key] for key in ("then_branch", "else_branch"))
            condition = self._value(node.input[0], scope)
            return node.output, builder.branch(condition, *(partial(self._block, scope, g) for g in (then, otherwise)))
        if node.op_type == "MatMul" and (addition := sums.get(node.output[0])) is not None:
            other = next(name for name in padded(addition.input, 2) if name != node.output[0])
            bias = builder.constants.get(self._value(other, scope)) if other in scope else None
            matrix = builder.constants.get(self._value(node.input[1], scope))
            if bias is not None and matrix is not None and bias.ndim == 1 and bias.shape == matrix.shape[1:]:
                y = layers.linear(builder, builder.label, self._value(node.input[0], scope), matrix.T, bias)
                return addition.output, self._noting_its_part(node, inputs, [y])
        name, given = builder.label, attributes(node)
        translation = Translation(builder, inputs, given, len(node.output), self._opset, name, self._given.get(name))
        if node.op_type in LOOPS:
            return node.output, LOOPS[node.op_type](translation, partial(self._body, scope))
        made = TRANSLATIONS[node.op_type](translation)
        if translation.attributes:
            raise ValueError(f"the engine does not know its attribute {min(map(str, translation.attributes))}")
        return node.output, self._noting_its_part(node, inputs, made if isinstance(made, list) else [made])

    def _own(self, node: NodeProto, inputs: list[int | None]) -> list[int]:
        """A session's operator."""
        builder, part = self._builder, self._given[node.name]
        assert isinstance(part, Network)
        y, *state = builder.add_layer("recurrent", node.name, [*inputs, *[None] * (5 - len(inputs))], 3)
        shape = [0, 0, len(part.layers[-1]), part.outputs // len(part.layers[-1])]
        return [builder("transpose", builder("reshape", y, shape, None), [0, 2, 1, 3]), *state]

    def _as_defined(self, node: NodeProto, scope: Scope) -> list[int]:
        """By the standard's own definition of it in other operators."""
        inputs = [self._value(name, scope) if name and node.domain in STANDARD_DOMAINS else None for name in node.input]
        reals = [None if value is None else self._builder.is_real(value) for value in inputs]
        body, outer = definition_of(node, self._opset, reals), self._opset
        own = Scope({name: value for name, value in zip(body.input, inputs, strict=False) if value is not None})
        label, self._opset = self._builder.label, opset_of(body)
        try:
            for inner in body.node:
                inner.name = label
                own.update(self._outputs(inner, own, {}))
        except RefusalError as error:
            raise ValueError(f"in its definition, {error}") from None
        finally:
            self._opset = outer
        return [
            self._value(name if given else body.output[0], own)
            for name, given in zip(body.output, node.output, strict=False)
        ]

    def _noting_its_part(self, node: NodeProto, inputs: Sequence[int | None], outputs: list[int]) -> list[int]:
        if (name := self._builder.last_affine) is not None:
            is_own = node.op_type in WITH_WEIGHTS and node.output[0] in self._scopes
            if is_own and (weights := self._builder.constants.get(inputs[1] or -1)) is not None:
                self.linear_nodes[node.output[0]] = name, weights.shape
            else:
                self.rearranged.add(name)
        return outputs

    def _value(self, name: str, scope: Scope) -> int:
        own = next((each for each in scope.maps if name in each), None)
        if own is None:
            raise ValueError(f"{name!r} is read before it is made, or is of a type that the engine lacks")
        if not isinstance(value := own[name], int):
            own[name] = value = self._builder.constant(array_of(value))
        return value


def _is(node: NodeProto, operator: str) -> bool:
    return node.domain in STANDARD_DOMAINS and node.op_type == operator


def _port(value: ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    sizes: list[Any] = [each.dim_value if each.HasField("dim_value") else -1 for each in tensor.shape.dim]
    shape = tuple(size if size >= 0 else None for size in sizes) if tensor.HasField("shape") else None
    return Port(str(value.name), dtype_of(tensor.elem_type, repr(value.name)), shape)
