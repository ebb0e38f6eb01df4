"""Reads ONNX's Scan and Loop."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import GraphProto

from leanlstm.formats.onnx.graphs import reads
from leanlstm.formats.onnx.translations import Translation
from leanlstm.graph import layers
from leanlstm.graph.builder import GraphBuilder

Follow: TypeAlias = Callable[[GraphProto, dict[str, int], Sequence[str]], list[int]]
"""Adds a body, with these values for its inputs, and gives those of some names."""


def scan(t: Translation, follow: Follow) -> list[int]:
    if t.opset < 9:
        raise ValueError("the engine has it from operator set 9 on")
    g, body, count = t.builder, t.attribute("body"), len(t.inputs) - t.attribute("num_scan_inputs")
    given = [t[at] for at in range(len(t.inputs))]
    names, results = ([each.name for each in values] for values in (body.input, body.output))

    def ways(side: str, values: Sequence[int]) -> list[Any]:
        settings = (t.attribute(f"scan_{side}_{key}", [0] * len(values)) for key in ("axes", "directions"))
        return list(zip(values, *settings, strict=True))

    sequences = [_flipped(g, layers.moved(g, x, axis, 0), back) for x, axis, back in ways("input", given[count:])]
    steps = layers.sizes(g, sequences[0], 0, 1)
    made = g.scan(
        steps, given[:count], sequences, lambda *own: follow(body, dict(zip(names, own, strict=True)), results)
    )
    stacked = [layers.moved(g, _flipped(g, y, back), 0, axis) for y, axis, back in ways("output", made[count:])]
    return made[:count] + stacked


def _flipped(g: GraphBuilder, x: int, backwards: int) -> int:
    return g("slice", x, [-1], [-layers.LAST], [0], [-1]) if backwards else x


def loop(t: Translation, follow: Follow) -> list[int]:
    """One that stops on a condition runs once to count its steps, and again to give its sequences."""
    g, body = t.builder, t.attribute("body")
    (step, flag, *names), (go, *results) = ([each.name for each in values] for values in (body.input, body.output))
    firsts = dict(zip(names, (t[at] for at in range(2, len(t.inputs))), strict=True))
    nexts = dict(zip(names, results, strict=False))
    fixed = {name: firsts[name] for name in names if _origin(body, nexts[name]) == name}
    lists = {name: item for name in names if (item := _appended(body, name, nexts[name]))}
    carried = [name for name in names if name not in (*fixed, *lists)]
    rows = [*lists.values(), *results[len(names) :]]
    most = layers.scalar(g, g.constant(layers.LAST) if t.optional(0) is None else t[0])
    starts = g.constant(1) if t.optional(1) is None else layers.scalar(g, t[1])

    def once(number: int, given: Sequence[int], wanted: Sequence[str]) -> list[int]:
        bound = {step: number, flag: g.constant(1), **fixed, **dict(zip(carried, given, strict=True))}
        return follow(body, bound, [*(nexts[name] for name in carried), *wanted])

    def until_it_stops(_: int, number: int, *given: int) -> list[int]:
        *later, goes_on = once(number, given, [go])
        return [layers.scalar(g, goes_on), g("add", number, np.array(1)), *later]

    made = [firsts[name] for name in carried]
    steps = g("multiply", g("maximum", most, np.array(0)), starts)
    stops = t.optional(1) is not None and _origin(body, go) != flag
    if stops:
        _, steps, *lasts = g.repeat_while(most, [starts, g.constant(0), *made], until_it_stops)
    elif t.optional(0) is None:
        raise ValueError("it never ends")
    if stops and not rows:
        made = lasts
    else:
        made = g.scan(steps, made, [g("count_to", steps)], lambda *own: once(own[-1], own[:-1], rows))
    found = fixed | dict(zip([*carried, *lists], made, strict=False))
    for name in lists:
        if firsts[name] not in g.constants or g.constants[firsts[name]].size:
            found[name] = g("concatenate", np.array(0), firsts[name], found[name])
    return [found[name] for name in names] + made[len(carried) + len(lists) :]


def _origin(body: GraphProto, name: str) -> str:
    for node in reversed(body.node):
        if node.op_type == "Identity" and name in node.output:
            name = node.input[0]
    return name


def _appended(body: GraphProto, name: str, result: str) -> str | None:
    """If the body does nothing with that list but to append one tensor: the name of that."""
    users = [node for node in body.node if name in reads(node)]
    if [(node.op_type, len(node.input), node.output[0]) for node in users] != [
        ("SequenceInsert", 2, _origin(body, result))
    ]:
        return None
    return users[0].input[1]
