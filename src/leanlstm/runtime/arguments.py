"""Checks of what callers pass, with errors that name the cause."""

import numpy as np
from numpy.typing import ArrayLike

from leanlstm.core.arrays import Array

Shape = tuple[int, ...]


def describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} of shape {value.shape}"
    kind = type(value).__name__
    return f"{kind} of shape {tuple(value.shape)}" if hasattr(value, "shape") else kind


def readable(x: object, name: str, axes: tuple[str, ...] | None, features: int) -> Array:
    """`x` as the kernels can read it; a copy only if its features are not adjacent. `axes` names the leading ones."""
    if not isinstance(x, np.ndarray) or x.dtype.type is not np.float32:
        remedy = "x.astype(np.float32)" if isinstance(x, np.ndarray) else "np.asarray(x, np.float32)"
        raise TypeError(f"{name} must be a NumPy array of float32, not {describe(x)}; convert it with {remedy}")
    if x.shape[-1:] != (features,) or (axes is not None and x.ndim != len(axes) + 1):
        wanted = ", ".join([*(("...",) if axes is None else axes), str(features)])
        raise ValueError(f"{name} must have shape ({wanted}), not {x.shape}")
    if x.strides[-1] == x.itemsize and x.flags.aligned and x.dtype.isnative:
        return x
    return np.array(x, np.float32, order="C")


def copy_of_state(state: object, shapes: list[Shape]) -> tuple[Array, Array | None]:
    """A contiguous (h, c) for a call to update in place. With one of `shapes`, c is None."""
    if state is None:
        return np.zeros(shapes[0], np.float32), np.zeros(shapes[1], np.float32) if shapes[1:] else None
    listed = list(state) if isinstance(state, tuple | list) else [state]
    if len(shapes) == 1:
        if not listed or listed[2:] or any(each is not None for each in listed[1:]):
            raise TypeError(f"this kind of cell has no c, so the state must be h alone, of shape {shapes[0]}")
        return _copy_of_half(listed[0], "h", shapes[0]), None
    if len(listed) != 2:
        raise TypeError(f"the state must be a pair (h, c) of shapes {shapes[0]} and {shapes[1]}, not {describe(state)}")
    return _copy_of_half(listed[0], "h", shapes[0]), _copy_of_half(listed[1], "c", shapes[1])


def copy_of_detector(state: object, shape: Shape) -> Array:
    memory = getattr(state, "detector", None)
    return np.zeros(shape, np.float32) if memory is None else _copy_of_half(memory, "detector", shape)


def _copy_of_half(half: object, name: str, shape: Shape) -> Array:
    floats = isinstance(half, np.ndarray) and half.dtype.type is np.float32
    if floats and half.shape == shape:  # type: ignore[attr-defined]
        return np.array(half, np.float32, order="C")
    problem = ValueError if floats else TypeError
    raise problem(f"the state's {name} must be a NumPy array of float32 of shape {shape}, not {describe(half)}")


def live_steps(lengths: ArrayLike | None, mask: ArrayLike | None, steps: int, batch: int) -> Array:
    """(steps, batch) booleans: true where both `lengths` and `mask` let a row take part."""
    live = np.ones((steps, batch), bool)
    if lengths is not None:
        counts = whole_numbers(lengths, "lengths")
        if counts.shape != (batch,):
            raise ValueError(f"lengths must have shape ({batch},), one for each row, not {counts.shape}")
        if ((counts < 0) | (counts > steps)).any():
            raise ValueError(f"lengths must lie between 0 and {steps} steps, not {counts.min()} to {counts.max()}")
        np.less(np.arange(steps, dtype=np.int32)[:, None], counts, out=live)
    if mask is not None:
        flags = np.asarray(mask)
        if flags.shape != live.shape:
            raise ValueError(f"mask must have shape {live.shape}, as (steps, batch), not {flags.shape}")
        if flags.dtype != bool and not np.isin(flags, (0, 1)).all():
            raise ValueError("mask must hold booleans, or only 0 and 1")
        live &= flags.astype(bool, copy=False)
    return live


def whole_numbers(values: ArrayLike, name: str) -> Array:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be whole numbers, not {array.dtype}")
    return array.astype(np.int64, copy=False)
