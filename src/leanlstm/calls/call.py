"""What arrived at one part of a model, in a form that needs no framework."""

from dataclasses import dataclass

from leanlstm.core.arrays import Array

LARGEST_EMBEDDING = 1 << 22  # values; a larger one is far too large for a table, and not worth copying
KEPT_PACKED = 4  # parts of each module that a host keeps ready; a race goes back and forth between as many


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments of one call.

    Attributes:
        x: float32. (steps, batch, inputs), padded with zeros, for a network; (rows, inputs) for an affine map.
        state: h and any c, each (cells, batch, width) with rows in the order of `x`; None for zeros.
        lengths: The steps that count in each row; None when all do.
        exact_share: Of a plain product's time, which the map takes while it is dense float32.
    """

    x: Array
    state: tuple[Array, ...] | None = None
    lengths: Array | None = None
    exact_share: float = 1.0
