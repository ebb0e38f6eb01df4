"""The one training loop, which `fit` and the search's fine-tuning share."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from leanlstm.nn.train.pruning import Pruner


class Diverged(RuntimeError):
    """Training cannot go on."""


class Updater(Protocol):
    """An optimiser with its schedule."""

    @property
    def parameters(self) -> Sequence[Tensor]: ...

    @property
    def clip(self) -> float:
        """The largest norm that all gradients together may have in the next step."""

    def update(self, norm: float) -> None:
        """Takes a step. `norm` is that of the gradients before they were clipped."""


class Task(Protocol):
    """What is trained, and towards what. Its updater may be another after any call of `backward`."""

    @property
    def updater(self) -> Updater: ...

    @property
    def pruner(self) -> Pruner | None: ...

    @property
    def progress(self) -> int:
        """How far the pruner's plan will have come once the current step is over."""

    def backward(self, batch: Any) -> bool:
        """Gives the parameters their gradients. False ends the loop."""


def train_steps(task: Task, batches: Iterable[Any]) -> Iterator[None]:
    """Trains on one batch after another, and yields after each."""
    for batch in batches:
        if not task.backward(batch):
            return
        updater, pruner = task.updater, task.pruner
        if pruner is not None:
            pruner.before_update()
        if not (norm := nn.utils.clip_grad_norm_(updater.parameters, updater.clip)).isfinite():
            raise Diverged("a gradient is NaN or infinite")
        updater.update(float(norm))
        for each in updater.parameters:
            each.grad = None
        if pruner is not None:
            pruner.catch_up(task.progress)
        yield
