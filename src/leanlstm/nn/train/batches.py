"""Training batches as `fit` and the search's fine-tuning read them."""

import math
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from time import monotonic
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from leanlstm.core.errors import RecoveryError
from leanlstm.nn.train.fingerprints import digest
from leanlstm.nn.train.worker_state import random_state, set_random_state
from leanlstm.pytorch.side_effects import seeded

RE_ITERABLE = "pass a list, a DataLoader, or an object whose __iter__ starts afresh"
ENDLESS = "if it has no end, give it one for each epoch, and a __len__ to spare this pass"
SILENT_SECONDS = 2.0
IGNORED = -100  # the target that PyTorch's losses leave out by default


class Batches:
    """Checks each pass over `train`. Without a length of its own, it is counted in one extra pass."""

    def __init__(self, train: Iterable[Any]) -> None:
        if isinstance(train, Iterator):
            raise TypeError(f"train is an iterator, which the first epoch would exhaust; {RE_ITERABLE}")
        if not isinstance(train, Iterable) and not hasattr(train, "__getitem__"):
            raise TypeError(f"train must hold (input, target) batches, not be a {type(train).__name__}; {RE_ITERABLE}")
        self._train, self._counted = train, False
        self.watches_first = False  # whether the data is known only by the first batch of a job
        self.first: int | None = None  # the digest of that batch
        try:
            self.count = len(train)  # type: ignore[arg-type]
        except TypeError:  # a DataLoader has the method even where its data set has no length
            self.count, self._counted = _counted(train), True
        if not self.count:
            raise ValueError("train is empty: it gave no batches")

    def facts(self) -> dict[str, Any]:
        """What can be told of the data without a pass. To read a data set may be slow, or draw random numbers."""
        train = self._train
        held: Any = train.dataset if isinstance(train, DataLoader) else train
        indexed = isinstance(train, DataLoader) and isinstance(held, Sized) and not isinstance(held, IterableDataset)
        found = None
        if type(held) in (list, tuple):
            found = sum(map(digest, held))  # the same in any order, and however workers share them out
        elif type(held) is TensorDataset:
            found = digest(held.tensors)
        self.watches_first = found is None
        examples = len(held) if indexed else None
        return {"batches": self.count, "counted": self._counted, "examples": examples, "digest": found}

    def open(self, epoch: int) -> Iterator[tuple[Any, Any]]:
        """The batches of an epoch, counted from 0."""
        for each in self._sources():
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        return self._checked(watch=self.watches_first and epoch == 0)

    def state(self) -> dict[str, Any]:
        """What decides the order of the next epoch."""
        return {"random": random_state(), "generators": [each.get_state() for each in self._generators()]}

    def reopen(
        self, epoch: int, saved: dict[str, Any], position: int, origin: dict[str, Any] | None
    ) -> Iterator[tuple[Any, Any]]:
        """The rest of an epoch that began in the `saved` state. From `origin`, the first batch is drawn again."""
        # An object of the user's may count its passes, or shuffle with a generator that we cannot see.
        # A loader does neither, but one that keeps its processes draws their seed only in its first pass.
        passes = min(epoch, self._train.persistent_workers) if isinstance(self._train, DataLoader) else epoch
        if origin is not None and epoch:
            self._set_state(origin)
            passes = max(passes, 1)
        for earlier in range(passes):
            next(self.open(earlier))
        self._set_state(saved)
        batches = self.open(epoch)
        for _ in islice(batches, position):
            pass
        return batches

    def _set_state(self, saved: dict[str, Any]) -> None:
        set_random_state(saved["random"])
        for generator, state in zip(self._generators(), saved["generators"], strict=False):
            generator.set_state(state)

    def _sources(self) -> list[Any]:
        """`train`, and the samplers within it and within each other."""
        found = [self._train]
        for each in found:
            inner = (getattr(each, name, None) for name in ("sampler", "batch_sampler"))
            found += [new for new in inner if new is not None and not any(new is old for old in found)]
        return found

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(each, "generator", None) for each in self._sources())
        return [each for each in found if isinstance(each, torch.Generator)]

    def _checked(self, *, watch: bool) -> Iterator[tuple[Any, Any]]:
        empty = True
        for batch in self._train:
            pair = as_pair(batch)
            if empty and watch:
                self.first = digest(batch)
            empty = False
            yield pair
        if empty:
            raise ValueError(f"train is exhausted: a new pass over it gave no batches; {RE_ITERABLE}")


def _counted(train: Iterable[Any]) -> int:
    count, due = 0, monotonic() + SILENT_SECONDS
    for count, _ in enumerate(train, 1):
        if monotonic() > due:
            due = math.inf
            print(
                f"leanlstm: train has no len(), so fit is counting its batches, {count:,} so far; {ENDLESS}",
                file=sys.stderr,
            )
    return count


class EndlessBatches:
    """Goes through `train` again and again or, without it, through `inputs` in shuffled order with no targets.

    Unless `train` is `labelled`, each of its batches is an input alone.

    Attributes:
        is_given: whether there is a `train`.
        count: the batches in one pass, once that is known. They are not counted beforehand, as a pass may have no end.
    """

    def __init__(self, inputs: list[Any], train: Iterable[Any] | None, seed: int, *, labelled: bool = True) -> None:
        self._inputs, self._train, self._random = inputs, train, random.Random(seed)
        self.is_given, self._labelled = train is not None, labelled
        self.count = len(inputs) if train is None else None
        self.seed, self._passes = seed, 0
        self._left: Iterator[tuple[Any, Any]] = iter(())

    def take(self) -> tuple[Any, Any]:
        # A shuffling loader draws from the global generators, which are the user's.
        with seeded(self._random.getrandbits(32)):
            if (batch := next(self._left, None)) is None:
                self._left, self._passes = self._one_pass(), self._passes + 1
                batch = next(self._left, None)
        if batch is not None:
            return batch
        if self._passes == 1 and self._train is not None:
            raise ValueError("train= holds no batches: it is empty, or reads an iterator that was already exhausted")
        raise RecoveryError("train= was exhausted after one pass; it must give its batches on every pass")

    def _one_pass(self) -> Iterator[tuple[Any, Any]]:
        if self._train is None:
            yield from ((sample, None) for sample in self._random.sample(self._inputs, len(self._inputs)))
            return
        taken = 0
        for batch in self._train:
            taken += 1
            is_wrapped = isinstance(self._train, DataLoader) and isinstance(batch, list) and len(batch) == 1
            yield as_pair(batch) if self._labelled else (batch[0] if is_wrapped else batch, None)
        self.count = taken or self.count


class BatchError(TypeError, ValueError):
    """`fit` has raised the one base and `optimize` the other, so programs may catch either."""


def as_pair(batch: Any) -> tuple[Any, Any]:
    """The input, which `samples.bind` turns into a call, and the target."""
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        size = f" of {len(batch)} items" if isinstance(batch, tuple | list) else ""
        raise BatchError(
            f"each batch of train must be a pair (input, target), not a {type(batch).__name__}{size}; group the "
            "fields in the loader's collate_fn, as in ((x, lengths), y), and the model is called with the first group"
        )
    return batch[0], batch[1]


def target_size(target: Any) -> int:
    """How many values a mean loss is taken over: those of the target's first tensor."""
    if isinstance(target, Tensor):
        return int((target != IGNORED).sum()) if target.dtype is torch.int64 else target.numel()
    inside = (
        list(target.values()) if isinstance(target, Mapping) else target if isinstance(target, tuple | list) else ()
    )
    return next((target_size(each) for each in inside if isinstance(each, Tensor | PackedSequence)), 1)
