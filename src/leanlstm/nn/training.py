"""Training from scratch: warm up at full rank and then train factors, or grow and prune."""

import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from numbers import Integral, Real
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from leanlstm.adapters.pytorch.convert import refresh_hooked_weights
from leanlstm.nn.batches import Batches, call
from leanlstm.nn.best import Best
from leanlstm.nn.conversion import trainable_copy
from leanlstm.nn.decomposition import Decomposition
from leanlstm.nn.grow_prune import GrowPrune
from leanlstm.nn.progress import Display
from leanlstm.nn.stepping import Diverged, OptimizerFactory, Phase, ScheduleFactory

Model = TypeVar("Model", bound=nn.Module)

WARM_UP = 0.25  # the share of all steps that is taken at full rank
WATCHED_STEPS = 16  # the last of the warm-up, whose inputs guide the truncation
RUNAWAY = 1000  # an epoch has diverged if its mean loss is this many times the first batch's, or 1 if that is more


def fit(
    model: Model,
    train: Iterable[Any],
    loss: Callable[[Any, Any], Tensor],
    *,
    epochs: int = 10,
    score: Callable[[Model], float] | None = None,
    clip: float | None = 1.0,
    optimizer: OptimizerFactory | None = None,
    schedule: ScheduleFactory | None = None,
    decompose: bool = True,
    grow_prune: bool | float = False,
) -> Model:
    """A trained copy of `model`, in eval mode, whose LSTMs by default need at most a third of their multiply-adds.

    >>> model = fit(Model(), loader, torch.nn.functional.cross_entropy, epochs=6, score=accuracy)
    >>> fast = leanlstm.accelerate(model)  # runs the factors

    Args:
        model: a module that holds torch.nn.LSTMs. Layers that have factors already keep their ranks.
        train: re-iterable (input, target) batches. An input is a tensor, a tuple (positional) or a dict (keywords).
        loss: loss(output, target), a tensor of one element.
        epochs: passes over `train`, the warm-up included.
        score: score(model), higher is better; after each epoch, it judges the last weights and their mean over
            that epoch. The best state after the warm-up is returned.
        clip: the largest norm of all gradients together; None for no limit.
        optimizer: optimizer(parameters), called again when the weights become factors. By default AdamW.
        schedule: schedule(optimizer, steps), likewise, with that phase's steps. It returns a scheduler, which is
            stepped after every batch, or None for a constant rate.
        decompose: with False, the model is trained in the form that it has.
        grow_prune: in place of factors, remove units and blocks of weights. A number is the share of the weights to
            keep. With True, cuts go on while `score` holds; without one, a tenth is kept.

    Raises:
        RuntimeError: if `score` raises, or training diverges. If an earlier epoch can be returned, divergence is
            only a warning.
    """
    _check_arguments(model, loss, epochs, score, clip, optimizer, schedule, decompose)
    if not isinstance(grow_prune, bool) and not (isinstance(grow_prune, Real) and 0 < grow_prune < 1):
        raise ValueError(f"grow_prune must be True, False or the share to keep, between 0 and 1, not {grow_prune!r}")
    batches = Batches(train)
    model = trainable_copy(model)
    steps = int(epochs) * batches.count
    phase = partial(Phase, model, clip=clip, optimizer=optimizer, schedule=schedule)
    best = None if score is None else Best(model, score)

    with torch.inference_mode(False), torch.enable_grad(), Display(steps) as display:
        model.zero_grad()
        pruning = None
        if grow_prune:
            share = None if grow_prune is True else float(grow_prune)
            judge = None if best is None else partial(_score_in_training, model, best)
            pruning = GrowPrune(model, steps, share, judge, display.note)
        decomposition = Decomposition(model) if decompose and not grow_prune else None
        run = Run(model, loss, steps, phase, decomposition, pruning, best, display)
        for epoch in range(1, epochs + 1):
            start, title = time.monotonic(), f"epoch {epoch}/{epochs}"
            try:
                figures = f"loss {run.epoch(batches, title, last=epoch == epochs):.4g}"
            except Diverged as error:
                problem = f"training diverged in epoch {epoch}: {error}"
                remedy = "check the batches for NaN, or lower the learning rate with optimizer="
                if best is None or best.source is None:
                    raise RuntimeError(f"{problem}; {remedy}") from None
                warnings.warn(f"leanlstm: {problem}, so {best.source} is returned; {remedy}", stacklevel=2)
                break
            if best is not None:
                figures += f", {best.check(epoch, eligible=run.has_final_form)}"
            display.note(f"{title}: {figures}, {time.monotonic() - start:.1f} s")
        if best is not None:
            best.put_back()
            display.note(f"kept {best.source}, with score {best.value:.4g}")
    model.zero_grad()
    for module in model.modules():
        refresh_hooked_weights(module)
    return model.eval()


