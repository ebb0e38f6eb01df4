"""Records what reaches each part of a session."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import numpy as np

from leanlstm.calls.call import Call
from leanlstm.calls.sessions import Runnable
from leanlstm.core.arrays import Array
from leanlstm.graph import reference
from leanlstm.runtime import PackedAffine, PackedGraph, PackedNetwork
from leanlstm.runtime.affine import exact_share


@contextmanager
def tapped(session: Runnable) -> Iterator[dict[str, list[Call]]]:
    """The calls are there once it ends. No other thread may use the session meanwhile."""
    calls: dict[str, list[Call]] = {name: [] for name in session.packed}
    if (engine := session.engine) is not None:
        session.engine = _recording(engine, calls)
        try:
            yield calls
        finally:
            session.engine = engine
        return
    slots: list[Any] = [*session.slots.values(), *session.region_slots]
    for slot in slots:
        slot.tap()
    try:
        yield calls
    finally:
        calls |= {name: [Call(*each) for each in slot.untap()] for name, slot in session.slots.items()}
        for region, seen in [(slot.engine, slot.untap()) for slot in session.region_slots]:
            recording = _recording(region, calls)
            for feeds in seen:
                recording.run(feeds)


@contextmanager
def noting_values(session: Runnable) -> Iterator[dict[int, Array]]:
    """Of a session's whole graph, in the first call."""
    engine, values = session.engine, dict[int, Array]()
    assert engine is not None
    session.engine = _recording(engine, defaultdict(list), values)
    try:
        yield values
    finally:
        session.engine = engine


def alone(session: Runnable, calls: dict[str, list[Call]], kind: type) -> Callable[[], object]:
    """Repeats those `calls` that reached a part of this kind, on the part by itself."""
    runs = [
        partial(part.run, call.x, lengths=call.lengths)
        if isinstance(part, PackedNetwork)
        else partial(part.run, call.x.reshape(-1, part._inputs))
        for name, part in session.packed.items()
        for call in (calls[name] if isinstance(part, kind) else ())
    ]
    return lambda: [run() for run in runs]


def _recording(
    engine: PackedGraph, calls: dict[str, list[Call]], values: dict[int, Array] | None = None
) -> PackedGraph:
    """The native executor keeps nothing, so the reference follows each call, with the packed parts for its layers."""

    outline, recording = engine.outline(), copy(engine)
    windows = {
        node.part: outline.constants.get(node.inputs[1] or 0) for node in outline.body.walk() if node.op == "convolve"
    }

    def linear(name: str, part: PackedAffine, taps: Array) -> Array:
        if (x := reference.rows_of(taps, part.groups)).size:  # each group's inputs count as a row
            window, widths = windows.get(name), (taps.shape[-1], part._outputs, part.groups)
            share = 1.0 if window is None else exact_share(window, taps.shape[1:3], *widths)
            calls[name].append(Call(np.array(x.reshape(-1, x.shape[-1] // part.groups)), exact_share=share))
        return part.run(x)

    def recurrent(part: PackedNetwork, own: list[Call], x: Array, first: Any, mask: Any) -> Any:
        state = reference.filled(first, part._state_shapes(x.shape[1]))
        if x.size:
            rows = np.array(x) if mask is None else np.where(mask[..., None], x, 0)
            given = tuple(map(np.array, state)) if any(map(np.any, state)) else None
            own.append(Call(rows, given, None if mask is None else mask.sum(axis=0)))
        return part.run(x, state, mask=mask)

    layers: dict[str, Any] = {
        name: partial(linear, name, part) if isinstance(part, PackedAffine) else partial(recurrent, part, calls[name])
        for name, part in engine.parts.items()
    }

    def run(feeds: Any) -> list[Array] | None:
        if (outputs := engine.run(feeds)) is not None:
            found = reference.every_value(outline, feeds, layers)
            if values is not None and not values:
                values.update(found)
        return outputs

    recording.run = run
    return recording
