"""The steps of one call of `fit`, the changes of form among them, and how to go on from any of them."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor, nn

from leanlstm.core import qualified
from leanlstm.nn.distributed import bandwidth
from leanlstm.nn.distributed.bandwidth import Compression
from leanlstm.nn.distributed.exchange import Exchange
from leanlstm.nn.distributed.workers import Team
from leanlstm.nn.train import serialisation, worker_state
from leanlstm.nn.train.batches import Batches, target_size
from leanlstm.nn.train.best import Best
from leanlstm.nn.train.checkpoints import Checkpoints, Saved
from leanlstm.nn.train.decomposition import Decomposition
from leanlstm.nn.train.grow_prune import GrowPrune
from leanlstm.nn.train.identity import Identity
from leanlstm.nn.train.loop import Diverged, train_steps
from leanlstm.nn.train.optimizer import Phase, trainable
from leanlstm.nn.train.plateau import Plateau
from leanlstm.nn.train.progress import Display
from leanlstm.pytorch.factored import DOWN, Factored, ranks_of, reshape
from leanlstm.pytorch.samples import bind

WARM_UP = 0.25  # the share of all steps that is taken at full rank
WATCHED_STEPS = 16  # the last of the warm-up, whose inputs and gradients guide the truncation
RUNAWAY = 1000  # an epoch has diverged if its mean loss is this many times the first batch's, or 1 if that is more


@dataclass
class Place:
    """How far a run has come, in finished epochs and steps. `position` and `losses` are within the next epoch."""

    epoch: int = 0
    done: int = 0
    position: int = 0
    losses: float = 0.0
    first_loss: float | None = None


@dataclass
class Run:
    """`steps` is what the worker with the most batches will take; the others wait for it in each epoch."""

    model: nn.Module
    loss: Callable[[Any, Any], Tensor]
    batches: Batches
    steps: int
    new_phase: Callable[..., Phase]
    compress: bool | None
    pending: Decomposition | None
    pruner: GrowPrune | None
    best: Best | None
    team: Team
    checkpoints: Checkpoints | None
    display: Display

    def start(self) -> None:
        self.place, self._switch_at = Place(), int(WARM_UP * self.steps)
        self._first_step = 0  # of the phase
        self._decomposition = self.pending
        self._plateau: Plateau | None = Plateau()
        self._origin: dict[str, Any] | None = None  # what decided the first batch, if the data is known by that
        if self.checkpoints is not None and (saved := self.checkpoints.load()) is not None:
            with self.checkpoints.reading():
                self._resume(saved, self.checkpoints.identity)
            self._announce(self.checkpoints)
            return
        self.follow_leader(trained=False)
        self._begin_phase(self._compression())
        if self.pruner is not None:
            self.pruner.catch_up(0)
        if self.batches.watches_first:
            self._origin = self.batches.state()
        self.open_epoch()

    def _announce(self, checkpoints: Checkpoints) -> None:
        path, identity = checkpoints.path, checkpoints.identity
        outcome = "its model is returned without training" if identity.finished else "training goes on from it"
        ending = f": that job is finished, so {outcome}" if identity.finished else ""
        self.display.note(f"resumed from {path}, at step {self.place.done} of {self.steps}{ending}")
        if identity.doubts:
            warnings.warn(
                f"leanlstm: {path} may be of another job, yet {outcome}: {'; '.join(identity.doubts)}. "
                "Move it away to start afresh",
                stacklevel=5,
            )

    def follow_leader(self, *, trained: bool) -> None:
        """In between, each worker has buffers of its own, and unlike CPUs round the same update differently."""
        if self.team.size == 1:
            return
        for parameter in self.model.parameters():
            if trained or not parameter.requires_grad:  # the exchange starts the others alike
                self.team.follow(parameter)
        worker_state.set_buffers(self.model, self._leaders(worker_state.buffers(self.model)), reshape=trained)

    def _leaders(self, tree: Any) -> Any:
        return serialisation.from_bytes(self.team.by_leader(lambda: serialisation.to_bytes(tree)))

    @property
    def warming_up(self) -> bool:
        return self.pending is not None

    @property
    def has_final_form(self) -> bool:
        return not self.warming_up and (self.pruner is None or self.pruner.finished)

    def open_epoch(self) -> None:
        self._order = None if self.checkpoints is None else self.batches.state()
        self._left: Iterator[Any] | None = None
        self._save()

    def epoch(self, title: str, *, last: bool) -> float:
        """Makes one pass, or the rest of it, and returns its mean loss."""
        self.model.train()
        place, left = self.place, self._left or self.batches.open(self.place.epoch)
        for _ in train_steps(self, chain(left, repeat(None))):  # a worker that has run out waits for the others
            self._finish_step()
            self.display.advance(place.done, f"{title}, warming up" if self.warming_up else title)
        assert place.first_loss is not None
        if (mean := place.losses / place.position) > RUNAWAY * max(abs(place.first_loss), 1):
            raise Diverged(f"the loss rose from {place.first_loss:.4g} to {mean:.4g}")
        if last:
            self._switch()  # still to come only if `train` gave far fewer batches than it promised
            if self.pruner is not None:
                self.pruner.finish()
        self.place = Place(place.epoch + 1, place.done, first_loss=place.first_loss)
        return mean

    @property
    def progress(self) -> int:
        return self.place.done + 1

    def backward(self, batch: Any) -> bool:
        """False if no worker had a batch left."""
        place, team = self.place, self.team
        if self.warming_up and place.done >= self._switch_at and team.sums(batch is not None)[0]:
            self._switch()
        loss = None if batch is None else self._loss_on(*batch)
        size = 0 if batch is None else 1 if team.size == 1 else target_size(batch[1])
        due = self.checkpoints is not None and self.checkpoints.due
        loss = loss if size else None  # a mean over nothing is NaN
        active, total, weighted, saves = team.sums(
            batch is not None, size, 0 if loss is None else size * loss.item(), due
        )
        if not active:
            return False
        if not abs(mean := weighted / total if total else torch.nan) < torch.inf:
            raise Diverged(f"the loss is {mean}")
        # DDP takes the plain mean of the workers, and one process would take that of all their targets.
        loss = loss if loss is None or size * team.size == total else loss * (size * team.size / total)
        self.updater.backward(loss)
        if self._watcher is not None:
            self._watcher.note_gradients()
        self._outcome = mean, saves
        return True

    def _finish_step(self) -> None:
        place, (mean, saves) = self.place, self._outcome
        if self.warming_up and self._plateau is not None:
            self._plateau.note(mean, place.done, self._switch_at)
        place.done, place.position, place.losses = place.done + 1, place.position + 1, place.losses + mean
        place.first_loss = mean if place.first_loss is None else place.first_loss
        if self.best is not None and self.has_final_form:
            self.best.note_step()
        if saves:
            self._save()

    @property
    def _watcher(self) -> Decomposition | None:
        return self.pending if self.place.done >= self._switch_at - WATCHED_STEPS else None

    def _loss_on(self, inputs: Any, target: Any) -> Tensor:
        with nullcontext() if self._watcher is None else self._watcher.watching():
            output = bind(self.model, inputs)()
        loss = self.loss(output, target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"one of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"loss(output, target) must return a tensor of one element, not {found}")
        if not loss.requires_grad:
            raise ValueError("the loss does not depend on any trainable parameter; is the output detached?")
        return loss

    def _switch(self) -> None:
        if self.pending is not None:
            warm_up = self.updater
            if warm_up.exchange is not None and warm_up.exchange.compression.least_rate is not None:
                self._plateau = None  # a low rank holds the loss up too, and a slower pace would not mend that
            self.display.note(self.pending.apply(self.team, settled=self._has_settled))
            self.pending, self._first_step = None, self._switch_at
            self._begin_phase(self._compression())
            if self._has_settled:
                self.updater.keep_moments(warm_up)

    @property
    def _has_settled(self) -> bool:
        return self._plateau is not None and self._plateau.reached

    def _begin_phase(self, compression: Compression) -> None:
        exchange = None if self.team.size == 1 else Exchange(trainable(self.model), self.team, compression)
        steps = max(self._switch_at, 1) if self.warming_up else self.steps - self._first_step
        self.updater = self.new_phase(steps, last=not self.warming_up, exchange=exchange, **self._pace())

    def _pace(self) -> dict[str, Any]:
        """A loss that has settled is held up by the rate's noise, and plain factors would add to that.

        One that still falls fast can bear them, and a model that is about to overfit gains from their noise.
        """
        if self.warming_up or self._decomposition is None or not self._has_settled:
            return {}
        self.display.note("the loss has settled, so the factors go on at the pace of the matrices")
        return {"settled": True, "factors": self._decomposition.factors()}

    def _compression(self) -> Compression:
        if self.team.size == 1 or self.compress is not None:
            return Compression(bandwidth.LEAST_RATE if self.compress else None)
        chosen = self._costs.choice(trainable(self.model), self.team.size)
        self.display.note(f"{self._costs}: gradients are sent {chosen}")
        return chosen

    @cached_property
    def _costs(self) -> bandwidth.Costs:
        return bandwidth.measure(self.team, trainable(self.model)[0].device)

    def _layers(self) -> dict[str, Factored]:
        return {name: each for name, each in self.model.named_modules() if isinstance(each, Factored)}

    def _save(self) -> None:
        if self.checkpoints is None:
            return
        exchange = self.updater.exchange
        shared = {
            "place": asdict(self.place),
            "steps": self.steps,
            "switched": not self.warming_up,
            "plateau": self._plateau and asdict(self._plateau),
            "factored": {name: list(ranks_of(layer)) for name, layer in self._layers().items()},
            "parameters": dict(self.model.named_parameters()),
            "optimizer": self.updater.state(),
            "compress": (self.compress, *(exchange.compression if exchange else Compression())),
            "best": self.best and self.best.state(),
            "pruning": self.pruner and self.pruner.state(),
        }
        own = {
            "model": worker_state.model_state(self.model),
            "random": worker_state.random_state(),
            "order": self._order,
            "first": self._origin and {"order": self._origin, "digest": self.batches.first},
            "grams": self.pending.grams if self.pending else {},
            "pulls": self.pending.pulls if self.pending else {},
            "exchange": exchange and exchange.state(),
        }
        self.checkpoints.save(shared, own)

    def _resume(self, saved: Saved, identity: Identity) -> None:
        shared, own = saved.shared, saved.workers[self.team.rank % len(saved.workers)]
        if self.team.size > len(saved.workers):
            self._keep_own_seeds(own, is_new=self.team.rank >= len(saved.workers))
        place = self.place = Place(**shared["place"])
        counts = place.epoch, place.done, place.position
        if not all(type(count) is int and count >= 0 for count in counts) or place.epoch > self.steps:
            raise ValueError(f"it is damaged: it stands at {place}")
        identity.compare(saved.job, shared, len(saved.workers))
        # Another number of workers makes an epoch longer or shorter. The share that is done stays.
        stretch = self.steps / shared["steps"]
        position = round(place.position * stretch)
        place.losses *= position / (place.position or 1)
        place.done, place.position = round(place.done * stretch), position
        # There is none after a warm-up at low rank, or from an older release, whose job ends as it would have there.
        self._plateau = Plateau(**shared["plateau"]) if shared.get("plateau") else None
        if self.pending is not None and shared["switched"]:
            self.pending, self._first_step = None, self._switch_at
            for name, layer in self._layers().items():
                for matrix in shared["factored"][name]:
                    reshape(layer, matrix, len(shared["parameters"][qualified(name, matrix + DOWN)]))
        if self.pending is not None:
            self.pending.grams, self.pending.pulls = own["grams"], own.get("pulls", {})
        if self.pruner is not None:
            self.pruner.resume(shared["pruning"], place.done)
        for name, parameter in self.model.named_parameters():
            if (values := shared["parameters"][name]).shape != parameter.shape:
                raise ValueError(f"its {name} has shape {tuple(values.shape)}, not {tuple(parameter.shape)}")
            parameter.detach().copy_(values)
        if self.best is not None:
            self.best.resume(shared["best"])
        self._resume_phase(saved)
        identity.compare_optimizers(shared["optimizer"]["first_groups"], self.updater.first_groups)
        worker_state.set_model_state(self.model, own["model"])
        self._order = own["order"]
        first = own.get("first") if self.batches.watches_first else None
        self._origin = first and first["order"]
        self._left = self.batches.reopen(place.epoch, self._order, position, self._origin)
        worker_state.set_random_state(own["random"])
        other = first is not None and first["digest"] not in (None, self.batches.first)
        if len(saved.workers) == self.team.size and self.team.sums(other)[0]:
            identity.doubts.append(
                "the first batch differs, so train has other data or an order that cannot be repeated"
            )

    def _keep_own_seeds(self, twin: dict[str, Any], *, is_new: bool) -> None:
        """A new worker goes on from an old one's state, but not in generators that the script seeds apart."""
        mine = self.batches.state()
        leaders = self._leaders(mine)
        for key, state in mine["random"].items():
            if is_new and not serialisation.equal(state, leaders["random"][key]):
                twin["random"][key] = twin["order"]["random"][key] = state
        if is_new and not serialisation.equal(mine["generators"], leaders["generators"]):
            twin["order"]["generators"] = mine["generators"]

    def _resume_phase(self, saved: Saved) -> None:
        asked, *fields = saved.shared["compress"]
        old, alike = Compression(*fields), len(saved.workers) == self.team.size
        self._begin_phase(old if alike and asked == self.compress else self._compression())
        taken = max(0, self.place.done - self._first_step)
        self.updater.resume(saved.shared["optimizer"], taken, same_length=saved.shared["steps"] == self.steps)
        exchange, states = self.updater.exchange, [worker["exchange"] for worker in saved.workers]
        if (
            exchange is None
            or Compression() in (old, exchange.compression)
            or old.rounded != exchange.compression.rounded
        ):
            return
        state = states[self.team.rank % len(states)]
        if not alike:  # only the mean of the residuals ever reaches the weights
            state["residuals"] = {
                key: sum(s["residuals"][key] for s in states) / len(states) for key in state["residuals"]
            }
        exchange.resume(state if exchange.compression == old else state | {"p": {}, "q": {}})
