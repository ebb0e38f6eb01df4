"""The choices of `--error`: how far one sample's outputs are from the original's."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from leanlstm.calls.outputs import Outputs
from leanlstm.core.arrays import Array
from leanlstm.core.provenance import RELATIVE

ABSOLUTE: dict[str, Callable[[Array], Any]] = {
    "rms": lambda differences: np.sqrt(np.mean(np.square(differences))),
    "max": np.max,
}
NAMES = (RELATIVE, *ABSOLUTE)


def measure_of(name: str, arrays: Callable[[Any], Outputs]) -> Callable[[Any, Any], float] | None:
    """For `error=`, where None stands for relative L2. `arrays` gives the outputs that count."""

    def error(reference: Any, output: Any) -> float:
        expected, found = arrays(reference), arrays(output)
        if {key: each.shape for key, each in expected.items()} != {key: each.shape for key, each in found.items()}:
            return math.inf
        pairs = [(each, found[key]) for key, each in expected.items() if each.size]
        return max((float(ABSOLUTE[name](_differences(*pair))) for pair in pairs), default=0.0)

    return None if name == RELATIVE else error


def error_over(name: str, pairs: Iterable[tuple[Outputs, Outputs]]) -> tuple[float, float]:
    """As a search finds it from each sample's references and outputs: plain, and also counting changed decisions."""
    from leanlstm.search.errors import Tally, largest_of

    if (measure := measure_of(name, lambda arrays: arrays)) is not None:
        error = largest_of([measure(*pair) for pair in pairs])
    else:
        tally = Tally()
        for pair in pairs:
            tally.add(*pair)
        error = tally.error()
    return float(error.value), float(error.guarded)


def _differences(expected: Array, found: Array) -> Array:
    """An id or a text that changes differs by 1. A mask, such as -inf, must match."""
    if expected.dtype.kind != "f":
        return (expected != found).astype(np.float64)
    with np.errstate(invalid="ignore"):
        same = (expected == found) | (np.isnan(expected) & np.isnan(found))
        return np.nan_to_num(np.where(same, 0, abs(found.astype(np.float64) - expected)), nan=math.inf, posinf=math.inf)
