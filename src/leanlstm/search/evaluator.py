"""Runs candidates on the user's samples, and measures how far they are from the original."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from operator import truediv
from typing import cast

import numpy as np

from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.search import samples
from leanlstm.search.clock import Clock, OutOfTimeError
from leanlstm.search.comparison import Comparison
from leanlstm.search.errors import error_between
from leanlstm.search.hosts.deadline import HostWithDeadline
from leanlstm.search.hosts.protocol import Host
from leanlstm.search.job import Job
from leanlstm.search.judge import REQUEST, VARIED_LIMIT, Judge, Trial
from leanlstm.search.sites import Selection
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.variations import EXTREMES, Variations, share_of

CALLS_TO_VARY = 10  # about what it takes to find the axis of time
FEW, FEW_SECONDS = 4, 0.3  # samples for a quick look


class ScoreError(ValueError):
    """The user's `score` raised, or gave no number."""


class Evaluator:
    """Making one runs the original model, so it raises for anything wrong with the model or the samples.

    Attributes:
        host: it refuses what would not end in time.
        untimed: the same without that, for inputs whose time says nothing of the samples'.
        captured: what reached each part during the request.
        beyond: the request and the variations of the held-back samples, by what they are.
        reads_logits: whether the model's output is known to go through a softmax.
    """

    def __init__(self, host: Host, job: Job, clock: Clock) -> None:
        self.untimed, self.job, self._clock, self.judge = host, job, clock, Judge(job)
        self._given, request = samples.read(host, job, clock.allowance("reading"))
        self.host = host = cast(Host, HostWithDeadline(host, clock))
        self.captured = host.first_call(request)
        if not any(self.captured[name] for name in host.parts):
            raise ValueError(
                "the request reaches none of the recurrent layers; pass call= if the way in is not forward"
            )
        self.samples = samples.divide(host, self._given, request, job.seed)
        lead_in, seconds = self.samples.calibration if host.remembers else (), clock.allowance("holding back")
        self.held_back = Comparison(host, self.samples.held_back, seconds, job.error, lead_in=lead_in)
        self.original_seconds = list(self.held_back.seconds)
        self.beyond: dict[str, Comparison] = {}
        self.reads_logits = False
        self._variations: Variations | None = None
        self._original_answers: Sequence[Array] = ()
        if job.score is None or job.request is not None:  # a score speaks for the samples
            self._check_also(REQUEST, Comparison(host, [request], 0, job.error))

    def try_original(self) -> None:
        """Shows a mistake in the user's measures before any search."""
        job = self.job
        if not all(each.samples for each in (self.held_back, *self.beyond.values())):
            raise OutOfTimeError
        if (score := self.score("the original model")) is not None and not math.isfinite(score):
            raise ScoreError(f"score returned {score} for the original model; it must be finite")
        self.judge.original_score, self._original_answers = score, self.host.answers
        if job.score is None and job.error is None and not self.held_back.has_outputs:
            raise ValueError("the model returns no tensor, array, number or text to compare; pass error= or score=")
        if job.error is not None and not math.isfinite(self.held_back.error(1).value):
            raise ValueError("error returned NaN or infinity for the original model's own outputs")

    def vary_samples(self, parts: Mapping[str, Part]) -> None:
        """From here on, checks cover variations of the samples too. `parts` are the originals."""
        clock, seconds = self._clock, self._clock.allowance("variations")
        with suppress(OutOfTimeError), clock.stage("varying"):
            self.host.use(parts)
            with clock.step("varying", guess=CALLS_TO_VARY * max(self.held_back.seconds)):
                self._variations = Variations(self.untimed, self._given, seconds)
            for name, varied in (found := self._variations.of(self.held_back.samples)).items():
                with suppress(Exception), clock.step("variation"):  # the model may refuse it, or `error` may
                    self.host.use(parts)
                    comparison = Comparison(self.untimed, varied, seconds * share_of(name, found), self.job.error)
                    if self._has_an_answer(comparison):
                        self._check_also(name, comparison)

    def varied_calibration(self) -> dict[str, Iterable[object]]:
        """The other samples, varied in the ways that the check has."""
        given = self.samples.calibration
        found = self._variations.of(given) if self._variations is not None and given else {}
        return {name: each for name, each in found.items() if name in self.beyond}

    def check(self, sized: SizedModel, selection: Selection, trained: Mapping[str, Part] | None = None) -> Trial:
        """Of `sized` in those forms, as they are fitted or else as they were `trained`. The judge keeps the trial."""
        judge, held_back = self.judge, self.held_back
        with self._clock.timing("check"):
            parts = sized.fitter.parts(selection) if trained is None else trained
            self.host.use_as_result(parts)
            error = held_back.error()
            pace = statistics.median(map(truediv, held_back.seconds, self.original_seconds))
            was_trained = trained is not None or (sized.trained and selection == sized.exact)
            score = self.score("a candidate")
            trial = Trial(sized, selection, parts, error, score, was_trained, pace, self.scored_error())
            for name, comparison in () if judge.over_budget(trial) else self.beyond.items():
                if not trial.is_lossless:
                    _, trial.beyond[name], bound, _ = comparison.error()
                    trial.varied_bound = max(trial.varied_bound, 0.0 if name == REQUEST else bound)
                elif name == REQUEST:  # on the variations it is the reference
                    trial.beyond[name] = comparison.error().value
        judge.trials.append(trial)
        if judge.over_budget(trial):
            trial.parts = {}  # it can never be returned
        return trial

    def score(self, subject: str) -> float | None:
        """Of the working model."""
        if self.job.score is None:
            return None
        try:
            value = self.host.evaluate(self.job.score)
        except OutOfTimeError:
            raise
        except Exception as error:
            raise ScoreError(f"score raised {type(error).__name__} on {subject}: {error}") from error
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise ScoreError(f"score must return one number, but gave {value!r:.80} for {subject}") from None

    def scored_error(self) -> float | None:
        """Of the model that was just scored."""
        answers, original = self.host.answers, self._original_answers
        if not answers or [each.shape for each in answers] != [each.shape for each in original]:
            return None
        seen = root_probabilities if self.reads_logits else np.asarray
        pair = ([{"": np.concatenate([seen(rows).ravel() for rows in each])}] for each in (original, answers))
        return error_between(*pair)

    def distance(self, parts: Mapping[str, Part], seconds: float) -> Callable[[], float]:
        """A measure of the working model's distance from `parts`, which takes about `seconds`."""
        self.host.use(parts)
        limits = [(1.0, usual := self._comparison(seconds))]
        # All would take too long. Between the extremes, only those take part that have turned a plan down.
        others = self.varied_calibration() | {REQUEST: [self.samples.request]}
        for name in others.keys() & {*EXTREMES, *map(self.judge.over_budget, self.judge.trials)}:
            comparison = Comparison(self.untimed, others[name], seconds, usual.measure)
            comparison.magnified = self.held_back.magnified
            limits.append((1.0 if name == REQUEST else VARIED_LIMIT, comparison))
        return lambda: max(comparison.distance() / limit**2 for limit, comparison in limits)

    @cached_property
    def few(self) -> Comparison:
        """With the original, on a few samples."""
        self.host.use({})
        return self._comparison(FEW_SECONDS, None if self.host.remembers else FEW)

    def plain_error(self, parts: Mapping[str, Part]) -> float:
        """Of those parts on a few samples, whatever measure the user chose."""
        few = self.few
        self.host.use(parts)
        return few.error().guarded

    def _comparison(self, seconds: float, most: int | None = None) -> Comparison:
        """With what the host is running, on samples that are not held back, by the plain measure where there is one."""
        chosen = (self.samples.calibration or self.samples.held_back)[:most]
        comparison = Comparison(self.host, chosen, seconds)
        if not comparison.has_outputs and self.job.error is not None:
            comparison = Comparison(self.host, chosen, seconds, self.job.error)
        if not comparison.samples:
            raise OutOfTimeError
        comparison.magnified = self.held_back.magnified
        return comparison

    def _has_an_answer(self, varied: Comparison) -> bool:
        """Float32 in the engine stands in for the original, being faster. Where the two disagree, the model overflows
        or is chaotic. Without the time to see that, it is taken to be neither."""
        host, usual = self.host, self.held_back
        if not self._clock.fits(
            2 * usual.seconds[0] * host.size(varied.samples[0]) / (host.size(usual.samples[0]) or 1)
        ):
            return True
        host.use({})
        return varied.error(1).value <= self.job.max_error

    def _check_also(self, name: str, comparison: Comparison) -> None:
        comparison.magnified, self.beyond[name] = self.held_back.magnified, comparison
        self.judge.fainter[name] = 1 if self.job.error else max(self.held_back.size / (comparison.size or math.inf), 1)


def root_probabilities(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        roots = np.exp((logits - logits.max(axis=-1, keepdims=True)) / 2)
        return roots / np.linalg.norm(roots, axis=-1, keepdims=True)
