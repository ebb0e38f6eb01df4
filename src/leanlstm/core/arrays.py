"""The array type, and the one way in which arrays become part of an immutable value."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def frozen(array: Array, what: str, dtypes: tuple[str, ...], ndim: int) -> Array:
    """A read-only copy of `array`, once its type, dimensions and values are checked. `what` names it in errors."""
    if not isinstance(array, np.ndarray) or array.dtype.name not in dtypes:
        found = array.dtype.name if isinstance(array, np.ndarray) else type(array).__name__
        raise TypeError(f"{what} must be a NumPy array of {' or '.join(dtypes)}, not {found}")
    if array.ndim != ndim or array.size == 0:
        raise ValueError(f"{what} must have {ndim} dimension(s) and not be empty; its shape is {array.shape}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"{what} must be finite, but NaN or infinity was found")
    copy = np.array(array, dtype=array.dtype.name, order="C")
    copy.flags.writeable = False
    return copy
