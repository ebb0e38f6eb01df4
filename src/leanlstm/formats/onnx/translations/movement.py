"""The operators that make tensors, and that move or pick their values."""

from functools import partial

import numpy as np

from leanlstm.formats.onnx.translations.node import Translation, Translator, array_of
from leanlstm.graph import layers
from leanlstm.graph.layers import LAST


def _constant(t: Translation) -> int:
    (key,) = t.attributes
    if key not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise ValueError(f"the engine has no {key}")
    given = t.attribute(key)
    return t.builder.constant(array_of(given) if key == "value" else np.array(given, "f" if "float" in key else "q"))


def _constant_of_shape(t: Translation) -> int:
    given = t.attribute("value")
    return t("expand", 0.0 if given is None else array_of(given).reshape(()), t[0])


def _shape(t: Translation) -> int:
    return t("slice", t("shape", t[0]), [t.attribute("start", 0)], [t.attribute("end", LAST)], None, None)


def _slice(t: Translation) -> int:
    return t("slice", t[0], t.optional(1, "starts"), t.optional(2, "ends"), t.optional(3, "axes"), t.optional(4))


def _squeeze(t: Translation) -> int:
    axes = t.optional(1, "axes")
    return t("squeeze", t[0], None if axes in t.builder.constants and not t.fixed(axes, "axes").size else axes)


def _split(t: Translation) -> list[int]:
    t.attribute("num_outputs")
    return t.builder.add_several("split", [t[0], t.number("axis", 0), t.optional(1, "split")], t.outputs)


def _range(t: Translation) -> int:
    return layers.count_between(t.builder, *(t("reshape", t[at], np.zeros(0, np.int64), None) for at in range(3)))


def _pad(t: Translation) -> int:
    mode, pads, value = t.attribute("mode", "constant"), t.optional(1, "pads"), t.optional(2, "value")
    if mode not in ("constant", "reflect", "edge"):
        raise ValueError("the engine pads only in the modes constant, reflect and edge")
    if t.optional(3) is not None:
        zeros = t("expand", t.builder.constant(0), t("concatenate", np.array(0), t("shape", t("shape", t[0])), [2]))
        pairs = t("put_at", zeros, t("unsqueeze", t[3], [1]), t("transpose", t("reshape", pads, [2, -1], None), None))
        pads = t("reshape", t("transpose", pairs, None), [-1], None)
    return t("pad", t[0], pads, value) if mode == "constant" else t(f"pad_{mode}", t[0], pads)


def _scatter(op: str, t: Translation, *axis: int) -> int:
    if t.attribute("reduction", "none") != "none":
        raise ValueError("the engine has it only without a reduction")
    return t(op, t[0], t[1], *axis, t[2])


def _gather_at(t: Translation) -> int:
    """The places on the axes of the batch become the first of each id."""
    if not (shared := t.attribute("batch_dims", 0)):
        return t("take_at", t[0], t[1])
    rank, one_each = t.builder.rank(t[1]), t("concatenate", np.array(0), t.layer(layers.sizes, t[1], 0, -1), [1])
    counted = [t("count_to", t.layer(layers.sizes, t[1], axis, axis + 1)) for axis in range(shared)]
    places = [t("unsqueeze", each, [*range(1, rank - axis)]) for axis, each in enumerate(counted)]
    return t("take_at", t[0], t("concatenate", np.array(-1), *(t("expand", each, one_each) for each in places), t[1]))


def _reverse_sequence(t: Translation) -> int:
    steps, rows = t.attribute("time_axis", 0), t.attribute("batch_axis", 1)
    if {steps, rows} != {0, 1}:
        raise ValueError("its time_axis and batch_axis must be 0 and 1")
    count = t.layer(layers.sizes, t[0], steps, steps + 1)
    reason = f"each length of {t.name!r} must be from 0 to the number of steps, and the first ones are"
    lengths = t.builder.require(t[1], t("minimum", t[1], t("subtract", count, t[1])), reason, t[1])
    step, length = t("unsqueeze", t("count_to", count), [rows]), t("unsqueeze", lengths, [steps])
    source = t("where", t("less", step, length), t("subtract", t("subtract", length, step), [1]), step)
    row = t("unsqueeze", t("count_to", t.layer(layers.sizes, t[0], rows, rows + 1)), [steps])
    pair = [t("unsqueeze", each, [2]) for each in (source, t("expand", row, t("shape", source)))]
    return t("take_at", t[0], t("concatenate", np.array(2), *pair[:: rows - steps]))


def _one_hot(t: Translation) -> int:
    ids, depth = (t.layer(layers.cast, t[at], "int64") for at in range(2))
    ids = t("where", t("less", ids, np.array(0)), t("add", ids, t("reshape", depth, np.zeros(0, np.int64), None)), ids)
    rank, axis = 0 if (given := t.attribute("axis", -1)) == -1 else t.builder.rank(t[0]) + 1, given
    counted = t("reshape", t("count_to", depth), [-1, *[1] * (rank and rank - 1 - axis % rank)], None)
    off, on = (t("gather", t[2], np.array(at), np.array(0)) for at in range(2))
    return t("where", t("equal", t("unsqueeze", ids, [axis]), counted), on, off)


def _triangle(t: Translation) -> int:
    diagonal = t.builder.constant(0) if t.optional(1) is None else t[1]
    return t.layer(layers.triangle, t[0], diagonal, upper=bool(t.attribute("upper", 1)))


def _depth_to_space(t: Translation) -> int:
    size, depth_last = t.attribute("blocksize"), t.attribute("mode", "DCR") == "DCR"
    rows, image = t.layer(layers.sizes, t[0], 0, 1), t.layer(layers.sizes, t[0], 2, 4)
    x = t(
        "reshape",
        t[0],
        t("concatenate", np.array(0), rows, [size, size, -1] if depth_last else [-1, size, size], image),
        None,
    )
    x = t("transpose", x, [0, 3, 4, 1, 5, 2] if depth_last else [0, 1, 4, 2, 5, 3])
    return t("reshape", x, t("concatenate", np.array(0), [0, 0], t("multiply", image, [size])), None)


TRANSLATIONS: dict[str, Translator] = {
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Shape": _shape,
    "Reshape": lambda t: t("reshape", t[0], t[1], [1] if t.attribute("allowzero", 0) else None),
    "Flatten": lambda t: t("flatten", t[0], t.number("axis", 1)),
    "Squeeze": _squeeze,
    "Unsqueeze": lambda t: t("unsqueeze", t[0], t.optional(1, "axes")),
    "Transpose": lambda t: t("transpose", t[0], t.optional(1, "perm")),
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda t: t("concatenate", t.number("axis", None), *t.inputs),
    "Pad": _pad,
    "Gather": lambda t: t("gather", t[0], t[1], t.number("axis", 0)),
    "GatherElements": lambda t: t("take_along", t[0], t[1], t.number("axis", 0)),
    "Range": _range,
    "Tile": lambda t: layers.tile(t.builder, t[0], t[1]),
    "Size": lambda t: t("size", t[0]),
    "Expand": lambda t: t("expand", t[0], t[1]),
    "ScatterElements": lambda t: _scatter("put_along", t, t.number("axis", 0)),
    "ScatterND": partial(_scatter, "put_at"),
    "GatherND": _gather_at,
    "ReverseSequence": _reverse_sequence,
    "OneHot": _one_hot,
    "Trilu": _triangle,
    "DepthToSpace": _depth_to_space,
}
