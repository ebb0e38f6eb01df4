"""Keeps a sparse factor sparse while it is trained, and thins it out gradually."""

import numpy as np
import torch
from torch import Tensor

from leanlstm.adapters.pytorch.weights import to_array, to_tensor
from leanlstm.compress.prune import blocks_at, cubic, rewire
from leanlstm.core import Sparse
from leanlstm.core.blocks import block_sums, per_weight

TURNS = 20
PRUNED_BY = 0.6  # the share of a round; the rest trains the final blocks


class Pruner:
    """`tensor` holds the values of `factor`. Without a lower `density` to reach, its blocks stay as they are."""

    def __init__(self, tensor: Tensor, factor: Sparse, density: float | None) -> None:
        self._tensor, self._gates = tensor, factor.gates
        self._first, self._last = int(factor.kept.sum()), blocks_at(density or 1, factor.kept.size)
        self._turn = 0 if self._last < self._first else TURNS
        self._mask = to_tensor(per_weight(factor.kept.astype(np.float32), factor.values.shape, factor.gates))
        self._pull = torch.zeros_like(self._mask)

    def masked(self, gradient: Tensor) -> Tensor:
        """Notes the whole gradient, by which blocks regrow, and returns that of the blocks which are kept."""
        if self._turn < TURNS:
            self._pull += gradient
        return gradient * self._mask

    @torch.no_grad()
    def after_step(self, done: float) -> None:
        """`done` is the share of the round that is over."""
        self._tensor *= self._mask
        if (turn := min(int(TURNS * done / PRUNED_BY), TURNS)) > self._turn:
            self._turn = turn
            sizes, pulls = (block_sums(np.square(to_array(each)), self._gates) for each in (self._tensor, self._pull))
            kept = rewire(sizes, pulls, round(cubic(self._first, self._last, turn / TURNS)), turn / TURNS)
            self._mask = to_tensor(per_weight(kept.astype(np.float32), self._tensor.shape, self._gates))
            self._tensor *= self._mask
            self._pull.zero_()
