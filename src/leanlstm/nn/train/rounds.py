"""One round of fine-tuning, whose length the clock decides: its steps, its rate and its pruning."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from leanlstm.compress.prune import blocks_at
from leanlstm.core import Sparse
from leanlstm.nn.train.adam import Adam
from leanlstm.nn.train.pruning import Masked, Matrix, Pruner, prune_gradually
from leanlstm.nn.train.trained_maps import TrainedMap

WARM_UP_STEPS = 10
PRUNED_BY, PRUNING_TURNS = 0.6, 20  # the first is a share of a round; the rest trains the final blocks
TICKS = 1000  # in which the pruner counts a round, whose number of steps the clock decides


@dataclass
class Round:
    """A task for the training loop. `gradients` takes the next batch itself, so the loop hands it the share done."""

    updater: Adam
    pruner: Pruner
    rate: float
    gradients: Callable[[list[Tensor]], Sequence[Tensor]]
    steps: int = 0
    progress: int = 0

    def backward(self, done: float) -> bool:
        self.steps, self.progress = self.steps + 1, int(TICKS * done)
        self.updater.rate = self.rate * min(self.steps / WARM_UP_STEPS, 1) * (1 - done)
        for tensor, gradient in zip(self.updater.parameters, self.gradients(self.updater.parameters), strict=True):
            # Autograd may give one tensor twice, or an expanded or a sparse one.
            tensor.grad = gradient.to_dense().clone(memory_format=torch.contiguous_format)
        return True


def pruner_of(maps: Mapping[str, TrainedMap], densities: Mapping[str, float]) -> Pruner:
    """Sparse factors keep their blocks, unless they have a lower density to reach."""
    masked: dict[Tensor, Masked] = {}
    thinned: list[Matrix] = []
    ranges = []
    for name, trained in maps.items():
        for tensor, factor in zip(trained.tensors, trained.factors, strict=True):
            if isinstance(factor, Sparse) and tensor not in masked:
                masked[tensor] = Masked(tensor)
                matrix = Matrix(masked[tensor], np.arange(factor.outputs), np.arange(factor.inputs), factor.gates)
                matrix.keep(factor.kept)
                if (last := blocks_at(densities.get(name, 1), factor.kept.size)) < factor.kept.sum():
                    thinned.append(matrix)
                    ranges.append((factor.density, (last + 0.5) / factor.kept.size))  # the schedule rounds down
    plan = prune_gradually(lambda _: thinned, ranges, 0, PRUNED_BY, PRUNING_TURNS if thinned else 0)
    pruner = Pruner(list(masked.values()), plan, TICKS, watched=TICKS)
    pruner.catch_up(0)
    return pruner


def timed_steps(seconds: float, most: Callable[[], int]) -> Iterator[float]:
    """At least one step, and then while another fits. Gives the share of the time or of the steps that is gone."""
    start, count, done = perf_counter(), 0, 0.0
    while True:
        yield done
        count, elapsed = count + 1, perf_counter() - start
        if count >= most() or elapsed * (count + 1) / count > seconds:
            return
        done = max(elapsed / seconds, count / most())
