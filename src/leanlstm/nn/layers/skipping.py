"""Leaves out the backward pass of a sequence's early steps, where the gradient has faded before it gets there.

Earlier batches predict how far back it reaches, and nothing is kept of the steps before that. The backward pass checks
the prediction: if more arrives there than the tolerance, those steps are run again and nothing is left out.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from leanlstm.nn.layers.spans import Runner, recomputed, run_spans
from leanlstm.nn.layers.stacks import Stack

LEAST_SKIPPED = 0.1  # of the steps; fewer do not pay for a second call
LONGEST_REST = 64  # calls without skipping, after trials that keep failing
MARGIN = 0.5  # of the tolerance, which the horizon steers for; a miss costs a forward pass


class Horizon(NamedTuple):
    """What is known of one stack: the last `steps` are kept, after `rest` more calls that keep all."""

    steps: float = math.inf
    rest: int = 0
    misses: int = 0  # in a row

    def after(self, kept: int, total: int, arrived: float) -> "Horizon":
        """`arrived` is the gradient that reached the skipped steps, as a multiple of the tolerance."""
        if arrived <= 1:
            return Horizon(max(1, min(self.steps, kept + 1) * (0.97 if arrived < MARGIN else 1.05)))
        if kept < _most_kept(total):
            return Horizon(1.25 * kept + 1)
        return Horizon(kept + 1, min(2**self.misses, LONGEST_REST), self.misses + 1)


def _most_kept(steps: int) -> int:
    return steps - math.ceil(LEAST_SKIPPED * steps)


class Skipper:
    """Skips for the stacks of one layer, and counts backward cells: one row and step of one cell."""

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self.horizons: dict[int, Horizon] = {}
        self.cells = self.skipped = 0

    def run(self, key: int, stack: Stack, x: Tensor, state: Sequence[Tensor], run: Runner) -> Sequence[Tensor]:
        horizon, total = self.horizons.get(key, Horizon()), len(stack.steps)
        kept = int(min(horizon.steps, _most_kept(total)))
        self.cells += len(x) * len(stack.levels)
        if horizon.rest or not kept:
            self.horizons[key] = horizon._replace(rest=max(0, horizon.rest - 1))
            return run(stack, x, state)
        edge = kept if stack.reverse else total - kept
        early_rows = len(x) - stack.steps.starts[edge] if stack.reverse else stack.steps.starts[edge]
        cells = early_rows * len(stack.levels)
        sizes: dict[int, float] = {}

        def veto(given: Sequence[Tensor | None]) -> bool:
            reached, whole = math.hypot(*map(_size, given)), math.hypot(*sizes.values())
            sizes.clear()
            if not math.isfinite(reached + whole):
                return False
            arrived = reached / (self.tolerance * whole) if whole else math.inf
            self.horizons[key] = horizon.after(kept, total, arrived)
            self.skipped += cells * (arrived <= 1)
            return arrived <= 1

        results = run_spans(stack, x, state, [0, edge, total], [partial(recomputed, again=run, veto=veto), run])
        for index, result in enumerate(results):
            result.register_hook(partial(_note_size, sizes, index))
        return results


def _size(gradient: Tensor | None) -> float:
    return 0.0 if gradient is None else float(torch.linalg.vector_norm(gradient.detach()))


def _note_size(sizes: dict[int, float], index: int, gradient: Tensor | None) -> None:
    sizes[index] = _size(gradient)
