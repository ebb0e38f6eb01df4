"""The factors that a linear map is a chain of, and the constants that define their arithmetic."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from leanlstm.core.arrays import Array, frozen
from leanlstm.core.blocks import BLOCK_INPUTS, BLOCK_OUTPUTS, GATES, as_blocks, grid_shape

PRECISIONS = ("float32", "float16", "int8")

# These change results, so they belong to the file format and never to a CPU.
INT8_LIMIT = 127  # for weights and activations alike
INT8_PAIR_LIMIT = 128  # for the sum of an even input's weight and the next: AVX2 adds their products in 16 bits
INT8_MAX_INPUTS = 131_072  # the longest sum of such products that fits 32 bits
SPARSE_MAX_INPUTS = BLOCK_INPUTS << 16  # an engine numbers the blocks of a row in 16 bits
SMALLEST_PEAK = 2.0**-100  # a quieter row of activations is scaled as if it reached this, so 127 / peak is finite


def pair_sums(matrix: Array) -> Array:
    """The sizes of the sums of columns 0 and 1, 2 and 3, and so on."""
    return np.abs(np.add(matrix[:, :-1:2], matrix[:, 1::2], dtype=np.result_type(matrix, np.int16)))


@dataclass(frozen=True, eq=False)
class Dense:
    """A matrix `values` of shape (outputs, inputs), whose dtype is its precision.

    float16 is storage only. An int8 factor has one float32 scale per output, and rounds each row of
    activations that it reads to int8 as well, with a scale of that row's own.

    With `each_gate`, the four gates share the matrix: each applies it to its own quarter of the inputs, as a row.
    """

    values: Array
    scales: Array | None = None
    each_gate: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", frozen(self.values, "weights", PRECISIONS, 2))
        if (self.scales is None) == (self.precision == "int8"):
            raise ValueError("int8 weights need scales, and other weights take none")
        if self.scales is None:
            return
        object.__setattr__(self, "scales", frozen(self.scales, "scales", ("float32",), 1))
        if len(self.scales) != len(self.values):
            raise ValueError(f"{len(self.values)} rows of weights need as many scales, not {len(self.scales)}")
        if self.values.min() < -INT8_LIMIT:
            raise ValueError(f"int8 weights must lie within ±{INT8_LIMIT}")
        if pair_sums(self.values).max(initial=0) > INT8_PAIR_LIMIT:
            raise ValueError(f"each pair of neighbouring int8 weights must sum to within ±{INT8_PAIR_LIMIT}")
        if self.values.shape[1] > INT8_MAX_INPUTS:
            raise ValueError(f"an int8 factor reads at most {INT8_MAX_INPUTS} inputs, not {self.inputs}")

    @property
    def precision(self) -> str:
        return self.values.dtype.name

    @property
    def inputs(self) -> int:
        return self.values.shape[1] * self._copies

    @property
    def outputs(self) -> int:
        return self.values.shape[0] * self._copies

    @property
    def weights(self) -> int:
        """How many it stores."""
        return self.values.size

    @property
    def nbytes(self) -> int:
        return self.weights * self.values.itemsize + (0 if self.scales is None else self.scales.nbytes)

    @property
    def multiply_adds(self) -> int:
        return self.weights * self._copies

    @property
    def _copies(self) -> int:
        return GATES if self.each_gate else 1

    def matrix(self) -> Array:
        """`values` with their scales, in float32. Read it; do not write to it."""
        matrix = self.values.astype(np.float32, copy=False)
        return matrix if self.scales is None else matrix * self.scales[:, None]

    def after(self, earlier: Array) -> Array:
        """This factor times a matrix of shape (inputs, n)."""
        return (self.matrix() @ earlier.reshape(self._copies, -1, earlier.shape[1])).reshape(self.outputs, -1)


@dataclass(frozen=True, eq=False)
class Sparse(Dense):
    """A matrix of which files and engines hold only the blocks that are not all zero.

    With `gates`, its outputs are the four gates of a cell, and its rows of blocks start afresh at each.
    """

    gates: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        grid_shape(self.values.shape, self.gates)
        if self.each_gate:
            raise ValueError("a factor that the gates share cannot be sparse")
        if self.inputs > SPARSE_MAX_INPUTS:
            raise ValueError(f"a sparse factor reads at most {SPARSE_MAX_INPUTS} inputs, not {self.inputs}")

    @cached_property
    def kept(self) -> Array:
        """A flag for each block."""
        return np.asarray(as_blocks(self.values, self.gates).any(axis=(2, 3)))

    @property
    def density(self) -> float:
        return float(self.kept.mean())

    @property
    def weights(self) -> int:
        return int(self.kept.sum()) * BLOCK_OUTPUTS * BLOCK_INPUTS


@dataclass(frozen=True, eq=False)
class Diagonal:
    """A diagonal for each gate, float32 `values` of shape (4, inputs): four scaled copies of the input, end to end."""

    values: Array

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", frozen(self.values, "diagonals", ("float32",), 2))
        if len(self.values) != GATES:
            raise ValueError(f"there must be a diagonal for each of the {GATES} gates, not {len(self.values)}")

    @property
    def precision(self) -> str:
        return "float32"

    @property
    def inputs(self) -> int:
        return self.values.shape[1]

    @property
    def outputs(self) -> int:
        return self.values.size

    @property
    def weights(self) -> int:
        return self.values.size

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @property
    def multiply_adds(self) -> int:
        return self.values.size

    def after(self, earlier: Array) -> Array:
        """This factor times a matrix of shape (inputs, n)."""
        return (self.values[:, :, None] * earlier).reshape(self.outputs, -1)


Factor: TypeAlias = Dense | Diagonal
