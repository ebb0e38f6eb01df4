"""Linear maps: the thing that every technique rewrites."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from leanlstm.core.arrays import Array, frozen
from leanlstm.core.maps.factors import Banded, Dense, Diagonal, Dynamic, Factor, Sparse


@dataclass(frozen=True, eq=False)
class LinearMap:
    """A chain of factors, applied first to last: dense or sparse ones, or the three of a CP decomposition.

    A `table`, float32 (entries, inputs), lists inputs that will come again and again, such as an embedding's rows.
    An engine computes their results once and looks them up. It changes no result, and other inputs still work.

    >>> LinearMap.of(np.ones((8, 3), np.float32)).multiply_adds
    24
    """

    factors: tuple[Factor, ...]
    table: Array | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "factors", tuple(self.factors))
        if not self.factors:
            raise ValueError("a linear map needs at least one factor")
        for first, second in pairwise(self.factors):
            if first.outputs != second.inputs:
                raise ValueError(f"a factor with {first.outputs} outputs cannot feed one with {second.inputs} inputs")
        kinds = ["diagonal" if isinstance(f, Diagonal) else "each" if f.each_gate else "dense" for f in self.factors]
        if set(kinds) != {"dense"} and kinds != ["dense", "diagonal", "each"]:
            raise ValueError("diagonals must stand between one dense factor and one that the gates share")
        if self.by_gate and len(self.factors[1].values) != getattr(self.factors[2], "each_gate", 0):
            raise ValueError("there must be a diagonal for each of the gates that share the last factor")
        if any(
            (isinstance(factor, Sparse) and factor.gates) or isinstance(factor, Dynamic) for factor in self.factors[:-1]
        ):
            raise ValueError("only the last factor of a map can put out gates")
        if any(isinstance(factor, Banded) for factor in self.factors[:-1]):
            raise ValueError("only the last factor of a map can have bands")
        if self.table is not None:
            object.__setattr__(self, "table", frozen(self.table, "a table", ("float32",), 2))
            if self.table.shape[1] != self.inputs:
                raise ValueError(f"a map with {self.inputs} inputs cannot have a table of shape {self.table.shape}")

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
    def rank(self) -> int | None:
        """The narrowest point of the chain; None for a single factor."""
        return min((factor.outputs for factor in self.factors[:-1]), default=None)

    @property
    def by_gate(self) -> bool:
        """Whether it is a CP decomposition, which only a cell's input and recurrent maps can be."""
        return any(isinstance(factor, Diagonal) for factor in self.factors)

    @property
    def banded(self) -> Banded | None:
        return last if isinstance(last := self.factors[-1], Banded) else None

    @property
    def density(self) -> float | None:
        """The share of their blocks that its sparse factors keep; None if it has none."""
        grids = [factor.kept for factor in self.factors if isinstance(factor, Sparse)]
        return sum(int(grid.sum()) for grid in grids) / sum(grid.size for grid in grids) if grids else None

    def check_outputs(self, what: str, *, gates: int) -> None:
        """Refuses a form that is laid out for another number of gates than the outputs are, which may be 0."""
        last = self.factors[-1]
        assert isinstance(last, Dense)
        laid_out_for = last.gates if isinstance(last, Sparse) else last.each_gate or gates
        if laid_out_for != gates or (isinstance(last, Dynamic) and not gates):
            raise ValueError(f"{what} puts out {'the' if gates else 'no'} gates, but its last factor says otherwise")

    @property
    def nbytes(self) -> int:
        """Of the factors alone."""
        return sum(factor.nbytes for factor in self.factors)

    @property
    def multiply_adds(self) -> int:
        """For one row that is in no table."""
        return sum(factor.multiply_adds for factor in self.factors)

    def dense(self) -> Array:
        """The equivalent float32 matrix, (outputs, inputs). Read it; do not write to it."""
        first, *rest = self.factors
        assert isinstance(first, Dense)
        # In float64, so that the result is the same on every machine, whatever order its BLAS adds in.
        matrix = first.matrix().astype(np.float64) if rest else first.matrix()
        for factor in rest:
            matrix = factor.after(matrix)
        return matrix.astype(np.float32, copy=False)

    def two_factors(self) -> list[Array]:
        """The first factor of a chain, and the product of the others, in float32."""
        first, *rest = self.factors
        assert isinstance(first, Dense)
        later = np.eye(first.outputs, dtype=np.float32)
        for factor in rest:
            later = factor.after(later)
        return [first.matrix(), later]


