"""Checks whole models on data that nothing was fitted to, and says which keep to the budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.search.basis import Basis
from leanlstm.search.comparison import Comparison, Error
from leanlstm.search.host import Host
from leanlstm.search.job import Job
from leanlstm.search.sites import Selection

LEAST_ERROR_MARGIN = 0.1  # held-back samples are closer kin to the calibration's than later inputs will be
SCORE_MARGIN = (0.2, 0.5)  # the least and the most of max_drop that is kept back for the score's noise
NEIGHBOURHOOD = 2.0  # trials whose errors are within this factor of each other tell of each other's score


class ScoreError(ValueError):
    """The user's `score` raised, or gave no number."""


@dataclass(eq=False)
class Trial:
    """One checked model."""

    basis: Basis
    selection: Selection
    parts: Mapping[str, Part]
    error: Error
    score: float | None
    was_trained: bool  # in this very form

    @property
    def recovered(self) -> bool:
        return self.was_trained or self.basis.trained

    @property
    def seconds(self) -> float:
        """What a request is expected to take."""
        return self.basis.seconds(self.selection)


class Judge:
    """Make it while the host runs the original."""

    def __init__(self, host: Host, job: Job, held_back: Comparison) -> None:
        self._host, self._job, self.held_back = host, job, held_back
        self.trials: list[Trial] = []
        self.original_score = self._score("the original model")
        if self.original_score is not None and not math.isfinite(self.original_score):
            raise ScoreError(f"score returned {self.original_score} for the original model; it must be finite")
        if job.score is None and job.error is None and not held_back.has_floats:
            raise ValueError("the model has no floating-point output to compare; pass error= or score=")
        if job.error is not None and not math.isfinite(held_back.error().value):
            raise ValueError("error returned NaN or infinity for the original model's own outputs")

    def check(self, basis: Basis, selection: Selection, parts: Mapping[str, Part], *, trained: bool) -> Trial:
        self._host.use(parts)
        trial = Trial(basis, selection, parts, self.held_back.error(), self._score("a candidate"), trained)
        self.trials.append(trial)
        if not self.within_budget(trial):
            trial.parts = {}  # it can never be returned
        return trial

    def within_budget(self, trial: Trial) -> bool:
        """Without any margin."""
        if self.original_score is None or trial.score is None:
            return trial.error.value <= self._job.max_error
        return math.isfinite(trial.score) and trial.score >= self.original_score - self._job.max_drop

    def passes(self, trial: Trial, *, error_share: float = 1) -> bool:
        """Whether it is likely to keep to the budget on new data too. Later trials can change the answer."""
        if not self.within_budget(trial):
            return False
        lossless = not trial.basis.narrowed and all(choice.is_lossless for choice in trial.selection.values())
        if self._job.plan is not None or lossless:
            return True  # the margins are for having picked the best of many
        if trial.score is None:
            error, spread = trial.error
            return error + max(2 * spread, LEAST_ERROR_MARGIN * error) <= error_share * self._job.max_error
        return self._likely_drop(trial) <= self._job.max_drop

    def _likely_drop(self, trial: Trial) -> float:
        """A score on a small set is noisy, and a search picks the lucky ones. The distance from the original is not,
        and the true drop can only rise with it. So a trial is pooled with those that contradict that."""
        error = trial.error.value
        near = [
            other
            for other in self.trials
            if other.was_trained == trial.was_trained and math.isfinite(self._drop(other))
            if trial.was_trained or other.basis is trial.basis
            if other is trial or 0 < error / NEIGHBOURHOOD <= other.error.value <= error * NEIGHBOURHOOD < math.inf
        ]
        near.sort(key=lambda each: each.error.value)
        drops = np.array([self._drop(each) for each in near])
        trend, own = rising_fit(drops), near.index(trial)
        noise = np.linalg.norm(drops - trend) / math.sqrt(len(near) * np.sum(trend == trend[own]))
        least, most = (share * self._job.max_drop for share in SCORE_MARGIN)
        return float(max(drops[own], trend[own]) + np.clip(noise, least, most))

    def _drop(self, trial: Trial) -> float:
        assert self.original_score is not None
        assert trial.score is not None
        return self.original_score - trial.score

    def _score(self, subject: str) -> float | None:
        if self._job.score is None:
            return None
        try:
            value = self._host.evaluate(self._job.score)
        except Exception as error:
            raise ScoreError(f"score raised {type(error).__name__} on {subject}: {error}") from error
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise ScoreError(f"score must return one number, but gave {value!r:.80} for {subject}") from None


def rising_fit(values: Array) -> Array:
    """The nearest sequence that never falls: neighbours that are out of order share their mean."""
    pools: list[list[float]] = []
    for value in values:
        pools.append([value])
        while len(pools) > 1 and np.mean(pools[-2]) > np.mean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return np.concatenate([np.full(len(pool), np.mean(pool)) for pool in pools])
