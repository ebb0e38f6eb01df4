"""Keras's merging layers.

A step of the result is live where it is in all inputs in Keras 2, and where it is in any from Keras 3.4. The releases
between end the mask.
"""

from dataclasses import replace
from functools import partial, reduce

import numpy as np

from leanlstm.formats.keras.flows import Flow, Translator, Use
from leanlstm.formats.keras.settings import UnsupportedError


def _masks(use: Use) -> list[int | None]:
    if (3, 0) <= use.version.release < (3, 4):
        return [None] * len(use.inputs)
    rank = max(each.rank for each in use.inputs) - 1
    return [None if x.mask is None else use.flags(x.mask, rank) for x in use.inputs]


def _merged_mask(use: Use) -> Flow | None:
    if len(use.inputs) == 1:
        return use.x.mask
    masks = _masks(use)
    present = list(dict.fromkeys(each for each in masks if each is not None))
    if not present or (use.version.major == 3 and None in masks):
        return None
    value = reduce(partial(use.g, "maximum" if use.version.major == 3 else "minimum"), present)
    return Flow(value, max(each.rank for each in use.inputs) - 1, None, "bool")


def _merge(op: str, use: Use) -> Flow:
    g, inputs = use.g, use.g.alike(use.inputs)
    rank, mask = max(each.rank for each in inputs), _merged_mask(use)
    # Keras gives an input of a lower rank new axes after the batch.
    values = [g("unsqueeze", x.value, np.arange(1, 1 + rank - x.rank)) if x.rank < rank else x.value for x in inputs]
    if use.version.major == 2 or op in ("add", "subtract"):
        return Flow(reduce(partial(g, op), values), rank, mask, inputs[0].dtype)
    # From Keras 3.4 the masked steps of an input take no part.
    masks = [None if each is None else g("unsqueeze", each, [-1]) for each in _masks(use)]
    (y, live), *others = pairs = list(zip(values, masks, strict=True))
    if op == "multiply":
        y = reduce(partial(g, op), [x if own is None else g("where", own, x, g.like(x, 1)) for x, own in pairs])
        if mask is not None and live is not None:
            y = g("where", g("unsqueeze", g.truth(mask), [-1]), y, g.like(y, 0))
        return Flow(y, rank, mask, inputs[0].dtype)
    for x, own in others:
        x = x if own is None else g("where", own, x, y)
        y = g(op, y if live is None else g("where", live, y, x), x)
        live = None if live is None or own is None else g("maximum", live, own)
    return Flow(y, rank, mask, inputs[0].dtype)


def _average(use: Use) -> Flow:
    total = use.g.cast(_merge("add", use), "float32")
    return replace(total, value=use.g("divide", total.value, float(len(use.inputs))))


def concatenate(use: Use, *, axis: int = -1) -> Flow:
    """An input without a mask counts as live."""
    g, inputs, masks = use.g, use.g.alike(use.inputs), _masks(use)
    rank, mask = inputs[0].rank, None
    if any(each is not None for each in masks):
        if axis % rank == rank - 1:
            mask = _merged_mask(use)
        else:
            shapes = [g("slice", g("shape", x.value), [0], [-1], None, None) for x in inputs]
            masks = [g("expand", g.constant(1), n) if m is None else m for m, n in zip(masks, shapes, strict=True)]
            mask = Flow(g("concatenate", g.constant(axis % rank), *masks), rank - 1, None, "bool")
    return Flow(g("concatenate", g.constant(axis), *(each.value for each in inputs)), rank, mask, inputs[0].dtype)


def _dot(use: Use, *, axes: int | list[int], normalize: bool = False) -> Flow:
    use.require("normalize", normalize, False)
    g, (a, b) = use.g, (use.g.cast(each, "float32") for each in use.exactly(2))
    if max(a.rank, b.rank) > 3:
        raise UnsupportedError("its inputs have more than three axes")
    # Each as (batch, others, the axis that is summed).
    left, right = (
        g("unsqueeze", x.value, [1])
        if x.rank == 2
        else x.value
        if axis % 3 == 2
        else g("transpose", x.value, [0, 2, 1])
        for x, axis in zip((a, b), np.broadcast_to(axes, 2).tolist(), strict=True)
    )
    product = g("matmul", left, g("transpose", right, [0, 2, 1]))
    return Flow(product, 3) if a.rank == b.rank == 3 else Flow(g("flatten", product, g.constant(1)), 2)


MERGES: dict[str, Translator] = {
    **{name: partial(_merge, name.lower()) for name in ("Add", "Subtract", "Multiply", "Maximum", "Minimum")},
    "Average": _average,
    "Concatenate": concatenate,
    "Dot": _dot,
}
