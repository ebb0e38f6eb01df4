"""Keras's layers of one input, in a graph's operators."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from leanlstm.core import Network
from leanlstm.formats.keras.activations import ACTIVATIONS, activated
from leanlstm.formats.keras.flows import MASKED_LOGIT, Flow, Sizes, Translator, Use
from leanlstm.formats.keras.settings import DROPOUTS, UnsupportedError
from leanlstm.graph import layers


def axes_of(axis: Sizes, rank: int) -> list[int]:
    return sorted(each % rank for each in np.ravel(axis).tolist())


def recurrent(use: Use, network: Network, options: dict[str, Any]) -> list[Flow]:
    """The state, as it is passed and returned, has each cell's h and then its c."""
    g, count, both = use.g, len(network.kind.state), len(network.layers[0]) > 1
    cells = range(sum(map(len, network.layers)))
    if use.x.rank != 3 or (use.state and [each.rank for each in use.state] != [2] * count * len(cells)):
        raise UnsupportedError("its input must have three axes, and its initial_state one matrix for each state")
    if options.get("stateful") and (use.state or use.name in g.parts):
        raise UnsupportedError("it is stateful, and is called twice or given an initial_state")
    g.parts.setdefault(use.name, replace(network, repeats_output=False, processing_order=False))
    # A constant of one row serves every row.
    rows = g("concatenate", g.constant(0), g("slice", g("shape", use.real), [0], [1], None, None), [1])
    first = [g.cast(each, "float32").value for each in use.state]
    first = [g("unsqueeze", g("expand", each, rows) if each in g.constants else each, [0]) for each in first]
    state = [g("concatenate", g.constant(0), *first[at::count]) if first and at < count else None for at in range(2)]
    shapes = zip(network.kind.state, network.state_shapes(1), strict=True) if options.get("stateful") else ()
    kept = [g.add_state(g.new_name(f"{use.name}_{key}"), (len(cells), None, shape[2])) for key, shape in shapes]
    state[: len(kept)] = [g("expand", each, rows) for each in kept]
    mask = None if use.mask is None else g("transpose", use.flags(use.mask, 2), None)
    y, *last = g.add_layer("recurrent", use.name, [g("transpose", use.real, [1, 0, 2]), None, *state, mask], 3)
    g.next_state.update(zip(kept, last, strict=False))

    def flipped(x: int) -> int:
        return g("slice", x, [-1], [-(2**62)], [0], [-1])

    if network.processing_order:
        y, mask = flipped(y), None if mask is None else flipped(mask)
    if mask is not None and network.repeats_output:
        y = g("hold", y, mask)
    elif mask is not None and both and use.version.is_standalone:  # it has no zero_output_for_mask
        forward, backward = g.add_several("split", [y, g.constant(2), None], 2)
        backward = flipped(g("hold", flipped(backward), flipped(mask)))
        y = g("concatenate", g.constant(2), g("hold", forward, mask), backward)
    states = [Flow(g("gather", each, g.constant(at), g.constant(0)), 2) for at in cells for each in last[:count]]
    if options.get("return_sequences"):
        output = Flow(g("transpose", y, [1, 0, 2]), 3, past_steps(use))
    elif both:
        value = g("concatenate", g.constant(-1), states[0].value, states[count].value)
        if mask is not None and (first or kept):  # a row without a live step keeps its state, and puts out zeros
            value = g("where", g("transpose", g("largest", mask, [0]), None), value, 0.0)
        output = Flow(value, 2)
    else:
        output = Flow(g("gather", y, g.constant(-1), g.constant(0)), 2)
    return [output, *states] if options.get("return_state") else [output]


def past_steps(use: Use) -> Flow | None:
    """The mask after a recurrent layer or a TimeDistributed, at which Keras 3.16 ends it."""
    return use.x.mask if use.version.release < (3, 16) else None


def _dense(use: Use, *, units: int, activation: Any = None, use_bias: bool = True) -> Flow:
    y = layers.linear(use.g, use.name, use.real, use.weight().T, use.weight() if use_bias else None)
    return use.keeping(activated(use, y, activation))


def _embedding(use: Use, *, output_dim: int, mask_zero: bool = False, sparse: bool = False) -> Flow:
    use.require("sparse", sparse, False)
    g, x = use.g, use.x
    table, ids = g.constant(use.weight()), g.cast(x, "int64").value
    # From Keras 3.3 a negative id counts from the end of the table.
    rows = g("gather", table, ids, g.constant(0)) if use.version.release >= (3, 3) else layers.embedding(g, table, ids)
    mask = Flow(g.truth(x), x.rank, None, "bool") if mask_zero else None
    return Flow(rows, x.rank + 1, mask)


def _masking(use: Use, *, mask_value: Any = 0.0) -> Flow:
    g, (x, value) = use.g, use.g.alike([use.x, use.g.flow(mask_value)])
    kept = g("largest", layers.is_unequal(g, x.value, value.value), [x.rank - 1])
    mask = Flow(g("squeeze", kept, [x.rank - 1]), x.rank - 1, None, "bool")
    return replace(x, value=g("where", kept, x.value, g.like(x.value, 0)), mask=mask)


def _along(use: Use, axes: list[int], given: Any = None) -> Any:
    """The next weight, or what is `given` in its place, which lies along those axes."""
    values = use.weight() if given is None else np.asarray(getattr(given, "values", given), np.float32)
    if values.ndim != len(axes) or not axes:
        return values
    return np.expand_dims(values, [at - axes[0] for at in range(axes[0], use.x.rank) if at not in axes])


