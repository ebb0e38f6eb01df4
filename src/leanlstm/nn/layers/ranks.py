"""Which ranks a layer can take, and how a budget of multiply-adds is shared among matrices."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from torch import nn

from leanlstm.core import Recipe
from leanlstm.core.arrays import Array
from leanlstm.pytorch.factored import matrices_of, ranks_of, shape_of

Key = TypeVar("Key")

RANK_STEP = 8  # the kernels work on whole vectors, so the ranks in between would save little time


def highest_rank(outputs: int, inputs: int) -> int:
    """The highest at which two factors have fewer weights than the matrix; 0 if there is none."""
    return (outputs * inputs - 1) // (outputs + inputs)


def shrunk_by(layer: nn.RNNBase, rank: int) -> list[str]:
    """The matrices that `rank` makes smaller than they are."""
    held = ranks_of(layer)
    return [name for name in matrices_of(layer) if rank < held.get(name, highest_rank(*shape_of(layer, name)) + 1)]


def check_rank(layers: Iterable[nn.RNNBase], rank: int) -> int:
    """Refuses a rank that would do nothing at all. Matrices that already have it count as having taken it."""
    checked = Recipe(rank=rank).rank
    assert checked is not None
    most = max(
        ranks_of(layer).get(name, highest_rank(*shape_of(layer, name)))
        for layer in layers
        for name in matrices_of(layer)
    )
    if checked > most:
        remedy = f"the highest rank possible is {most}" if most else "they are too small to factorise"
        raise ValueError(f"rank {checked} makes none of the recurrent layers' matrices smaller; {remedy}")
    return checked


class Claim(NamedTuple):
    """A matrix that asks for a part of the budget. Its directions share its `worth` by their `values`, which fall."""

    outputs: int
    inputs: int
    values: Array
    worth: float = 1.0

    @property
    def step(self) -> int:
        return RANK_STEP if min(self.outputs, self.inputs) >= RANK_STEP**2 else 1

    def is_dense(self, rank: int) -> bool:
        return rank > highest_rank(self.outputs, self.inputs)

    def cost(self, rank: int) -> int:
        return self.outputs * self.inputs if self.is_dense(rank) else rank * (self.outputs + self.inputs)

    def kept(self, rank: int) -> float:
        return self.worth * (1 if self.is_dense(rank) else float(self.values[:rank].sum() / (self.values.sum() or 1)))


def share_budget(claims: Mapping[Key, Claim], budget: int) -> dict[Key, int]:
    """The rank of each matrix that is to be factored. Each gets one step, even if that exceeds the budget.

    Every further step goes to the matrix that gains the most for each multiply-add.
    """
    ranks = {key: claim.step for key, claim in claims.items()}
    while True:
        left = budget - sum(claim.cost(ranks[key]) for key, claim in claims.items())
        worth = {}
        for key, claim in claims.items():
            now, then = ranks[key], ranks[key] + claim.step
            if 0 < (price := claim.cost(then) - claim.cost(now)) <= left:
                worth[key] = (claim.kept(then) - claim.kept(now)) / price
        if not worth:
            return {key: rank for key, rank in ranks.items() if not claims[key].is_dense(rank)}
        best = max(worth, key=worth.__getitem__)
        ranks[best] += claims[best].step
