"""The directions in which a matrix's gradients vary independently of each other, followed as training goes on."""

import torch
from torch import Tensor

LONGEST_AXIS, MOST_WORK = 256, 1 << 24  # beyond those, rotating would take more time than it saves
MEMORY, STEPS_PER_TURN = 0.95, 20


class Eigenbasis:
    """`axes` are those that are worth rotating, which may be none."""

    def __init__(self, shape: torch.Size) -> None:
        longest = min(LONGEST_AXIS, MOST_WORK // max(shape.numel(), 1)) if len(shape) == 2 else 0
        self.axes = [axis for axis, size in enumerate(shape) if 1 < size <= longest]
        self._grams: dict[int, Tensor] = {}
        self._vectors: dict[int, Tensor] = {}
        self._steps = 0

    @property
    def is_known(self) -> bool:
        return bool(self._vectors)

    def rotated(self, matrix: Tensor) -> Tensor:
        for axis, vectors in self._vectors.items():
            matrix = matrix @ vectors if axis else vectors.T @ matrix
        return matrix

    def unrotated(self, matrix: Tensor) -> Tensor:
        for axis, vectors in self._vectors.items():
            matrix = matrix @ vectors.T if axis else vectors @ matrix
        return matrix

    def follow(self, gradient: Tensor, mean: Tensor, square: Tensor) -> None:
        """Takes note of a gradient. Now and then the basis turns, and the rotated `mean` and `square` go with it."""
        self._steps += 1
        for axis in self.axes:
            rows = gradient.T if axis else gradient
            if axis in self._grams:
                self._grams[axis].addmm_(rows, rows.T, beta=MEMORY)
            else:
                self._grams[axis] = rows @ rows.T
                self._vectors[axis] = torch.linalg.eigh(self._grams[axis].double())[1].flip(1).to(rows.dtype)
        if self._steps % STEPS_PER_TURN:
            return
        plain = self.unrotated(mean)
        for axis, vectors in self._vectors.items():
            # One step of the power method keeps each direction near its old self, so that its square still holds.
            turned = self._grams[axis] @ vectors
            order = (turned * vectors).sum(0).argsort(descending=True)
            square.copy_(square.index_select(axis, order))
            self._vectors[axis] = torch.linalg.qr(turned[:, order])[0]
        mean.copy_(self.rotated(plain))
