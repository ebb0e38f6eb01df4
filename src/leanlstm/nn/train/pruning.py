"""Holds pruned weights at zero during training, and the one schedule by which blocks are dropped and regrown."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from leanlstm.compress.narrow import CLOSED
from leanlstm.compress.prune import blocks_at, cubic, largest, rewire
from leanlstm.core.arrays import Array
from leanlstm.core.maps.blocks import block_sums, per_weight
from leanlstm.pytorch.weights import to_array

TINY = 1e-30  # for a gradient of zero, so that the sizes alone decide

Plan = Iterator[float]
"""Makes a change, and then gives the share of the steps at which to make the next."""


class Masked:
    """A parameter whose dormant values are held at zero, and the sum of its recent gradients, theirs included."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.mask, self.gradient = torch.ones_like(parameter.data), torch.zeros_like(parameter.data)
        self.closed: Array | None = None  # the rows of a bias that are held closed instead

    def hold(self) -> None:
        self.parameter.mul_(self.mask)
        if self.closed is not None:
            self.parameter[self.closed] = CLOSED


@dataclass
class Matrix:
    """The part of a weight that joins living units: what the engine will hold, and so what is cut into blocks."""

    masked: Masked
    rows: Array
    columns: Array
    gates: int

    @property
    def awake(self) -> Array:
        """A flag for each block."""
        return self.energies(self.masked.mask) > 0

    def energies(self, tensor: Tensor) -> Array:
        """For each block, the sum of the squares of `tensor`, which has the weight's shape."""
        return block_sums(np.square(to_array(tensor)[np.ix_(self.rows, self.columns)]), self.gates)

    def scores(self) -> tuple[Array, Array]:
        """For each block, the size of its weights, and how hard the gradient pulls on them."""
        return self.energies(self.masked.parameter), self.energies(self.masked.gradient)

    def keep(self, blocks: Array) -> None:
        mask = np.zeros(self.masked.mask.shape, np.float32)
        mask[np.ix_(self.rows, self.columns)] = per_weight(blocks, (len(self.rows), len(self.columns)), self.gates)
        self.masked.mask.copy_(torch.from_numpy(mask))


@dataclass
class Pool:
    """Matrices that are pruned as one, each to a density between `least` and `most`."""

    matrices: list[Matrix]
    least: float
    most: float

    def scores(self) -> tuple[Array, Array]:
        """A weight times a gradient is a change in the loss, which compares between matrices where neither does."""
        sizes, pulls = [], []
        for matrix in self.matrices:
            size, pull = (each.astype(np.float64).ravel() for each in matrix.scores())
            order = np.where(size > 0, size, -1 / (pull + TINY))  # the dormant come last, by their pull
            safe, allowed = largest(order, blocks_at(self.least, size.size)), largest(order, int(self.most * size.size))
            sizes.append(np.where(safe, np.inf, allowed * size * (pull.mean() + TINY)))
            pulls.append(allowed * pull * size.sum() / max(np.count_nonzero(size), 1))
        return np.concatenate(sizes), np.concatenate(pulls)

    def keep(self, blocks: Array) -> None:
        for matrix in self.matrices:
            grid = matrix.awake
            own, blocks = np.split(blocks, [grid.size])
            matrix.keep(own.reshape(grid.shape))


class Pruner:
    """Follows a `plan` over so many `steps`. Before each change, gradients are summed for the last `watched` steps."""

    def __init__(self, masked: Sequence[Masked], plan: Plan, steps: int, watched: int) -> None:
        self._masked, self._plan, self._steps, self._watched = masked, plan, steps, watched
        self._done = self._due = self._changes = 0
        self.finished = False

    @torch.no_grad()
    def before_update(self) -> None:
        for each in self._masked:
            if (gradient := each.parameter.grad) is not None:
                if not self.finished and self._due - self._done <= self._watched:
                    each.gradient += gradient
                gradient *= each.mask

    @torch.no_grad()
    def catch_up(self, done: int) -> None:
        """Makes the changes that are due after so many steps."""
        self._done = done
        self._hold_at_zero()
        changes = self._changes
        while not self.finished and self._done >= self._due:
            self._change()
            self._hold_at_zero()
        for each in self._masked if self._changes > changes else ():
            each.gradient.zero_()

    def finish(self) -> None:
        """Makes the changes that are left, if training ended early."""
        self.catch_up(self._steps)

    def _change(self) -> None:
        due = next(self._plan, None)
        self.finished, self._due = due is None, math.ceil((due or 0) * self._steps)
        self._changes += 1

    def _hold_at_zero(self) -> None:
        for each in self._masked:
            each.hold()


def prune_gradually(
    matrices: Callable[[float], Iterable[Matrix | Pool]],
    densities: Sequence[tuple[float, float]],
    start: float,
    end: float,
    turns: int,
) -> Plan:
    """Takes each matrix from the first of its `densities` to the second, between those shares of the steps.

    `matrices` is told what share of the turns is done.
    """
    for done in np.linspace(0, 1, turns + 1)[1:]:
        yield start + done * (end - start)
        # Found anew each turn: a resume may have put other units in place since the last.
        for matrix, (first, last) in zip(matrices(done), densities, strict=True):
            sizes, pulls = matrix.scores()
            matrix.keep(rewire(sizes, pulls, max(1, int(cubic(first, last, done) * sizes.size)), done))
