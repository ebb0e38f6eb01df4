"""Finds a graph's recurrent nodes, and says why whatever else looks like one is left alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from leanlstm.core import Network, Part
from leanlstm.core.arrays import Array
from leanlstm.core.format.container import FormatError
from leanlstm.core.patterns import Patterns, listed
from leanlstm.formats.onnx.constants import evaluate
from leanlstm.formats.onnx.graphs import copied, drop_unused, is_standard, nested, set_inputs
from leanlstm.formats.onnx.nodes import WEIGHTS, inputs_of, is_recurrent, network_of, put_steps_first
from leanlstm.formats.onnx.number_types import widen
from leanlstm.formats.onnx.overrides import EXTERNAL, apply_overrides, digests, record_dropped
from leanlstm.formats.onnx.protos import holders
from leanlstm.formats.onnx.reading import Source, name_of, read_model
from leanlstm.formats.onnx.session import NODES, Placement, Session
from leanlstm.formats.onnx.spelled_out import find_cells, fuse
from leanlstm.runtime.onnx_slot import DOMAIN, OPERATOR

SPELLED_OUT = (
    "is an LSTM cell spelled out in a way that leanlstm cannot read as one layer, so it runs in the engine only as "
    "products and gates; export the model with an LSTM node (torch.nn.LSTM, or a Keras LSTM that is not unrolled)"
)
LOOP = "is a loop over steps, which the engine runs only with the graph around it"
OTHERS = {"AttnLSTM": "is an LSTM with attention inside, which the engine lacks; it runs as before"}


class Target(NamedTuple):
    """`sources` are the initializers that its weights come from."""

    node: ir.Node
    weights: dict[str, Array]
    network: Network
    sources: set[str]


@dataclass(frozen=True)
class Survey:
    """In `model`, every recurrent node has layout 0 and a name of its own. Cells that were spelled out are nodes."""

    model: ir.Model
    targets: dict[str, Target]
    skipped: dict[str, str]
    unwanted: frozenset[str] = frozenset()  # those of `skipped` that the caller's patterns left out
    converted: dict[str, Part] = field(default_factory=dict)  # the nodes that are our operator already
    unfused: ir.Model | None = None  # with its cells spelled out, if it had such
    options: Any = None  # the caller's SessionOptions, for every session
    digests: dict[str, str] = field(default_factory=dict)  # of the source's initializers

    @property
    def original(self) -> ir.Model:
        return self.model if self.unfused is None else self.unfused

    @property
    def networks(self) -> dict[str, Network]:
        return {name: target.network for name, target in self.targets.items()}

    @property
    def spelled_out(self) -> list[str]:
        """The cells and loops that are written as products and gates, and run in the engine if their graph does."""
        return [name for name, reason in self.skipped.items() if reason in (SPELLED_OUT, LOOP)]

    def require_lstm(self, remark: str = "") -> None:
        if not self.targets:
            reasons = "".join(f"\n  {name}: {reason}" for name, reason in self.skipped.items())
            ending = f"{remark}. Skipped:{reasons}" if reasons else " in the graph"
            raise ValueError(f"found no LSTM node, nor a GRU or RNN node, to convert{ending}")

    def session(self, parts: Mapping[str, Part], threads: int, placement: Placement = NODES) -> Session:
        """With these nodes in the engine, faster or not. With more in it, all nodes are, and `parts` replace some."""
        if placement == NODES:
            return Session(self.with_operators(parts), parts, self.skipped, threads=threads, options=self.options)
        model, skipped = self.with_operators(self.targets), {} if placement.whole else dict(self.skipped)
        places = {place for region in placement.regions for place in region}
        inside = {node.name for place, node in enumerate(model.graph) if place in places}
        skipped = {name: reason for name, reason in skipped.items() if name not in inside}
        return Session(
            model, self.networks | dict(parts), skipped, threads=threads, placement=placement, options=self.options
        )

    def with_operators(self, names: Iterable[str]) -> ir.Model:
        """A copy in which these nodes are our operator, and what only they needed is gone."""
        chosen = set(names)
        model = copied(self.model if chosen else self.original)
        for node in model.graph.all_nodes():
            if is_recurrent(node) and node.name in chosen:
                _make_operator(node, self.targets[node.name].network)
        if chosen:
            model.opset_imports[DOMAIN] = 1
            # A weight that is also an input could be fed another value, which the engine would not see.
            frozen = set().union(*(self.targets[name].sources for name in chosen if model.ir_version >= 4))
            model.graph.inputs[:] = [each for each in model.graph.inputs if each.name not in frozen]
            drop_unused(model)
            record_dropped(model, self.digests)
        return model


def survey(source: Source, include: Patterns = None, exclude: Patterns = None, options: Any = None) -> Survey:
    try:
        model = read_model(source)
    except FormatError as error:
        if options is not None and "data of" in str(error):
            raise FormatError(f"{error}. {EXTERNAL}") from None
        raise
    try:
        apply_overrides(model, options)
        unfused, held = None, digests(model)
        widen(model, keep_ends=True)
        if cells := find_cells(model):
            _look(unfused := copied(model))
            fuse(model, cells)
        targets, skipped = _look(model)
    except (TypeError, AttributeError, RecursionError) as error:  # protobuf lets any field hold any bytes
        raise FormatError(f"cannot read {name_of(source)}: its graph is damaged ({error})") from None
    known = [*targets, *skipped]
    included = set(known) if include is None else matching(known, include, "include")
    excluded = set() if exclude is None else matching(known, exclude, "exclude")
    unwanted = [name for name in targets if name in excluded or name not in included]
    for name in unwanted:
        skipped[name] = f"is left out by {'exclude' if name in excluded else 'include'}="
        del targets[name]
    return Survey(model, targets, skipped, frozenset(unwanted), unfused=unfused, options=options, digests=held)


def survey_of(model: ir.Model, converted: dict[str, Part]) -> Survey:
    """Of a session's graph."""
    return Survey(model, *_look(model), converted=converted)