def _score_in_training(model: nn.Module, best: Best) -> float:
    value = best.measure("while pruning")
    model.train()
    return value


class Run:
    """The steps of one call of `fit`, and the changes of form among them."""

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor],
        steps: int,
        phase: Callable[..., Phase],
        decomposition: Decomposition | None,
        pruning: GrowPrune | None,
        best: Best | None,
        display: Display,
    ) -> None:
        self._model, self._loss, self._steps, self._new_phase, self._display = model, loss, steps, phase, display
        self._pending, self._pruning, self._best = decomposition or None, pruning, best
        self._switch_at = int(WARM_UP * steps)
        self._done = 0
        self._first_loss: float | None = None
        self._phase = phase(max(self._switch_at, 1), last=False) if self.warming_up else phase(steps, last=True)

    @property
    def warming_up(self) -> bool:
        return self._pending is not None

    @property
    def has_final_form(self) -> bool:
        return not self.warming_up and (self._pruning is None or self._pruning.finished)

    def epoch(self, batches: Batches, title: str, *, last: bool) -> float:
        """Makes one pass, and returns its mean loss."""
        self._model.train()
        losses = []
        for inputs, target in batches:
            if self._done >= self._switch_at:
                self._switch()
            losses.append(self._step(inputs, target))
            self._display.advance(f"{title}, warming up" if self.warming_up else title)
        if self._first_loss is None:
            self._first_loss = losses[0]
        if (mean := fmean(losses)) > RUNAWAY * max(abs(self._first_loss), 1):
            raise Diverged(f"the loss rose from {self._first_loss:.4g} to {mean:.4g}")
        if last:
            self._switch()  # still to come only if `train` gave far fewer batches than it promised
            if self._pruning is not None:
                self._pruning.finish()
        return mean

    def _step(self, inputs: Any, target: Any) -> float:
        watcher = self._pending if self._done >= self._switch_at - WATCHED_STEPS else None
        with nullcontext() if watcher is None else watcher.watching():
            output = call(self._model, inputs)
        loss = self._loss(output, target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"one of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"loss(output, target) must return a tensor of one element, not {found}")
        if not loss.requires_grad:
            raise ValueError("the loss does not depend on any trainable parameter; is the output detached?")
        self._phase.step(loss, None if self._pruning is None else self._pruning.before_update)
        if self._pruning is not None:
            self._pruning.after_update()
        self._done += 1
        if self._best is not None and self.has_final_form:
            self._best.note_step()
        return loss.item()

    def _switch(self) -> None:
        if self._pending is not None:
            self._display.note(self._pending.apply())
            self._pending = None
            self._phase = self._new_phase(self._steps - self._switch_at, last=True)


def _check_arguments(
    model: object,
    loss: object,
    epochs: object,
    score: object,
    clip: object,
    optimizer: object,
    schedule: object,
    decompose: object,
) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    if not any(each.requires_grad for each in model.parameters()):
        raise ValueError("the model has no parameter that requires a gradient")
    if isinstance(epochs, bool) or not isinstance(epochs, Integral) or epochs < 1:
        raise ValueError(f"epochs must be a whole number of at least 1, not {epochs!r}")
    if clip is not None and not (isinstance(clip, Real) and float(clip) > 0):
        raise ValueError(f"clip must be a positive number, or None for no limit, not {clip!r}")
    if not isinstance(decompose, bool):
        raise TypeError(f"decompose must be True or False, not {decompose!r}")
    if not callable(loss):
        raise TypeError(f"loss must be a function of (output, target), not {type(loss).__name__}")
    for name, takes, value in [
        ("score", "model", score),
        ("optimizer", "parameters", optimizer),
        ("schedule", "optimizer, steps", schedule),
    ]:
        if value is not None and not callable(value):
            raise TypeError(f"{name}= must be a function of ({takes}), not {type(value).__name__}")