def shares_projection(recurrent: LinearMap, next_input: LinearMap) -> bool:
    """Whether two chains begin with equal factors, so that one projection of h can serve both.

    It does where they are the recurrent map of a layer and the input map of the next, and each layer is one cell.
    """
    if min(len(recurrent.factors), len(next_input.factors)) < 2 or next_input.table is not None:
        return False
    one, other = recurrent.factors[0], next_input.factors[0]
    assert isinstance(one, Dense)
    assert isinstance(other, Dense)
    if (type(one), one.precision) != (type(other), other.precision) or not np.array_equal(one.values, other.values):
        return False
    return one.scales is None or other.scales is None or np.array_equal(one.scales, other.scales)


@dataclass(frozen=True, eq=False)
class Units:
    """Where the units that narrowing kept stand among the `width` that a host expects. The others are zero."""

    places: Array
    width: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "places", frozen(self.places, "the places of units", ("int32",), 1))
        if type(self.width) is not int or not 0 < self.width < 2**31:
            raise ValueError(f"the width of units must be a positive whole number, not {self.width!r}")
        if self.places[0] < 0 or self.places[-1] >= self.width or (self.places[1:] <= self.places[:-1]).any():
            raise ValueError(f"the places of units must rise, and lie from 0 to {self.width - 1}")


@dataclass(frozen=True, eq=False)
class Preview:
    """A cheap stand-in for a wide map. In each row, the `exact` largest of its outputs are then computed exactly."""

    map: LinearMap
    exact: int


@dataclass(frozen=True, eq=False)
class Affine:
    """A map that stands alone, with its bias: a model's output layer, say. With `units`, it reads only those inputs.

    With `groups`, its inputs are so many rows of the map's side by side, and each gives its own share of the outputs.
    """

    map: LinearMap
    bias: Array | None = None
    preview: Preview | None = None
    units: Units | None = None
    groups: int = 1

    @property
    def is_plain(self) -> bool:
        """Whether it is one float32 matrix on all of its inputs."""
        forms = [(type(each), each.precision) for each in self.map.factors]
        return forms == [(Dense, "float32")] and self.preview is None and self.units is None

    def __post_init__(self) -> None:
        is_dense = not isinstance(self.map.factors[-1], Sparse | Banded)
        may_have_groups = is_dense and self.units is None and self.preview is None
        if self.groups != 1 and (self.groups < 1 or self.map.outputs % self.groups or not may_have_groups):
            raise ValueError(
                "groups must divide the outputs of a map with a dense last factor, and no units or preview"
            )
        if self.units is not None and len(self.units.places) != self.map.inputs:
            raise ValueError(f"a map with {self.map.inputs} inputs cannot read {len(self.units.places)} units")
        if self.bias is not None:
            object.__setattr__(self, "bias", frozen(self.bias, "a bias", ("float32",), 1))
            if len(self.bias) != self.map.outputs:
                raise ValueError(f"a map with {self.map.outputs} outputs cannot take a bias of {len(self.bias)}")
        for linear_map in [self.map] if self.preview is None else [self.map, self.preview.map]:
            if linear_map.by_gate or linear_map.table is not None:
                raise ValueError("a map that stands alone has neither gates nor a table")
            linear_map.check_outputs("a map that stands alone", gates=0)
        if self.preview is None:
            return
        if (self.preview.map.outputs, self.preview.map.inputs) != (self.map.outputs, self.map.inputs):
            raise ValueError("a preview must have the shape of the map that it stands in for")
        if self.preview.map.banded:
            raise ValueError("a preview cannot have bands")
        if [factor.precision for factor in self.map.factors] != ["float32"] or self.map.banded:
            raise ValueError("the map behind a preview must be one float32 matrix")
        if type(self.preview.exact) is not int or not 0 < self.preview.exact <= self.map.outputs:
            raise ValueError(f"between 1 and {self.map.outputs} outputs can be exact, not {self.preview.exact!r}")

    @property
    def inputs(self) -> int:
        """As many as its host passes."""
        return self.groups * self.map.inputs if self.units is None else self.units.width

    @property
    def places(self) -> Array:
        """Those that it reads."""
        return np.arange(self.map.inputs) if self.units is None else self.units.places


def is_same_layer(read: object, given: object) -> bool:
    """Whether `given` is the affine part `read`, as one plain float32 matrix."""
    if not (isinstance(read, Affine) and isinstance(given, Affine) and given.is_plain):
        return False
    pairs: list[tuple[Any, Any]] = [(read.map.dense(), given.map.dense()), (read.bias, given.bias)]
    return read.groups == given.groups and all(np.array_equal(*each) for each in pairs)