def _scaled(use: Use, x: int, gamma: Any, beta: Any) -> Flow:
    x = x if gamma is None else use.g("multiply", x, gamma)
    return use.keeping(x if beta is None else use.g("add", x, beta))


def _norm_axes(use: Use, axis: Sizes) -> list[int]:
    if (axes := axes_of(axis, use.x.rank)) != [each % use.x.rank for each in np.ravel(axis)]:
        raise UnsupportedError(f"its axes {axis} are not in ascending order")
    return axes


def _layer_norm(
    use: Use,
    *,
    axis: Sizes = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    rms_scaling: bool = False,
) -> Flow:
    g, x, axes = use.g, use.real, _norm_axes(use, axis)
    if rms_scaling:  # in spite of its name it divides by the deviation from the mean
        centred = g("subtract", x, g("mean", x, axes))
        y = g("divide", x, g("sqrt", g("add", g("mean", g("multiply", centred, centred), axes), float(epsilon))))
    else:
        y = layers.normalised(g, x, axes, epsilon)
    gamma = _along(use, axes) if scale or rms_scaling else None
    return _scaled(use, y, gamma, _along(use, axes) if center and not rms_scaling else None)


def _batch_norm(
    use: Use,
    *,
    axis: Sizes = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    renorm: bool = False,
) -> Flow:
    axes = _norm_axes(use, axis)
    gamma, beta, mean, variance = (_along(use, axes) if has else None for has in (scale, center, True, True))
    assert variance is not None
    for _ in range(3 * renorm):  # these statistics serve only in training
        use.weight()
    gain = 1 / np.sqrt(variance.astype(np.float64) + epsilon)
    return _scaled(use, use.g("multiply", use.g("subtract", use.real, mean), gain), gamma, beta)


def _normalization(
    use: Use, *, axis: Sizes | None = -1, mean: Any = None, variance: Any = None, invert: bool = False
) -> Flow:
    if use.x.mask is not None:
        raise UnsupportedError("its input has a mask, which only some releases of Keras hand on")
    g, axes = use.g, axes_of([] if axis is None else axis, use.x.rank)
    mean, variance = _along(use, axes, mean), _along(use, axes, variance)
    if any(0 < each.ndim != use.x.rank - axes[0] for each in (mean, variance) if axes):
        raise UnsupportedError(f"its mean and its variance do not lie along its axes {axes}")
    deviation = np.maximum(np.sqrt(variance), np.float32(1e-7))
    if invert:
        return _scaled(use, use.real, deviation, mean)
    return use.keeping(g("divide", g("subtract", use.real, mean), deviation))


def time_distributed(use: Use, inner: Callable[[], Flow]) -> Flow:
    """All steps go through the `inner` layer as one batch."""
    g, x = use.g, use.x
    rows = g("multiply", layers.sizes(g, x.value, 0, 1), layers.sizes(g, x.value, 1, 2))

    def reshaped(value: int, lead: int, kept: int) -> int:
        shape = g("concatenate", g.constant(0), lead, layers.sizes(g, value, kept, layers.LAST))
        return g("reshape", value, shape, [1])

    use.inputs, use.mask = [Flow(reshaped(x.value, rows, 2), x.rank - 1, None, x.dtype)], None
    y, use.inputs = inner(), [x]
    if y.mask is not None:
        raise UnsupportedError("its layer makes a mask")
    return Flow(reshaped(y.value, layers.sizes(g, x.value, 0, 2), 1), y.rank + 1, None, y.dtype)


def softmax(use: Use, *, axis: Sizes | None = -1) -> Flow:
    g, x, rank = use.g, use.real, use.x.rank
    if use.mask is not None:
        if use.mask.dtype != "bool":
            raise UnsupportedError(f"its mask has the type {use.mask.dtype}")
        x = g("where", use.flags(use.mask, rank), x, MASKED_LOGIT)
    if len(axes := list(range(rank)) if axis is None else axes_of(axis, rank)) == 1:
        y = g("softmax", x, g.constant(axes[0]))
    else:
        powers = g("exp", g("subtract", x, g("largest", x, axes)))
        y = g("divide", powers, g("sum", powers, axes))
    if use.mask is not None and use.version.release >= (3, 10):
        y = g("where", use.mask.value, y, 0.0)
    return use.keeping(y)


def _moved(use: Use, value: int, rank: int) -> Flow:
    return Flow(value, rank, None, use.x.dtype)


def _flatten(use: Use, *, data_format: str | None = None) -> Flow:
    use.require("data_format", data_format, "channels_last", None)
    return _moved(use, use.g("flatten", use.x.value, use.g.constant(1)), 2)


def _reshape(use: Use, *, target_shape: list[int]) -> Flow:
    return _moved(use, use.g("reshape", use.x.value, [0, *target_shape], None), 1 + len(target_shape))


def _repeat(use: Use, *, n: int) -> Flow:
    return _moved(use, use.g("expand", use.g("unsqueeze", use.x.value, [1]), [1, n, 1]), 3)


# These work on the last axis, or value by value, so TimeDistributed changes nothing about them.
BY_STEP: dict[str, Translator] = {
    **ACTIVATIONS,
    "Dense": _dense,
    **dict.fromkeys(DROPOUTS, lambda use: use.x),
    "Identity": lambda use: use.x if use.version.major == 3 else replace(use.x, mask=None),
}
TRANSLATIONS: dict[str, Translator] = {
    **BY_STEP,
    "Embedding": _embedding,
    "Masking": _masking,
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "Normalization": _normalization,
    "Softmax": softmax,
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Permute": lambda use, *, dims: _moved(use, use.g("transpose", use.x.value, [0, *dims]), use.x.rank),
    "RepeatVector": _repeat,
}
