"""Makes a recurrent layer of a loop that does just what one does, with or without a mask."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from leanlstm.core import Network, Part
from leanlstm.graph import layers
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.equations import Equations, Source, Terms, alone
from leanlstm.graph.loops import Loop
from leanlstm.graph.passes.rewriting import Copier, rewritten
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.values import Value, values_of


class Step(NamedTuple):
    """One step of a network: its input for all steps, its state's arguments, their next values, and its outputs."""

    name: str
    network: Network
    x: Source
    state: tuple[int, ...]
    results: tuple[Terms, ...]
    outputs: tuple[Terms, ...]


def join_steps(graph: Graph) -> Graph:
    values = values_of(graph)

    def rule(g: GraphBuilder, node: Node, copy: Copier) -> list[int] | None:
        if node.op != "scan":
            return None
        loop = Loop(node, values)
        read = partial(Equations, values, graph.parts, partial(_same, values, loop))
        factors = {each for result in loop.nexts.values() for key in read().terms(result) for each in key}
        masks = [each for each in factors if values[each].is_flag and _is_a_column(values[each])]
        for mask, on in [(masks[0], 1), (masks[0], 0)] if masks else [(None, 1)]:
            live, idle = (read(flags={} if mask is None else {mask: number}) for number in (on, 1 - on))
            for step in _steps(loop, values, graph.parts, live):
                if (roles := _roles(loop, step, live, None if mask is None else idle)) is not None:
                    return _as_a_layer(g, loop, copy, values, step, roles, None if mask is None else (copy(mask), on))
        return None

    return rewritten(graph, rule)


def _same(values: Mapping[int, Value], loop: Loop, value: int) -> int | None:
    """Looks from a row to its sequence, and through a first axis of 1 that comes or goes."""
    if value in loop.sequences or value not in loop.own or (node := values[value].producer) is None:
        return loop.sequences.get(value)
    if node.op not in ("squeeze", "unsqueeze", "gather") or any(
        values[each or 0].scalar != 0 for each in node.inputs[1:]
    ):
        return None
    return node.inputs[0] if node.op != "gather" or (values[node.inputs[0] or 0].shape or [0])[0] == 1 else None


def _is_a_column(sequence: Value) -> bool:
    """Whether each step has one number for each row."""
    shape = sequence.shape or ()
    return len(shape) >= 3 and all(size == 1 for size in (*shape[1:-2], shape[-1]))


def _steps(loop: Loop, values: Mapping[int, Value], parts: Mapping[str, Part], live: Equations) -> Iterator[Step]:
    """What the body may be: one step of a layer, or a cell that is spelled out."""
    for node in loop.nodes:
        x, lengths, *given, mask = node.inputs if node.op == "recurrent" else (None, None, None)
        network = parts.get(node.part or "")
        if x is None or not isinstance(network, Network) or network.looks_ahead or (lengths, mask) != (None, None):
            continue
        state = [each for own in given for each in loop.firsts if own is not None and live.terms(own) == alone(each)]
        if x in loop.sequences and (values[x].shape or [0])[0] == 1 and len(state) == len(network.kind.state):
            y, *results = map(alone, node.outputs[: 1 + len(state)])
            outputs = (y, *results[: len(network.layers) == 1])
            yield Step(node.part or "", network, Source(loop.sequences[x]), tuple(state), tuple(results), outputs)
    for h, result in loop.nexts.items():
        found = live.cell(result, known_h=h) if len(values[h].shape or ()) == 2 else None
        if found and found.x.value not in loop.own and all(each in loop.firsts for each in found.state):
            if not found.x.moves and len(values[found.x.value].shape or ()) != 3:
                continue
            name = found.name or loop.node.label
            yield Step(name, Network(((found.cell,),)), found.x, found.state, found.results, found.results[:1])


def _roles(loop: Loop, step: Step, live: Equations, idle: Equations | None) -> dict[int, int | None] | None:
    """For each result that is the layer's output: the carried value that a masked step gives, or None for zeros."""
    pairs = zip(step.state, step.results, strict=True)
    if any(live.terms(loop.nexts[each]) != result for each, result in pairs):
        return None
    if idle is not None and any(idle.terms(result) != alone(each) for each, result in loop.nexts.items()):
        return None
    holders = [each for each in loop.firsts if live.terms(loop.nexts[each]) in step.outputs]
    roles: dict[int, int | None] = {}
    for result in [*(loop.nexts[each] for each in loop.firsts if each not in step.state), *loop.rows.values()]:
        masked = {} if idle is None else idle.terms(result)
        roles[result] = next((each for each in holders if masked == alone(each)), None)
        if live.terms(result) not in step.outputs or (masked and roles[result] is None):
            return None
    return roles


def _as_a_layer(
    g: GraphBuilder,
    loop: Loop,
    copy: Copier,
    values: Mapping[int, Value],
    step: Step,
    roles: Mapping[int, int | None],
    masking: tuple[int, int] | None,
) -> list[int] | None:
    if any(len(values[each].shape or ()) < 2 for each in (*roles, *loop.firsts)):
        return None
    x, firsts = copy(step.x.value), {each: copy(first) for each, first in loop.firsts.items()}
    for op, inputs in step.x.moves:
        x = g(op, x, *map(copy, inputs))
    state = [_with_axes(g, firsts[each], 3) for each in step.state]
    steps, rows = g("reshape", copy(loop.steps), [1], None), layers.sizes(g, state[0], 1, 2)
    shape = g("concatenate", np.array(0), steps, rows)
    columns = g("concatenate", np.array(0), shape, [1])
    x, mask = g("expand", g("squeeze", x, [1]) if g.rank(x) == 4 else x, columns), None
    if masking is not None:
        flags = g("equal", masking[0], g.like(*masking))
        mask = g("expand", g("squeeze", flags, [*range(1, g.rank(flags) - 2), -1]), shape)
    name = step.name if g.parts.get(step.name) is step.network else g.add_part(step.name, step.network)
    y, *lasts = g.add_layer("recurrent", name, [x, None, *[*state, None][:2], mask], 3)

    def held(first: int | None) -> int:
        if first is None or mask is None:
            return y
        started = g("unsqueeze", g("running_sum", mask, np.array(0)), [2])
        return g("where", started, g("hold", y, mask), _with_axes(g, first, 3))

    def last(carried: int) -> int:
        if carried in step.state:
            return lasts[step.state.index(carried)]
        every = g("concatenate", np.array(0), _with_axes(g, firsts[carried], 3), held(firsts[carried]))
        return g("gather", every, np.array(-1), np.array(0))

    outputs = [g("reshape", last(each), g("shape", first), [1]) for each, first in firsts.items()]
    for result in loop.rows.values():
        extra, holder = list(range(1, len(values[result].shape or ()) - 1)), roles[result]
        sequence = held(None if holder is None else firsts[holder])
        outputs.append(g("unsqueeze", sequence, extra) if extra else sequence)
    return outputs


def _with_axes(g: GraphBuilder, x: int, rank: int) -> int:
    """With first axes of 1 added or removed."""
    axes = list(range(abs(g.rank(x) - rank)))
    return g("unsqueeze" if g.rank(x) < rank else "squeeze", x, axes) if axes else x
