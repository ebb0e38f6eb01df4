"""Chooses which units a layer keeps, and lets them stand in for those that go.

`kept` has a row of flags for each direction of the layer. Its units are numbered through those rows.
"""

import math
from collections.abc import Sequence

import numpy as np

from leanlstm.compress.prune import largest
from leanlstm.compress.svd import RIDGE
from leanlstm.core.arrays import Array

REFIT_AFTER = 0.125  # of the units are dropped before the weights of the others are fitted again


class Reader:
    """A matrix whose columns read these `units`. `gram` is the mean of h hᵀ for them, up to a factor."""

    def __init__(self, weights: Array, gram: Array, units: Array) -> None:
        self.units = units
        self._gram = gram / (np.trace(gram) / len(gram) or 1) + RIDGE * np.eye(len(gram))
        products = weights.T @ weights
        self._products = products / (np.sum(products * self._gram) or 1)

    def refit(self, kept: Array) -> None:
        """Starts again from the units of the layer that are `kept`."""
        own = kept[self.units]
        self._inverse = np.linalg.inv(self._gram[np.ix_(own, own)])
        standing_in = self._gram[:, own] @ self._inverse
        self._sizes = np.sum(standing_in * (self._products @ standing_in), axis=0)
        self._kept, self._diagonal = self.units[own], np.diag(self._inverse).copy()
        self._updates = np.empty((0, len(self._kept)))

    def add_worth(self, worth: Array) -> None:
        """Adds, for each unit, the share of this map's output that no other unit can give."""
        worth[self._kept] += self._sizes / np.maximum(self._diagonal, 1e-12)

    def drop(self, unit: int) -> None:
        """Two units that repeat each other both look useless, until one has gone."""
        for index in np.flatnonzero(self._kept == unit):
            column = self._inverse[index] - self._updates[:, index] @ self._updates
            update = column / np.sqrt(max(column[index], 1e-12))
            self._updates = np.vstack([self._updates, update])
            self._diagonal -= np.square(update)

    def standing_in(self, kept: Array) -> Array:
        """How much of each of its units, by least squares, each of those that are `kept` takes over."""
        own = kept[self.units]
        return np.linalg.solve(self._gram[np.ix_(own, own)], self._gram[own]).T


def drop_units(readers: Sequence[Reader], kept: Array, width: int) -> None:
    """Clears the flags of the units that the others can best stand in for, until each direction has `width`."""
    while (count := int(kept[0].sum())) > width:
        for reader in readers:
            reader.refit(kept.ravel())
        for _ in range(min(count - width, math.ceil(REFIT_AFTER * count))):
            for direction, flags in enumerate(kept):
                worth = np.zeros(kept.shape)
                for reader in readers:
                    reader.add_worth(worth.ravel())
                unit = int(np.where(flags, worth[direction], np.inf).argmin())
                flags[unit] = False
                for reader in readers:
                    reader.drop(direction * len(flags) + unit)


def regrow_units(pulls: Array, kept: Array, width: int) -> None:
    """Sets the flags of the units on which the gradient `pulls` the hardest, until each direction has `width`."""
    kept[:] = [largest(row, width) for row in np.where(kept, np.inf, pulls.reshape(kept.shape))]
