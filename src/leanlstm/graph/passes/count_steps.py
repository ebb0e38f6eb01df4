"""Finds a loop's counters. They become sequences, and a "while" that only waits for one becomes a "scan"."""

from collections.abc import Mapping

import numpy as np

from leanlstm.graph import layers
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.loops import Loop
from leanlstm.graph.passes.rewriting import Copier, rewritten
from leanlstm.graph.structure import LOOPS, Graph, Node
from leanlstm.graph.values import Value, values_of


def count_steps(graph: Graph) -> Graph:
    values = values_of(graph)

    def rule(g: GraphBuilder, node: Node, copy: Copier) -> list[int] | None:
        if node.op not in LOOPS:
            return None
        loop = Loop(node, values)
        counters = [each for each, later in loop.nexts.items() if _counts(values, each, later)]
        steps, flags, lasts = layers.scalar(g, copy(loop.steps)), {}, {}
        if node.op == "while":
            flag = next(iter(loop.firsts))
            if values[loop.nexts[flag]].scalar == 1:
                found = [g.constant(0), g.constant(layers.LAST)]
            elif not (found := list(map(copy, _bound(values, loop, loop.nexts[flag], counters)))):
                return None
            given = (layers.cast(g, each, "int64") for each in (*found, copy(loop.firsts[flag])))
            first, bound, go = (layers.scalar(g, each) for each in given)
            wanted = g("where", go, g("maximum", g("subtract", bound, first), np.array(1)), np.array(0))
            steps = g("maximum", g("minimum", wanted, steps), np.array(0))
            flags, lasts = {flag: copy(loop.firsts[flag])}, {loop.lasts[flag]: g("less", steps, wanted)}
        elif not counters:
            return None
        carried = [each for each in loop.firsts if each not in (*counters, *flags)]
        sequences = {each: g("add", g("count_to", steps), copy(loop.firsts[each])) for each in counters}
        sequences |= {each: copy(sequence) for each, sequence in loop.sequences.items()}
        lasts |= {loop.lasts[each]: g("add", copy(loop.firsts[each]), steps) for each in counters}

        def body(*arguments: int) -> list[int]:
            copy.copies.update(zip([*carried, *sequences], arguments, strict=True))
            copy.copies.update(flags.items())
            copy.nodes(loop.nodes)
            return list(map(copy, [*map(loop.nexts.get, carried), *loop.rows.values()]))

        if outputs := [*map(loop.lasts.__getitem__, carried), *loop.rows]:
            made = g.scan(steps, [copy(loop.firsts[each]) for each in carried], [*sequences.values()], body)
            lasts.update(zip(outputs, made, strict=True))
        return [lasts[each] for each in node.outputs]

    return rewritten(graph, rule)


def _uncast(values: Mapping[int, Value], value: int | None) -> int:
    """Converters count in int32 and compare in float32."""
    while (node := values[value or 0].producer) is not None and node.op in ("to_float", "to_int32"):
        value = node.inputs[0]
    return value or 0


def _counts(values: Mapping[int, Value], argument: int, result: int) -> bool:
    node = values[_uncast(values, result)].producer
    if node is None or node.op != "add" or values[argument].is_real or values[argument].shape != ():
        return False
    return any(a == argument and values[b or 0].scalar == 1 for a, b in (node.inputs, node.inputs[::-1]))


def _bound(values: Mapping[int, Value], loop: Loop, flag: int, counters: list[int]) -> list[int]:
    """If the flag says that a counter's next value is under a whole number from outside: its first value, and that."""
    if (node := values[flag].producer) is None or node.op != "less" or values[flag].shape != ():
        return []
    counted, bound = (_uncast(values, each) for each in node.inputs)
    found = [loop.firsts[each] for each in counters if _uncast(values, loop.nexts[each]) == counted]
    is_whole = not values[bound].is_real or (values[bound].scalar or 0.5) % 1 == 0
    return [found[0], bound] if found and bound not in loop.own and is_whole else []
