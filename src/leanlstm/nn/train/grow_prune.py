"""Grow and prune (Yin et al., 2019): grow weights, drop units, regrow to a good width, prune blocks."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from leanlstm.compress.prune import MOST_DENSITY, blocks_at, cubic, largest
from leanlstm.core.arrays import Array
from leanlstm.core.maps.blocks import BLOCK_INPUTS, BLOCK_OUTPUTS
from leanlstm.core.patterns import Patterns
from leanlstm.machine.widths import next_good_width
from leanlstm.nn.distributed.workers import Team
from leanlstm.nn.layers.conversion import check_factorable, extend_layers
from leanlstm.nn.train.masks import LayerMasks
from leanlstm.nn.train.pruning import Matrix, Plan, Pool, Pruner, prune_gradually
from leanlstm.pytorch import compat
from leanlstm.pytorch.factored import has_factors
from leanlstm.pytorch.weights import label

T = TypeVar("T")

# Where each stage ends, as a share of all steps. What is left trains the final form.
GROWN, NARROWED, PRUNED = 0.15, 0.25, 0.7
SEED_DENSITY, GROWTHS, GROWTH_SHARE = 0.5, 6, 0.1
UNIT_SHARE, BLOCK_SHARE = 0.2, 0.7  # what the first cut of each kind drops
UNIT_CUTS, BLOCK_CUTS = 2, 5  # with a score to judge them
UNJUDGED_SHARE = 0.1  # of the weights, kept where neither a score nor the caller decides
LEAST_DENSITY = 0.25  # of a matrix, as a share of that of all together
REWIRINGS = 40  # in all the pruning of blocks
WATCHED_STEPS = 8  # whose gradients are summed before each change
LEAST_STEPS = 20


class GrowPrune(Pruner):
    """Holds the dormant weights of a model's recurrent layers at zero, and changes which those are as training goes on.

    Args:
        share: of the weights, to keep. Without it, cuts go on while `score` holds, and one that lowers it is undone.
    """

    def __init__(
        self,
        model: nn.Module,
        steps: int,
        share: float | None,
        score: Callable[[], float] | None,
        note: Callable[[str], None],
        team: Team,
        include: Patterns = None,
    ) -> None:
        if steps < LEAST_STEPS:
            raise ValueError(f"grow_prune needs at least {LEAST_STEPS} steps, and epochs x batches is {steps}")
        self._model, self._score, self._note, self._team = model, score, note, team
        self._share = UNJUDGED_SHARE if share is None and score is None else share
        self._layers = [LayerMasks(layer) for layer in _trainable_layers(model, include)]
        masked = [each for layer in self._layers for each in layer.masked.values()]
        super().__init__(masked, self._four_stages(), steps, WATCHED_STEPS)
        self._before = sum(each.mask.numel() for each in masked if each.mask.ndim == 2)
        self._decisions: list[Any] = []
        self._recalled: list[Any] = []
        self._before_cut: tuple[list[torch.Tensor], list[dict[str, Array]]] | None = None

    def state(self) -> dict[str, Any]:
        masks = [(each.mask, each.gradient, each.closed) for each in self._masked]
        found = {"masks": masks, "units": [layer.units for layer in self._layers], "before_cut": self._before_cut}
        return found | {"changes": self._changes, "decisions": self._decisions}

    @torch.no_grad()
    def resume(self, saved: dict[str, Any], done: int) -> None:
        """It brings the plan to where it was, which spoils the weights: load them afterwards."""
        note, self._note, self._recalled = self._note, lambda line: None, list(saved["decisions"])
        while self._changes < saved["changes"] and not self.finished:
            self._change()
        self._note, self._done, self._before_cut = note, done, saved["before_cut"]
        for each, (mask, gradient, closed) in zip(self._masked, saved["masks"], strict=True):
            each.closed = closed
            each.mask.copy_(mask)
            each.gradient.copy_(gradient)
        for layer, units in zip(self._layers, saved["units"], strict=True):
            layer.units = units

    def _decide(self, find: Callable[[], T]) -> T:
        """For whatever steers the plan and could come out otherwise in another worker, or after a restart."""
        self._decisions.append(self._recalled.pop(0) if self._recalled else self._team.agree(find()))
        return self._decisions[-1]

    def _four_stages(self) -> Plan:
        yield from self._grow()
        if self._share is None:
            yield from self._while_score_holds(
                self._drop_units, UNIT_SHARE, np.linspace(GROWN, NARROWED, UNIT_CUTS + 1)
            )
        else:
            yield from self._drop_units(UNIT_SHARE * (1 - self._share), GROWN, NARROWED)
        self._regrow_units()
        if self._share is None:
            yield from self._while_score_holds(
                self._drop_blocks, BLOCK_SHARE, np.linspace(NARROWED, PRUNED, BLOCK_CUTS + 1)
            )
        else:
            yield from self._prune_to(int(self._share * self._before), NARROWED, PRUNED, REWIRINGS)
        self._note(f"pruned: {self._weights():,} weights in place of {self._before:,}")

    def _grow(self) -> Plan:
        random = np.random.default_rng(self._decide(lambda: int(torch.randint(2**31, ()))))
        for matrix in self._matrices():
            matrix.keep(random.random(matrix.awake.shape) < SEED_DENSITY)
        for due in np.linspace(0, GROWN, GROWTHS + 1)[1:]:
            yield due
            for matrix in self._matrices():
                pulls = matrix.energies(matrix.masked.gradient)
                matrix.keep(matrix.awake | largest(pulls, blocks_at(GROWTH_SHARE, pulls.size)))
        self._note(f"grown: {self._weights():,} of {self._before:,} weights")

    def _drop_units(self, share: float, _: float, end: float) -> Plan:
        for layer in self._layers:
            if layer.can_narrow:
                layer.narrow(math.ceil((1 - share) * layer.width))
        yield end

    def _regrow_units(self) -> None:
        for layer in self._layers:
            narrow = layer.width
            layer.widen(self._decide(partial(next_good_width, narrow, layer.layer.hidden_size)))
            self._note(f"width: {layer.layer.hidden_size} units cut to {narrow}, and grown to {layer.width}")
        for matrix in self._matrices():
            matrix.keep(matrix.awake)  # the units have moved up, so the blocks lie differently

    def _drop_blocks(self, share: float, start: float, end: float) -> Plan:
        weights = int((1 - share) * self._decide(self._weights))
        yield from self._prune_to(weights, start, (start + end) / 2, REWIRINGS // BLOCK_CUTS)
        yield end

    def _prune_to(self, weights: int, start: float, end: float, turns: int) -> Plan:
        grids = [matrix.awake for matrix in self._matrices()]
        firsts = self._decide(lambda: [float(grid.mean()) for grid in grids])
        sizes = [grid.size for grid in grids]
        first, last = float(np.average(firsts, weights=sizes)), weights / (BLOCK_OUTPUTS * BLOCK_INPUTS * sum(sizes))

        def pool(done: float) -> list[Pool]:
            """No matrix is cut off for good, and none ends too dense to run sparse."""
            most = cubic(first, last, done) * max(MOST_DENSITY / last, 1) if last else 0
            return [Pool(list(self._matrices()), LEAST_DENSITY * last, most)]

        yield from prune_gradually(pool, [(first, last)], start, end, turns)

    def _while_score_holds(self, cut: Callable[[float, float, float], Plan], share: float, edges: Array) -> Plan:
        assert self._score is not None
        wanted = self._decide(self._score)
        for start, end in pairwise(edges):
            tensors = [*self._model.parameters(), *(each.mask for each in self._masked)]
            self._before_cut = [tensor.clone() for tensor in tensors], deepcopy([layer.units for layer in self._layers])
            yield from cut(share, start, end)
            saved, self._before_cut = self._before_cut, None
            if (found := self._decide(self._score)) >= wanted:
                continue
            self._note(f"a cut of {share:.0%} took the score from {wanted:.4g} to {found:.4g}, and is undone")
            share /= 2
            for tensor, values in zip(tensors, saved[0], strict=True):
                tensor.copy_(values)
            for layer, units in zip(self._layers, saved[1], strict=True):
                layer.units = units

    def _matrices(self) -> Iterator[Matrix]:
        return (matrix for layer in self._layers for matrix in layer.matrices())

    def _weights(self) -> int:
        return sum(int(matrix.energies(matrix.masked.mask).sum()) for matrix in self._matrices())


def _trainable_layers(model: nn.Module, include: Patterns) -> list[nn.RNNBase]:
    layers = {
        name: layer
        for name, layer in extend_layers(model, include).items()
        if any(p.requires_grad for p in layer.parameters())
    }
    if not layers:
        raise ValueError("grow_prune needs an LSTM or a GRU that can be trained, and all are frozen")
    for name, layer in layers.items():
        if has_factors(layer):
            raise ValueError(
                f"{label(name)} holds factors, and grow_prune needs whole matrices; build it without rank="
            )
        if not all(each.requires_grad for each in layer.parameters()):
            raise ValueError(f"{label(name)} is partly frozen, and grow_prune changes all of a layer's weights")
    check_factorable(model, layers, {name: compat.flat_names(layer) for name, layer in layers.items()}, "be pruned")
    return list(layers.values())
