"""The operators on lists of tensors. Where those have one shape, as the steps of a loop do, a list is their stack."""

from itertools import pairwise

import numpy as np

from leanlstm.formats.onnx.translations.node import Translation, Translator
from leanlstm.graph import layers


def _empty(t: Translation) -> int:
    t.attribute("dtype")
    return t.builder.constant(np.zeros(0))


def _insert(t: Translation) -> int:
    if t.optional(2) is not None:
        raise ValueError("the engine has it only at the end")
    item, known = t("unsqueeze", t[1], [0]), t.builder.constants.get(t[0])
    return item if known is not None and not known.size else t("concatenate", np.array(0), t[0], item)


def _split(t: Translation) -> int:
    axis, keeps = t.attribute("axis", 0), t.attribute("keepdims", 1)
    if t.optional(1) is not None and t.fixed(t[1], "split").tolist() != 1:
        raise ValueError("the engine has it only for pieces of one step")
    stack = t.layer(layers.moved, t[0], axis, 0)
    return t("unsqueeze", stack, [axis + (axis >= 0)]) if keeps else stack


def _join(t: Translation) -> int:
    axis = t.attribute("axis")
    if t.attribute("new_axis", 0):
        return t.layer(layers.moved, t[0], 0, axis)
    axis %= t.builder.rank(t[0]) - 1
    x = t.layer(layers.moved, t[0], 0, axis)
    before, pair, after = (t.layer(layers.sizes, x, *ends) for ends in pairwise([0, axis, axis + 2, layers.LAST]))
    return t("reshape", x, t("concatenate", np.array(0), before, t("product", pair, [0]), after), [1])


TRANSLATIONS: dict[str, Translator] = {
    "SequenceEmpty": _empty,
    "SequenceInsert": _insert,
    "SequenceAt": lambda t: t("gather", t[0], t.layer(layers.scalar, t[1]), np.array(0)),
    "SequenceLength": lambda t: t.layer(layers.scalar, t.layer(layers.sizes, t[0], 0, 1)),
    "SplitToSequence": _split,
    "ConcatFromSequence": _join,
}
