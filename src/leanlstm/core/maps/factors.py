"""The factors that a linear map is a chain of, and the constants that define their arithmetic."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from leanlstm.core.arrays import Array, frozen
from leanlstm.core.cells import LSTM
from leanlstm.core.maps.blocks import BLOCK_INPUTS, BLOCK_OUTPUTS, as_blocks, grid_shape
from leanlstm.core.maps.detector import Detector

PRECISIONS = ("float32", "float16", "int8", "int4")  # that any map can have
ALL_PRECISIONS = (*PRECISIONS, "int16", "dynamic")  # of a dense map, and of a recurrent one

# These change results, so they belong to the file format and never to a CPU.
INT8_LIMIT = 127  # for weights and activations alike
INT8_PAIR_LIMIT = 128  # for the sum of an even input's weight and the next: AVX2 adds their products in 16 bits
INT8_MAX_INPUTS = 131_072  # the longest sum of such products that fits 32 bits
INT16_INPUT_LIMIT, INT16_SUM_LIMIT = 2047, 2**20  # for activations, and the sizes of a row's weights: sums fit 32 bits
INT4_LEVELS = (-8, 7)
INT4_GROUP = 32  # inputs that share a step
INT4_MOST_STEP = 15  # so that a level times its step lies within int8's range
DYNAMIC_LIMIT = 119  # the largest weight whose upper half is 7 when rounded
MOST_BANDS = 16  # an engine numbers them in four bits
SPARSE_MAX_INPUTS = BLOCK_INPUTS << 16  # an engine numbers the blocks of a row in 16 bits
SMALLEST_PEAK = 2.0**-100  # a quieter row of activations is scaled as if it reached this, so 127 / peak is finite


def pair_sums(matrix: Array) -> Array:
    """The sizes of the sums of columns 0 and 1, 2 and 3, and so on."""
    return np.abs(np.add(matrix[:, :-1:2], matrix[:, 1::2], dtype=np.result_type(matrix, np.int16)))


def steps_shape(outputs: int, inputs: int) -> tuple[int, int]:
    """Of an int4 factor's steps."""
    return outputs, -(-inputs // INT4_GROUP)


def per_input(steps: Array, inputs: int) -> Array:
    """A step for each group, as one for each of its weights."""
    return steps.repeat(INT4_GROUP, axis=1)[:, :inputs]


def to_nibbles(low: Array, high: Array) -> Array:
    """Two levels of int4 to a byte, each plus 8."""
    return (low + 8).astype(np.uint8) | (high + 8).astype(np.uint8) << 4


def from_nibbles(nibbles: Array) -> tuple[Array, Array]:
    return (nibbles & 15).astype(np.int8) - 8, (nibbles >> 4).astype(np.int8) - 8


def _check_count(gates: object) -> None:
    if type(gates) is not int or gates < 0:
        raise TypeError(f"the gates of a factor are a count, or 0 for none, not {gates!r}")


@dataclass(frozen=True, eq=False)
class Dense:
    """A matrix `values` of shape (outputs, inputs), whose dtype is its precision.

    float16 is storage only. An int8 factor has one float32 scale per output, and rounds each row of
    activations that it reads to int8 as well, with a scale of that row's own. An int16 factor does so more finely.

    With `steps`, int8 (outputs, groups of 32 inputs), it is int4: each value is its group's step times a level from
    -8 to 7, and only those are stored. Its arithmetic is int8's.

    With `each_gate`, so many gates share the matrix: each applies it to its own share of the inputs, as a row.
    """

    values: Array
    scales: Array | None = None
    each_gate: int = 0
    steps: Array | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", frozen(self.values, "weights", ("float32", "float16", "int8", "int16"), 2))
        _check_count(self.each_gate)
        if (self.scales is None) == (self.values.dtype.kind == "i") or (
            self.values.dtype != np.int8 and self.steps is not None
        ):
            raise ValueError("int8 weights need scales, and other weights take none")
        if self.scales is None:
            return
        object.__setattr__(self, "scales", frozen(self.scales, "scales", ("float32",), 1))
        if len(self.scales) != len(self.values):
            raise ValueError(f"{len(self.values)} rows of weights need as many scales, not {len(self.scales)}")
        if self.precision == "int16":
            if not self.is_plain:
                raise ValueError("only a plain dense factor can be int16")
            if np.abs(self.values, dtype=np.int32).sum(axis=1).max() > INT16_SUM_LIMIT:
                raise ValueError(f"the sizes of a row's int16 weights must sum to at most {INT16_SUM_LIMIT}")
        elif self.values.min() < -INT8_LIMIT:
            raise ValueError(f"int8 weights must lie within ±{INT8_LIMIT}")
        if self.steps is not None:
            self._check_steps(self.steps)
        if self.precision == "int8" and pair_sums(self.values).max(initial=0) > INT8_PAIR_LIMIT:
            raise ValueError(f"each pair of neighbouring int8 weights must sum to within ±{INT8_PAIR_LIMIT}")
        if self.values.shape[1] > INT8_MAX_INPUTS:
            raise ValueError(f"an int8 factor reads at most {INT8_MAX_INPUTS} inputs, not {self.inputs}")

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release had flags in place of these counts, as it knew only the LSTM.
        flags = {key: flag for key in ("each_gate", "gates") if isinstance(flag := state.get(key), bool | np.bool_)}
        vars(self).update(state | {key: LSTM.gate_count * int(flag) for key, flag in flags.items()})

    def _check_steps(self, steps: Array) -> None:
        object.__setattr__(self, "steps", steps := frozen(steps, "steps", ("int8",), 2))
        outputs, inputs = self.values.shape
        if self.each_gate or steps.shape != steps_shape(outputs, inputs):
            raise ValueError(f"int4 needs a step for every {INT4_GROUP} inputs of each row, and gates cannot share it")
        if not steps.all() or steps.min() < -INT4_MOST_STEP or steps.max() > INT4_MOST_STEP:
            raise ValueError(f"the steps of int4 must lie within ±{INT4_MOST_STEP}, and not be zero")
        levels = self.levels()
        if (
            levels.min() < INT4_LEVELS[0]
            or levels.max() > INT4_LEVELS[1]
            or (levels * per_input(steps, inputs) != self.values).any()
        ):
            raise ValueError("an int4 weight must be its step times a level from -8 to 7")

    def levels(self) -> Array:
        """Of an int4 factor."""
        assert self.steps is not None
        # In float32, where whole numbers this small are exact and division is far quicker.
        return np.divide(self.values, per_input(self.steps, self.values.shape[1]), dtype=np.float32).astype(np.int8)

    def holding(self, matrix: Array) -> "Dense":
        """A factor of the same layout, with those floating-point weights."""
        return replace(self, values=matrix, scales=None, steps=None)

    @property
    def is_plain(self) -> bool:
        return type(self) is Dense and not self.each_gate

    @property
    def precision(self) -> str:
        return self.values.dtype.name if self.steps is None else "int4"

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
        stored = self.weights * self.values.itemsize if self.steps is None else self.weights // 2 + self.steps.nbytes
        return stored + (0 if self.scales is None else self.scales.nbytes)

    @property
    def multiply_adds(self) -> int:
        return self.weights * self._copies

    @property
    def _copies(self) -> int:
        return self.each_gate or 1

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

    With `gates`, its outputs are so many gates of a cell, and its rows of blocks start afresh at each.
    """

    gates: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_count(self.gates)
        grid_shape(self.values.shape, self.gates)
        if self.each_gate:
            raise ValueError("a factor that the gates share cannot be sparse")
        if self.steps is not None and (self.steps != 1).any():
            raise ValueError("the steps of a sparse int4 factor are all 1")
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
class Banded(Dense):
    """The last factor of a linear layer, in which each output reads only the first `ranks` of its inputs.

    The outputs of one rank are a band. Frequent words get a high rank, and rare ones a low one.
    """

    ranks: Array = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "ranks", ranks := frozen(self.ranks, "the ranks of outputs", ("int32",), 1))
        if self.each_gate or self.steps is not None:
            raise ValueError("a banded factor is float32, float16 or int8, and gates cannot share it")
        if len(ranks) != self.outputs or not 0 < ranks.min() < ranks.max() == self.inputs:
            raise ValueError(f"a banded factor needs a rank for each output: some of {self.inputs}, and some lower")
        if len(np.unique(ranks)) > MOST_BANDS:
            raise ValueError(f"a factor can have at most {MOST_BANDS} bands")
        if self.values[~self.mask].any():
            raise ValueError("a banded factor has weights beyond the rank of their output")

    @property
    def mask(self) -> Array:
        """Which weights it stores."""
        return np.arange(self.inputs) < self.ranks[:, None]

    @property
    def bands(self) -> list[tuple[int, Array]]:
        """Each rank, from the lowest, with its outputs."""
        return [(int(rank), np.flatnonzero(self.ranks == rank).astype(np.int32)) for rank in np.unique(self.ranks)]

    @property
    def weights(self) -> int:
        return int(self.ranks.sum())


@dataclass(frozen=True, eq=False)
class Dynamic(Dense):
    """The last factor of a recurrent map: int4, plus an int4 `residual` wherever `detector` finds the cell unsteady.

    Without a residual it is the first release's form: 8-bit values, whose upper and lower halves are the two planes.
    """

    detector: Detector = field(default_factory=Detector)
    residual: Dense | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.residual is not None:
            if (
                self.steps is None
                or self.residual.precision != "int4"
                or self.residual.values.shape != self.values.shape
            ):
                raise ValueError("a dynamic factor and its residual are int4, and of one shape")
        elif self.scales is None or self.steps is not None or self.each_gate or self.values.max() > DYNAMIC_LIMIT:
            raise ValueError(f"a dynamic factor holds int8 weights up to {DYNAMIC_LIMIT}, and gates cannot share it")
        elif self.detector.gate is not None:
            raise ValueError("only a factor of two planes can have a fixed gate")

    @classmethod
    def of_planes(cls, base: Dense, residual: Dense, detector: Detector) -> "Dynamic":
        return cls(base.values, base.scales, steps=base.steps, detector=detector, residual=residual)

    def planes(self) -> tuple[Dense, Dense]:
        """Two int4 factors that add up to it."""
        assert self.scales is not None
        if self.residual is not None:
            return Dense(self.values, self.scales, steps=self.steps), self.residual
        upper, steps = (self.values + 8) >> 4, np.ones(steps_shape(*self.values.shape), np.int8)
        return Dense(upper, 16 * self.scales, steps=steps), Dense(self.values - 16 * upper, self.scales, steps=steps)

    @property
    def nbytes(self) -> int:
        return super().nbytes + (0 if self.residual is None else self.residual.nbytes)

    def matrix(self) -> Array:
        return super().matrix() + (0 if self.residual is None else self.residual.matrix())

    def holding(self, matrix: Array) -> Dense:
        return Dense(matrix)

    @property
    def precision(self) -> str:
        return "dynamic"


@dataclass(frozen=True, eq=False)
class Diagonal:
    """A diagonal for each gate, float32 `values` (gates, inputs): scaled copies of the input, end to end."""

    values: Array

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", frozen(self.values, "diagonals", ("float32",), 2))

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
