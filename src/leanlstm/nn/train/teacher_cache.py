"""Batches with the teacher's answers. They are kept, since a small student's step takes less time than an answer."""

import random
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, Literal, NamedTuple

from torch import Tensor

from leanlstm.core.errors import RecoveryError
from leanlstm.nn.train.batches import EndlessBatches
from leanlstm.nn.train.distillation import Teacher
from leanlstm.nn.train.mixing import Mixer
from leanlstm.nn.train.sampled_softmax import SampledSoftmax
from leanlstm.pytorch.samples import leaves

TEACHER_SHARE = 0.25  # of the time; beyond that, answered batches are repeated
MIXED_SHARES = {"between": 0.6, "widely": 0.8}
MOST_REPEATS, MOST_BYTES = 3, 1 << 30  # the first is for each batch that is kept, on average in one round

Mixing = Literal["between", "widely"] | None


class AnsweredBatch(NamedTuple):
    """The target of a `mixed` one is not its label."""

    sample: Any
    teacher: Teacher | SampledSoftmax
    mixed: bool

    @property
    def nbytes(self) -> int:
        inputs = [leaf for _, leaf in leaves(self.sample) if isinstance(leaf, Tensor)]
        return sum(each.nbytes for each in inputs) + 2 * sum(each.nbytes for each in self.teacher.outputs)


class TeacherCache:
    """`answer(sample, target)` runs the teacher."""

    def __init__(
        self, batches: EndlessBatches, answer: Callable[[Any, Any], tuple[Any, Teacher | SampledSoftmax]], seed: int
    ) -> None:
        self._batches, self._answer, self._random, self._mixer = batches, answer, random.Random(seed), Mixer(seed)
        self._kept: dict[bool, list[AnsweredBatch]] = {False: [], True: []}
        self._bytes = 0
        self.begin()

    def begin(self) -> None:
        """Time in which nothing was trained earns the teacher nothing."""
        self._credit, self._clock, self._repeats = 0.0, perf_counter(), {False: 0, True: 0}

    def take(self, *, mixing: Mixing) -> AnsweredBatch:
        start, mixed = perf_counter(), mixing is not None and self._random.random() < MIXED_SHARES[mixing]
        self._credit, self._clock = self._credit + TEACHER_SHARE * (start - self._clock), start
        kept = self._kept[mixed]
        if self._credit < 0 and self._repeats[mixed] < MOST_REPEATS * len(kept):
            self._repeats[mixed] += 1
            return self._random.choice(kept)
        answered = self._new(mixing if mixed else None)
        self._credit -= perf_counter() - start
        self._keep(answered)
        return answered

    def _new(self, mixing: Mixing) -> AnsweredBatch:
        sample, target = self._batches.take()
        if mixing and (blend := self._mixer.mixed(sample, widely=mixing == "widely")) is not None:
            with suppress(RecoveryError):  # the model takes no such input
                answered = AnsweredBatch(*self._answer(blend, target), True)
                if not any(each.isnan().any() for each in answered.teacher.outputs):
                    return answered
        return AnsweredBatch(*self._answer(sample, target), False)

    def _keep(self, answered: AnsweredBatch) -> None:
        kept = self._kept[answered.mixed]
        while kept and self._bytes > MOST_BYTES:
            self._bytes -= kept.pop(0).nbytes
        kept.append(answered)
        self._bytes += answered.nbytes
