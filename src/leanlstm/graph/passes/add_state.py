"""Turns a graph of whole sequences into one that takes them in chunks, and hands a state from each to the next.

A value with time may have further steps at its start, which repeat the chunk before. It may also have some at its end
that rest on padding, and so are wrong. Those must be cut off before a recurrence or an output.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from leanlstm.core import Network
from leanlstm.graph import layers, reference
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.passes.rewriting import Copier, rewritten
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.time_axis import Probes
from leanlstm.graph.values import MOVING, carried_by, is_zero, values_of

WINDOWED = ("convolve", "windows", *reference.OVER_WINDOWS)
ALONG = {"softmax": 1, "running_sum": 1, "split": 1, "top_k": 2, "gather": 2, "take_along": 2, "put_along": 2}
SPANS, AHEAD = "works along all of time", "looks ahead"


class Streamer:
    """Raises ValueError, with its name, for what cannot stream. `carried` are the inputs that are state already.

    Attributes:
        state: the input that each new output feeds.
        granule: the steps that a chunk must be a multiple of, as strides demand.
    """

    def __init__(self, graph: Graph, probes: Probes, carried: Collection[str]) -> None:
        self._source, self._probes, self._values = graph, probes, values_of(graph)
        self._outermost = set(graph.body.nodes)
        self._carried = {at for at, port in enumerate(graph.inputs) if port.name in carried}
        self._wrong: dict[int, int] = {}  # steps at the end
        self._late: dict[int, str] = {}  # what is known only at the end, and where it comes from
        self._positions: set[int] = set()
        self._started: int | None = None
        self.granule = 1
        opened = [
            port._replace(shape=tuple(None if axis == probes.axes[at] else n for axis, n in enumerate(port.shape)))
            if at in probes.axes and port.shape is not None
            else port
            for at, port in enumerate(graph.inputs)
        ]
        ends = zip(graph.outputs, graph.body.results, strict=True)
        outputs = [
            port._replace(
                shape=port.shape
                and tuple(None if axis in probes.growing(y) else n for axis, n in enumerate(port.shape))
            )
            for port, y in ends
        ]
        self.graph = rewritten(replace(graph, inputs=tuple(opened), outputs=tuple(outputs)), self._rule)
        for port, value in zip(graph.outputs, graph.body.results, strict=True):
            self._require_in_step(value, f"its output {port.name!r}")
        names = zip(self.graph.outputs[len(outputs) :], self.graph.inputs[len(opened) :], strict=True)
        self.state = {output.name: port.name for output, port in names}

    def _rule(self, g: GraphBuilder, node: Node, copy: Copier) -> Sequence[int] | None:
        if node not in self._outermost:
            return None
        probes, self._node = self._probes, node
        timed = list(filter(probes.growing, read := sorted(node.reads)))
        made = [each for each in node.outputs if probes.growing(each)]
        late = [self._late[each] for each in node.reads if each in self._late]
        if node.op in ("shape", "size"):
            return None
        if late and made:
            self._refuse(f"needs at every step what {late[0]} gives only at the end")
        if any(len(probes.growing(each)) > 1 for each in made):
            self._refuse("relates every step to every other")
        if made and any(
            self._values[each].is_real and not probes.is_steady(each)
            for each in read
            if each not in (*timed, *self._late)
        ):
            self._refuse("computes with the length of the whole sequence")
        if late:
            self._late |= dict.fromkeys(node.outputs, late[0])
        if node.reads & self._carried and not timed:
            self._carried.update(node.outputs)
        if self._counts_steps(node) or not timed:
            return None
        self._late |= dict.fromkeys(set(node.outputs) - set(made), self._name)
        for value in made:
            ratios = (self._wrong.get(each, 0) * probes.steps(value)[0] / probes.steps(each)[0] for each in timed)
            self._wrong[value] = math.ceil(max(ratios))
        found = self._with_time(
            g, node, copy, timed[0] if node.inputs[0] not in timed else node.inputs[0] or 0, bool(made)
        )
        if any(probes.steps(each)[1] < self._wrong[each] for each in made):
            self._refuse(AHEAD)
        return found

    def _counts_steps(self, node: Node) -> bool:
        """A count of the steps starts anew in each chunk, so it may only pick them all in order."""
        if node.op == "count_to" and self._probes.growing(node.outputs[0]):
            self._positions.update(node.outputs)
        elif node.reads.isdisjoint(self._positions):
            return False
        elif node.op in (*MOVING, "add", "to_int32") and not any(
            map(self._probes.growing, node.reads - self._positions)
        ):
            self._positions.update(node.outputs)
        else:
            ids = self._probes.short[node.inputs[1] or 0] if node.op == "gather" else np.ones(1)
            if not np.array_equal(ids, np.arange(ids.size)) or node.inputs[0] in self._positions:
                self._refuse("depends on the place of each step in the whole sequence")
            self._wrong[node.outputs[0]] = self._wrong.get(node.inputs[0] or 0, 0)
        return True

    def _with_time(self, g: GraphBuilder, node: Node, copy: Copier, x: int, keeps_time: bool) -> Sequence[int] | None:
        op, short, (axis,) = node.op, self._probes.short, self._probes.growing(x)
        rank = short[x].ndim
        if op == "scan" and not self._probes.is_steady(node.inputs[0]):
            return self._scan(g, node, copy)
        if op == "recurrent" and axis == 0:
            return self._recurrent(g, node, copy)
        if op in WINDOWED and axis > 0:
            return self._windows(g, node, copy, axis)
        if op.startswith("pad") and short[node.inputs[1] or 0].reshape(2, -1)[:, axis].any():
            return self._pad(g, node, copy, axis)
        if op == "concatenate" and short[node.inputs[0] or 0].item() % rank == axis:
            return self._concatenate(g, node, copy, axis)
        if op == "slice" or (op == "gather" and not keeps_time):
            self._slice(node, axis)
            return None
        is_along = op in ALONG and x == node.inputs[0] and short[node.inputs[ALONG[op]] or 0].item() % rank == axis
        nested = [each.op for branch in node.branches if op == "if" for each in branch.walk()]
        if is_along or (op, axis) in (("hold", 0), ("fourier", rank - 2)) or not (keeps_time or op == "require"):
            self._refuse(SPANS)
        if {*nested} & {"recurrent", "scan", "pad", *WINDOWED}:
            self._refuse("has layers with a memory inside a branch")
        if op == "require" and not keeps_time:
            self._late.pop(node.outputs[0])
        return None

    def _recurrent(self, g: GraphBuilder, node: Node, copy: Copier) -> Sequence[int] | None:
        network, (x, lengths, *firsts, mask) = self._source.parts[node.part or ""], node.inputs
        assert isinstance(network, Network)
        if network.looks_ahead:
            self._refuse("runs backwards in time")
        if lengths is not None and any(
            (each[lengths] != len(each[x or 0])).any() for each in (self._probes.short, self._probes.long)
        ):
            self._refuse("takes the lengths of whole sequences")
        self._require_in_step(x or 0, self._name)
        if self._carried.intersection(firsts):
            return None
        rows = g("concatenate", np.array(0), [1], layers.sizes(g, copy(x), 1, 2), [1])
        own = zip(network.kind.state, firsts, node.outputs[1:], strict=False)
        ports, states = zip(*(self._state(g, copy, key, last, first, rows) for key, first, last in own), strict=True)
        made = g.add_layer(node.op, node.part or "", [copy(x), copy(lengths), *[*states, None][:2], copy(mask)], 3)
        g.next_state.update(zip(ports, made[1:], strict=False))
        return made

    def _scan(self, g: GraphBuilder, node: Node, copy: Copier) -> Sequence[int]:
        (body,), count = node.branches, carried_by(node, self._values)
        firsts, sequences = node.inputs[2 : 2 + count], node.inputs[2 + count :]
        if any(map(self._probes.growing, [*body.reads, *firsts])):
            self._refuse("reads the whole sequence in each step")
        for each in sequences:
            self._require_in_step(each or 0, self._name)
        found = [
            (None, copy(first))
            if first in self._carried
            else self._state(g, copy, "state", last, first, g("shape", copy(first)))
            for first, last in zip(firsts, node.outputs, strict=False)
        ]
        made = g.scan(
            copy(node.inputs[0]), [each for _, each in found], [*map(copy, sequences)], partial(copy.block, body)
        )
        g.next_state.update((port, last) for (port, _), last in zip(found, made, strict=False) if port is not None)
        return made

    def _windows(self, g: GraphBuilder, node: Node, copy: Copier, axis: int) -> Sequence[int] | None:
        x, y, short = node.inputs[0] or 0, node.outputs[0], self._probes.short
        size, stride, dilation = short[node.inputs[1] or 0].reshape(-1, 3)[axis - 1].tolist()
        pads = np.zeros((2, 1), int) if node.op == "windows" else short[node.inputs[2] or 0].reshape(2, -1)
        before, inputs = int(pads[0, axis - 1]), list(map(copy, node.inputs))
        sound = short[x].shape[axis] - self._wrong.get(x, 0) + before - (size - 1) * dilation
        self._wrong[y] = max(short[y].shape[axis] - -(-sound // stride), 0)
        if stride > 1:
            further = self._probes.steps(x)[1]
            self.granule = math.lcm(
                self.granule, self._probes.length // math.gcd(self._probes.length, self._probes.steps(y)[0])
            )
            left = layers.remainder(
                g, g("subtract", layers.sizes(g, inputs[0], axis, axis + 1), [further]), g.constant(stride)
            )
            reason = f"the length of a chunk must be a multiple of {self.granule}, for the stride of {node.label!r}:"
            inputs[0] = g.require(inputs[0], layers.negative(g, left), reason, g.constant(np.zeros(0, int)))
        if before > 0:
            inputs[0] = self._with_history(
                g, x, inputs[0], axis, before, g.constant(-np.inf) if node.op == "pool_largest" else None
            )
            inputs[2] = g("multiply", inputs[2], (np.arange(pads.size) != axis - 1).astype(int))
        return g.add_node(node._replace(inputs=tuple(inputs)), [g.is_real(inputs[0])])

    def _pad(self, g: GraphBuilder, node: Node, copy: Copier, axis: int) -> Sequence[int]:
        if node.op != "pad" or not self._probes.is_steady(node.inputs[1]):
            self._refuse("pads time with steps of the sequence itself, or by its length")
        x, pads, fill = node.inputs
        own, sizes = copy(x), self._probes.short[pads or 0].reshape(2, -1)
        before, after = sizes[:, axis].tolist()
        self._wrong[node.outputs[0]] = max(self._wrong.get(x or 0, 0) + after, 0)
        if before > 0:
            own = self._with_history(g, x or 0, own, axis, before, None if is_zero(self._values, fill) else copy(fill))
        kept = (np.arange(sizes.size) != axis) | (before < 0)
        return [g("pad", own, g("multiply", copy(pads), kept.astype(int)), copy(fill))]

    def _concatenate(self, g: GraphBuilder, node: Node, copy: Copier, axis: int) -> Sequence[int] | None:
        first, x, *more = (each or 0 for each in (*node.inputs[1:], *[None] * (len(node.inputs) < 3)))
        if more or self._probes.growing(first):
            self._refuse(SPANS)
        if first in self._carried:
            return None
        count = self._probes.short[first].shape[axis]
        return [self._with_history(g, x, copy(x), axis, count, None if is_zero(self._values, first) else copy(first))]

    def _slice(self, node: Node, axis: int) -> None:
        """Also for a gather of fixed steps. What is counted from the end is right for the sequence so far."""
        x, y, picked = node.inputs[0] or 0, node.outputs[0], []
        for call in self._probes.short, self._probes.long:
            places = np.arange(-call[x].shape[axis], 0).reshape([-1 if at == axis else 1 for at in range(call[x].ndim)])
            given = [None if each is None else call[each] for each in node.inputs[1:]]
            picked.append(reference.apply(node.op, [np.broadcast_to(places, call[x].shape), *given])[0])
        if not self._probes.growing(y):
            if not np.array_equal(picked[0], picked[1]) or picked[0].max(initial=-1) >= -self._wrong.get(x, 0):
                self._refuse("picks steps from the start of the whole sequence")
        elif (np.diff(picked[0], axis=axis) != 1).any() or picked[0].max() != picked[1].max():
            self._refuse("reverses or skips steps")
        else:
            self._wrong[y] = max(self._wrong.get(x, 0) + 1 + int(picked[0].max()), 0)

    def _with_history(self, g: GraphBuilder, source: int, x: int, axis: int, count: int, first: int | None) -> int:
        """x after the steps that came before it, which at the start are `first` or zeros."""
        shape = self._probes.open_shape(source)
        shape[axis] = count
        port = g.add_state(self._port_name(g, "history"), tuple(shape), real=g.is_real(x))
        sizes = layers.sizes(g, x, 0, axis), [count], layers.sizes(g, x, axis + 1, layers.LAST)
        earlier = self._at_the_start(g, g("expand", port, g("concatenate", np.array(0), *sizes)), first)
        joined, further = g("concatenate", np.array(axis), earlier, x), self._probes.steps(source)[1]
        g.next_state[port] = g("slice", joined, [-count - further], [-further or layers.LAST], [axis], None)
        return joined

    def _state(
        self, g: GraphBuilder, copy: Copier, key: str, like: int, first: int | None, shape: int
    ) -> tuple[Any, int]:
        """Its input, and what the chunk starts from."""
        port = g.add_state(
            self._port_name(g, key), tuple(self._probes.open_shape(like)), real=self._values[like].is_real
        )
        return port, self._at_the_start(
            g, g("expand", port, shape), None if is_zero(self._values, first) else copy(first)
        )

    def _at_the_start(self, g: GraphBuilder, carried: int, first: int | None) -> int:
        """A stream's state starts as zeros, so any other start takes a flag."""
        if first is None:
            return carried
        if self._started is None:
            self._started = g.add_state(g.new_name("started"), (), real=False)
            g.next_state[self._started] = g.constant(1)
        return g("where", self._started, carried, first)

    def _port_name(self, g: GraphBuilder, key: str) -> str:
        return g.new_name(re.sub(r"\W+", "_", f"{self._node.part or self._node.op}_{key}").strip("_"))

    def _require_in_step(self, value: int, subject: str) -> None:
        if self._probes.growing(value) and (self._probes.steps(value)[1] or self._wrong.get(value)):
            raise ValueError(f"{subject} has steps that rest on padding or on later ones, so the model {AHEAD}")

    @property
    def _name(self) -> str:
        return f"the {self._node.op} at {self._node.label!r}"

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"{self._name} {reason}")
