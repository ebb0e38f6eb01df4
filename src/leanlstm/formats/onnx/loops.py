"""Reads ONNX's Scan and Loop."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from leanlstm.formats.onnx.translations import Translation
from leanlstm.graph import layers
from leanlstm.graph.builder import GraphBuilder

Follow: TypeAlias = Callable[[ir.Graph, dict[ir.Value, int], Sequence[ir.Value]], list[int]]
"""Adds a body, with these values for its inputs, and gives those of some of its own."""


def scan(t: Translation, follow: Follow) -> list[int]:
    if t.opset < 9:
        raise ValueError("the engine has it from operator set 9 on")
    g, body, count = t.builder, t.attribute("body"), len(t.inputs) - t.attribute("num_scan_inputs")
    given = [t[at] for at in range(len(t.inputs))]

    def ways(side: str, values: Sequence[int]) -> list[Any]:
        settings = (t.attribute(f"scan_{side}_{key}", [0] * len(values)) for key in ("axes", "directions"))
        return list(zip(values, *settings, strict=True))

    sequences = [_flipped(g, layers.moved(g, x, axis, 0), back) for x, axis, back in ways("input", given[count:])]
    steps = layers.sizes(g, sequences[0], 0, 1)
    made = g.scan(
        steps,
        given[:count],
        sequences,
        lambda *own: follow(body, dict(zip(body.inputs, own, strict=True)), body.outputs),
    )
    stacked = [layers.moved(g, _flipped(g, y, back), 0, axis) for y, axis, back in ways("output", made[count:])]
    return made[:count] + stacked


def _flipped(g: GraphBuilder, x: int, backwards: int) -> int:
    return g("slice", x, [-1], [-layers.LAST], [0], [-1]) if backwards else x


def loop(t: Translation, follow: Follow) -> list[int]:
    """One that stops on a condition runs once to count its steps, and again to give its sequences."""
    g, body = t.builder, t.attribute("body")
    (step, flag, *arguments), (go, *results) = body.inputs, body.outputs
    firsts = dict(zip(arguments, (t[at] for at in range(2, len(t.inputs))), strict=True))
    nexts = dict(zip(arguments, results, strict=False))
    fixed = {each: firsts[each] for each in arguments if _origin(nexts[each]) == each}
    lists = {each: item for each in arguments if (item := _appended(each, nexts[each]))}
    carried = [each for each in arguments if each not in (*fixed, *lists)]
    rows = [*lists.values(), *results[len(arguments) :]]
    most = layers.scalar(g, g.constant(layers.LAST) if t.optional(0) is None else t[0])
    starts = g.constant(1) if t.optional(1) is None else layers.scalar(g, t[1])

    def once(number: int, given: Sequence[int], wanted: Sequence[ir.Value]) -> list[int]:
        bound = {step: number, flag: g.constant(1), **fixed, **dict(zip(carried, given, strict=True))}
        return follow(body, bound, [*(nexts[each] for each in carried), *wanted])

    def until_it_stops(_: int, number: int, *given: int) -> list[int]:
        *later, goes_on = once(number, given, [go])
        return [layers.scalar(g, goes_on), g("add", number, np.array(1)), *later]

    made = [firsts[each] for each in carried]
    steps = g("multiply", g("maximum", most, np.array(0)), starts)
    stops = t.optional(1) is not None and _origin(go) != flag
    if stops:
        _, steps, *lasts = g.repeat_while(most, [starts, g.constant(0), *made], until_it_stops)
    elif t.optional(0) is None:
        raise ValueError("it never ends")
    if stops and not rows:
        made = lasts
    else:
        made = g.scan(steps, made, [g("count_to", steps)], lambda *own: once(own[-1], own[:-1], rows))
    found = fixed | dict(zip([*carried, *lists], made, strict=False))
    for each in lists:
        if firsts[each] not in g.constants or g.constants[firsts[each]].size:
            found[each] = g("concatenate", np.array(0), firsts[each], found[each])
    return [found[each] for each in arguments] + made[len(carried) + len(lists) :]


def _origin(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and node.op_type == "Identity" and node.inputs[0]:
        value = node.inputs[0]
    return value


def _appended(items: ir.Value, result: ir.Value) -> ir.Value | None:
    """If the body does nothing with that list but to append one tensor: that tensor."""
    users = items.consumers()
    if [(node.op_type, len(node.inputs), node.outputs[0]) for node in users] != [
        ("SequenceInsert", 2, _origin(result))
    ]:
        return None
    return users[0].inputs[1]
