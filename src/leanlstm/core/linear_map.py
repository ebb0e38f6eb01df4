"""Linear maps: the thing that every technique rewrites."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from leanlstm.core.arrays import Array, frozen
from leanlstm.core.factors import Dense, Factor


@dataclass(frozen=True, eq=False)
class LinearMap:
    """A chain of factors, applied first to last.

    >>> LinearMap.of(np.ones((8, 3), np.float32)).multiply_adds
    24
    """

    factors: tuple[Factor, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", tuple(self.factors))
        if not self.factors:
            raise ValueError("a linear map needs at least one factor")
        for first, second in pairwise(self.factors):
            if first.outputs != second.inputs:
                raise ValueError(f"a factor with {first.outputs} outputs cannot feed one with {second.inputs} inputs")

    @classmethod
    def of(cls, matrix: Array) -> "LinearMap":
        """The map with the one dense factor `matrix`, (outputs, inputs)."""
        return cls((Dense(matrix),))

    @property
    def inputs(self) -> int:
        return self.factors[0].inputs

    @property
    def outputs(self) -> int:
        return self.factors[-1].outputs

    @property
    def nbytes(self) -> int:
        return sum(factor.nbytes for factor in self.factors)

    @property
    def multiply_adds(self) -> int:
        return sum(factor.multiply_adds for factor in self.factors)

    def dense(self) -> Array:
        """The equivalent float32 matrix, (outputs, inputs). Read it; do not write to it."""
        matrix = self.factors[0].dense()
        for factor in self.factors[1:]:
            matrix = factor.dense().astype(np.float64) @ matrix
        return matrix.astype(np.float32, copy=False)


@dataclass(frozen=True, eq=False)
class Affine:
    """A map that stands alone, with its bias: a model's output layer, say."""

    map: LinearMap
    bias: Array | None = None

    def __post_init__(self) -> None:
        if self.bias is not None:
            object.__setattr__(self, "bias", frozen(self.bias, "a bias", ("float32",), 1))
            if len(self.bias) != self.map.outputs:
                raise ValueError(f"a map with {self.map.outputs} outputs cannot take a bias of {len(self.bias)}")
