"""An endless supply of training batches."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

from leanlstm.adapters.errors import RecoveryError
from leanlstm.adapters.pytorch.memory import seeded


class Batches:
    """Goes through `train` again and again or, without it, through `inputs` in shuffled order with no targets.

    Attributes:
        count: the batches in one pass, once that is known.
    """

    def __init__(self, inputs: list[Any], train: Iterable[Any] | None, seed: int) -> None:
        self._inputs, self._train, self._random = inputs, train, random.Random(seed)
        self.count = len(inputs) if train is None else None
        self._current: Iterator[Any] = iter(())
        self._passes = self._taken = 0

    def take(self) -> tuple[Any, Any]:
        # A shuffling loader draws from the global generators, which are the user's.
        with seeded(self._random.getrandbits(32)):
            batch = next(self._current, _END)
            if batch is _END:
                self.count = self._taken or self.count
                self._current, self._passes, self._taken = self._start(), self._passes + 1, 0
                batch = next(self._current, _END)
        if batch is _END and self._passes == 1 and self._train is not None:
            raise ValueError("train= holds no batches: it is empty, or reads an iterator that was already exhausted")
        if batch is _END:
            raise RecoveryError("train= was exhausted after one pass; it must give its batches on every pass")
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            found = f"{len(batch)} items" if isinstance(batch, tuple | list) else f"a {type(batch).__name__}"
            raise ValueError(f"each batch of train= must be a pair (input, target), not {found}")
        self._taken += 1
        return batch[0], batch[1]

    def _start(self) -> Iterator[Any]:
        if self._train is not None:
            return iter(self._train)
        return ((sample, None) for sample in self._random.sample(self._inputs, len(self._inputs)))


_END: Any = object()
