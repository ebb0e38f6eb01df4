"""A model's outputs as named arrays, whichever framework made them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from leanlstm.core.arrays import Array

Outputs: TypeAlias = dict[str, Array]
"""By the way to each, such as "[0]['mel']". Arrays that are not floating-point hold decisions: ids, flags or text."""


def named_arrays(leaves: Iterable[tuple[str, Any]]) -> Outputs:
    """`leaves` are arrays, numbers and strings. The lone decisions in a list, such as decoded ids, make one array."""
    found: Outputs = {}
    lone: dict[str, list[object]] = defaultdict(list)
    for path, leaf in leaves:
        array = np.array(leaf)
        if array.dtype.kind == "c":
            found[path] = np.stack([array.real, array.imag], axis=-1)
        elif array.dtype.kind == "f" or array.ndim:
            found[path] = array
        else:
            lone[re.sub(r"\[\d+\]", "[...]", path)] += list(leaf) if isinstance(leaf, str) else [array.item()]
    return found | {path: np.array(values, object) for path, values in lone.items()}


def first_non_finite(arrays: Outputs) -> str | None:
    """The name of the first that holds NaN or infinity."""
    return next((name for name, each in arrays.items() if each.dtype.kind == "f" and not np.isfinite(each).all()), None)


def non_finite_error(label: str, name: str) -> ValueError:
    place = f" at {name}" if name else ""
    return ValueError(
        f"{label} holds NaN or infinity{place}, and the model does not fill those in; samples must be finite"
    )
