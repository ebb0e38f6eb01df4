"""Training from scratch: warm up at full rank and then train factors, or grow and prune."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from leanlstm.core.errors import refuse_class
from leanlstm.core.format.atomic import PathLike
from leanlstm.core.patterns import Patterns, listed
from leanlstm.nn.distributed.workers import joined
from leanlstm.nn.layers.conversion import on_our_kernels, trainable_copy
from leanlstm.nn.train.batches import Batches
from leanlstm.nn.train.best import Best
from leanlstm.nn.train.checkpoints import Checkpoints
from leanlstm.nn.train.decomposition import Decomposition
from leanlstm.nn.train.grow_prune import GrowPrune
from leanlstm.nn.train.identity import Identity, describe
from leanlstm.nn.train.loop import Diverged
from leanlstm.nn.train.optimizer import OptimizerFactory, Phase, ScheduleFactory
from leanlstm.nn.train.progress import Display
from leanlstm.nn.train.run import Run
from leanlstm.pytorch.patching.convert import refresh_hooked_weights

Model = TypeVar("Model", bound=nn.Module)


def fit(
    model: Model,
    train: Iterable[Any],
    loss: Callable[[Any, Any], Tensor],
    *,
    epochs: int = 10,
    score: Callable[[Model], float] | None = None,
    clip: float | None = 1.0,
    checkpoint: PathLike | None = None,
    optimizer: OptimizerFactory | None = None,
    schedule: ScheduleFactory | None = None,
    decompose: bool = True,
    grow_prune: bool | float = False,
    compress: bool | None = None,
    include: Patterns = None,
) -> Model:
    """A trained copy of `model`, in eval mode, whose LSTMs or GRUs need a third of their multiply-adds by default.

    >>> model = fit(Model(), loader, torch.nn.functional.cross_entropy, epochs=6, score=accuracy)
    >>> fast = leanlstm.accelerate(model)  # runs the factors

    Under torchrun, each worker passes its own share of the batches, and all get the same weights back.

    Args:
        model: a module that holds torch.nn.LSTMs or GRUs. Layers that have factors already keep their ranks.
        train: re-iterable (input, target) batches. An input is a tensor, a tuple (positional) or a dict (keywords).
        loss: loss(output, target), a tensor of one element.
        epochs: passes over `train`, the warm-up included.
        score: score(model), higher is better; after each epoch, it judges the last weights and their mean over
            that epoch. The best state after the warm-up is returned.
        clip: the largest norm of all gradients together; None for no limit.
        checkpoint: a file, or a folder for one. It is written after every epoch and every minute, and a call that
            finds it goes on from there, or returns its model if the job is finished. One that may be of another
            job gives a warning.
        optimizer: optimizer(parameters), called again when the weights become factors. By default AdamW.
        schedule: schedule(optimizer, steps), likewise, with that phase's steps. It returns a scheduler, which is
            stepped after every batch, or None for a constant rate.
        decompose: with False, the model is trained in the form that it has.
        grow_prune: in place of factors, remove units and blocks of weights. A number is the share of the weights to
            keep. With True, cuts go on while `score` holds; without one, a tenth is kept.
        compress: whether workers exchange gradients at low rank, or whole. By default they use four bits (more
            than eight workers, a low rank) where that saves time on their link, but never with `decompose=False`.
        include: shell-style patterns of the names of the layers to factorise or prune. By default those are the LSTMs
            or, in a model that has none, the GRUs. All other weights are trained as they are.

    Raises:
        RuntimeError: if `score` raises, a worker is lost, or training diverges. If an earlier epoch can be
            returned, divergence is only a warning.
        FormatError: if the checkpoint is damaged, or is of another job.
    """
    _check_arguments(model, loss, epochs, score, clip, optimizer, schedule, decompose)
    if not isinstance(grow_prune, bool) and not (isinstance(grow_prune, Real) and 0 < grow_prune < 1):
        raise ValueError(f"grow_prune must be True, False or the share to keep, between 0 and 1, not {grow_prune!r}")
    if compress is not None and not isinstance(compress, bool):
        raise TypeError(f"compress must be True, False or None, not {compress!r}")
    if checkpoint is not None and not (isinstance(checkpoint, str | os.PathLike) and os.fspath(checkpoint)):
        raise TypeError(f"checkpoint must be the path of a file or folder, not {checkpoint!r}")
    compress = False if compress is None and not decompose else compress
    model = trainable_copy(model)
    chosen = {"epochs": int(epochs), "decompose": decompose, "grow_prune": grow_prune, "score": score is not None}
    include = None if include is None else listed(include)
    settings = _settings(model, chosen if include is None else chosen | {"include": include})
    job = {} if checkpoint is None else describe(model, clip, loss=loss, score=score, schedule=schedule)
    plain = on_our_kernels(model, include) if not decompose and not grow_prune else nullcontext()
    cuda = any(each.is_cuda for each in model.parameters())

    with torch.inference_mode(False), torch.enable_grad(), plain, joined(cuda=cuda) as team:
        batches = Batches(train)
        team.require_alike(settings | {"clip": str(clip), "compress": compress, "checkpoint": checkpoint is not None})
        steps = int(epochs) * max(team.everyone(batches.count))
        phase = partial(Phase, model, clip=clip, optimizer=optimizer, schedule=schedule)
        best = None if score is None else Best(model, score, team)
        model.zero_grad()
        with Display(steps, quiet=not team.leads) as display:
            pruning = None
            if grow_prune:
                share = None if grow_prune is True else float(grow_prune)
                judge = None if best is None else partial(_score_in_training, model, best)
                pruning = GrowPrune(model, steps, share, judge, display.note, team, include)
            pending = (Decomposition(model, include) or None) if decompose and not grow_prune else None
            files = None
            if checkpoint is not None:
                files = Checkpoints(checkpoint, settings, Identity(job, batches, int(epochs), team), team)
            _train(
                Run(model, loss, batches, steps, phase, compress, pending, pruning, best, team, files, display), epochs
            )
    model.zero_grad()
    for module in model.modules():
        refresh_hooked_weights(module)
    return model.eval()


def _train(run: Run, epochs: int) -> None:
    run.start()
    best = run.best
    for epoch in range(run.place.epoch + 1, epochs + 1):
        start, title = time.monotonic(), f"epoch {epoch}/{epochs}"
        try:
            figures = f"loss {run.epoch(title, last=epoch == epochs):.4g}"
        except Diverged as error:
            problem = f"training diverged in epoch {epoch}: {error}"
            remedy = "check the batches for NaN, or lower the learning rate with optimizer="
            if best is None or best.source is None:
                raise RuntimeError(f"{problem}; {remedy}") from None
            warnings.warn(f"leanlstm: {problem}, so {best.source} is returned; {remedy}", stacklevel=3)
            break
        if best is not None:
            figures += f", {best.check(epoch, eligible=run.has_final_form)}"
        run.open_epoch()
        run.display.note(f"{title}: {figures}, {time.monotonic() - start:.1f} s")
    if best is not None:
        best.put_back()
        run.display.note(f"kept {best.source}, with score {best.value:.4g}")
    run.follow_leader(trained=True)


def _settings(model: nn.Module, arguments: Mapping[str, object]) -> dict[str, object]:
    """What workers must have in common, with each other and with a checkpoint."""
    forms = {
        f"parameter {name}": f"{each.dtype} {tuple(each.shape)}{'' if each.requires_grad else ', frozen'}"
        for name, each in model.named_parameters()
    }
    return forms | {name: str(value) for name, value in arguments.items()}


def _score_in_training(model: nn.Module, best: Best) -> float:
    value = best.measure("while pruning")
    model.train()
    return value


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
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise TypeError("fit exchanges the gradients itself, so pass the model without DistributedDataParallel")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
            raise ValueError(f"{name} has sparse gradients, which fit cannot clip or exchange; set sparse=False")
    if not any(each.requires_grad for each in model.parameters()):
        raise ValueError("the model has no parameter that requires a gradient")
    if isinstance(epochs, bool) or not isinstance(epochs, Integral) or epochs < 1:
        raise ValueError(f"epochs must be a whole number of at least 1, not {epochs!r}")
    if clip is not None and not (isinstance(clip, Real) and float(clip) > 0):
        raise ValueError(f"clip must be a positive number, or None for no limit, not {clip!r}")
    if not isinstance(decompose, bool):
        raise TypeError(f"decompose must be True or False, not {decompose!r}")
    refuse_class(loss)
    if not callable(loss):
        raise TypeError(f"loss must be a function of (output, target), not {type(loss).__name__}")
    for name, takes, value in [
        ("score", "model", score),
        ("optimizer", "parameters", optimizer),
        ("schedule", "optimizer, steps", schedule),
    ]:
        if value is not None and not callable(value):
            raise TypeError(f"{name}= must be a function of ({takes}), not {type(value).__name__}")