def matching(names: list[str], patterns: Patterns, option: str) -> set[str]:
    found: set[str] = set()
    for pattern in listed(patterns):
        if not isinstance(pattern, str):
            raise TypeError(f"{option}= takes patterns of node names, such as '*encoder*', not {pattern!r}")
        if not (own := {name for name in names if name == pattern or fnmatchcase(name, pattern)}) and names:
            raise ValueError(f"{option}={pattern!r} matches no recurrent node; they are {', '.join(names)}")
        found |= own
    return found


def _make_operator(node: ir.Node, network: Network) -> None:
    set_inputs(node, list(map(inputs_of(node).get, ("X", "sequence_lens", "initial_h", "initial_c"))))
    node.domain, node.op_type = DOMAIN, OPERATOR
    node.attributes.clear()
    node.resize_outputs(3)
    cells, _, hidden = network.state_shapes(1)[0]
    c_width = hidden * (len(network.kind.state) > 1)
    shapes = [None, len(network.layers[-1]), None, hidden], [cells, None, hidden], [cells, None, c_width]
    for index, (value, shape) in enumerate(zip(node.outputs, shapes, strict=True)):
        value.name = value.name or f"{node.name}/unused_{index}"
        if value.type is None:  # ONNX Runtime cannot infer it, and simplifies less without the shape
            value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(shape)


def _look(model: ir.Model) -> tuple[dict[str, Target], dict[str, str]]:
    targets: dict[str, Target] = {}
    skipped: dict[str, str] = {}
    nodes = list(model.graph.all_nodes())
    taken = {node.name for node in nodes}

    def name_of(node: ir.Node) -> str:
        if node.name and node.name not in targets and node.name not in skipped:
            return node.name
        stem = node.name or node.op_type
        return next(name for index in count() if (name := f"{stem}_{index}") not in {*taken, *targets, *skipped})

    for node in nodes:
        if is_recurrent(node):
            node.name = name = name_of(node)
            put_steps_first(node)
            try:
                targets[name] = _target(model, node, targets.values())
            except ValueError as error:
                skipped[name] = f"is left as it is: {error}"
        elif node.op_type in OTHERS:
            skipped[name_of(node)] = OTHERS[node.op_type]
        elif is_standard(node, "Loop", "Scan") and _holds_a_cell(node):
            skipped[name_of(node)] = LOOP
        elif {*holders(node)} <= {"If"} and _updates_a_cell(node):
            skipped[name_of(node)] = SPELLED_OUT
    return targets, skipped


def _target(model: ir.Model, node: ir.Node, earlier: Iterable[Target]) -> Target:
    """Nodes that are alike, as in an unrolled decoder, share one network."""
    given = {role: value for role, value in inputs_of(node).items() if role in WEIGHTS}
    arrays, sources = evaluate(model, node, list(given.values()))
    weights = dict(zip(given, arrays, strict=True))
    for other in earlier:
        if (
            (other.node.op_type, other.node.attributes) == (node.op_type, node.attributes)
            and other.weights.keys() == weights.keys()
            and all(np.array_equal(other.weights[role], weights[role]) for role in weights)
        ):
            return Target(node, other.weights, other.network, sources)
    return Target(node, weights, network_of(node, weights), sources)


def _holds_a_cell(loop: ir.Node) -> bool:
    inner = nested(loop)
    return not any(map(is_recurrent, inner)) and any(is_standard(each, "MatMul", "Gemm", "Conv") for each in inner)


def _updates_a_cell(node: ir.Node) -> bool:
    """Whether it is f * c + i * tanh(g), with two gates of their own. A GRU has one, and 1 less that."""
    if not is_standard(node, "Add") or [each.op_type for each in node.predecessors()] != ["Mul", "Mul"]:
        return False
    terms = [{each.op_type for each in term.predecessors()} for term in node.predecessors()]
    return all(term & {"Sigmoid", "HardSigmoid", "Clip"} for term in terms) and any("Tanh" in term for term in terms)
