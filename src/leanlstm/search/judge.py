"""The one rule of acceptance: a model passes if, with a margin for chance, it uses no more than all of each budget."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.search.errors import MOST_MARGIN, Error
from leanlstm.search.job import Job
from leanlstm.search.sites import Selection
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.variations import SILENT

SCORE_MARGIN = (0.2, 0.5)  # the least and the most of max_drop that is kept back for the score's noise
INCREDIBLE = 40  # budgets; where a distance implies such a drop, a better score is put to luck entirely
NEIGHBOURHOOD = 2.0  # trials whose errors are within this factor of each other tell of each other's score
VARIED_LIMIT = 1.5  # budgets. Two are promised, and the rest is the margin for samples that are few
# With a score, times the held-back error. The score vouches for inputs on which the model errs as it does on those.
SCORED_REQUEST_LIMIT = 5.0
ERROR, SCORE, REQUEST = "error", "score", "the request"


@dataclass(eq=False)
class Trial:
    """One checked model. `pace` is its time on the held-back samples as a share of the original's, taken roughly.

    `scored_error` is its relative error on the inputs that the user's score gave it, if the host could see those.
    For logits it is Hellinger's distance, since the score takes no notice of those that are far behind.
    `beyond` has its errors on the request and on variations of the samples, if it got that far.
    `varied_bound` is the largest on those variations, with its margin for chance.
    """

    sized: SizedModel
    selection: Selection
    parts: Mapping[str, Part]
    error: Error
    score: float | None
    was_trained: bool  # in this very form
    pace: float = 1.0
    scored_error: float | None = None
    beyond: dict[str, float] = field(default_factory=dict)
    varied_bound: float = 0.0

    @property
    def distance(self) -> float:
        """From the original, on the most inputs that it was not trained on."""
        return self.error.value if self.scored_error is None else self.scored_error

    @property
    def is_lossless(self) -> bool:
        return not self.recovered and not self.sized.is_resized and all(c.is_lossless for c in self.selection.values())

    @property
    def only_rounds(self) -> bool:
        """Whether it keeps every weight, in whatever precision."""
        drops = any(choice.rank is not None or choice.prunes for choice in self.selection.values())
        return not (drops or self.recovered or self.sized.is_resized)

    @property
    def error_bound(self) -> float:
        """What its error is unlikely to exceed on other inputs.

        Rounding harms all inputs alike. What is fitted harms most the rare ones that are unlike the samples, which a
        few samples seldom hold. So that takes the margin twice.
        """
        _, guarded, bound, _ = self.error
        if self.only_rounds or not 0 < guarded < bound:
            return bound
        return max(bound, guarded * min((bound / guarded) ** 2, MOST_MARGIN))

    @property
    def recovered(self) -> bool:
        return self.was_trained or self.sized.trained

    @property
    def seconds(self) -> float:
        """What a request is expected to take."""
        return self.sized.seconds(self.selection)


class Judge:
    """
    Attributes:
        trials: all that were checked. Each tells of its neighbours, so a later one can overturn a verdict.
        planned: those of the user's own plan.
        holds_error: whether `max_error` applies: without a score, or beside one that sees nothing.
        blind: the maps whose loss the check does not notice.
        fainter: for the request and each variation, how many times smaller than usual the outputs are, if at all.
        drop_per_square: for a model of real values, the drop in score that the square of its distance implies.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self.trials: list[Trial] = []
        self.planned: list[Trial] = []
        self.holds_error = job.score is None
        self.blind: set[str] = set()
        self.fainter: dict[str, float] = {}
        self.original_score: float | None = None
        self.drop_per_square = 0.0

    def passes(self, trial: Trial, error_share: float = 1) -> bool:
        return self.excess(trial, error_share) <= 1

    def excess(self, trial: Trial, error_share: float = 1) -> float:
        """The most of any budget that it is likely to use on new data, if it may have that share of `max_error`."""
        if self._job.plan is not None or trial.is_lossless:  # the margins are for having picked the best of many
            return max(self.used(trial).values())
        if self.unseen_changes(trial):
            return math.inf
        if self.holds_error:
            likely = _share(trial.error_bound, error_share * self._job.max_error) ** 2
            if self._job.error is not None:  # the worst of a few samples is often far below the worst of many
                likely = max(likely, _share(trial.varied_bound, self._job.max_error) ** 2)
        else:
            likely = _share(self._likely_drop(trial), self._job.max_drop)
        return max(likely, *self.used(trial).values())

    def harm(self, trial: Trial) -> float:
        """What training should lower. A score is too noisy to show that, so the squared distance stands in for it.

        It is 0 for a student of the labels, whose distance says nothing: no round of it counts as a setback or a stall.
        """
        return 0.0 if trial.sized.by_labels else trial.distance * trial.distance

    def used(self, trial: Trial) -> dict[str, float]:
        """The share of each budget, as measured. Errors are squared: they then add up, and go with a score's drop."""
        errors = {name: (error, self.limit(trial, name)) for name, error in trial.beyond.items()}
        if self.holds_error:
            errors[ERROR] = trial.error.value if trial.is_lossless else trial.error.guarded, self._job.max_error
        shares = {name: _share(*pair) ** 2 for name, pair in errors.items()}
        return shares | ({} if trial.score is None else {SCORE: _share(self.drop(trial), self._job.max_drop)})

    def over_budget(self, trial: Trial) -> str | None:
        """The budget that it exceeds the most, without any margin."""
        name, share = max(self.used(trial).items(), key=lambda item: item[1])
        return name if share > 1 else None

    def limit(self, trial: Trial, name: str) -> float:
        """For its error on the request or on a variation."""
        # An output that all but vanishes, for silence or as one logit near zero, is held relative to the usual ones.
        max_error, fainter = self._job.max_error, self.fainter[name]
        if not self.holds_error:
            return max(max_error, SCORED_REQUEST_LIMIT * fainter * trial.error.guarded)
        return max_error * (1 if name == REQUEST else VARIED_LIMIT * (fainter if name == SILENT else 1))

    def unseen_changes(self, trial: Trial) -> list[str]:
        return [name for name, choice in trial.selection.items() if name in self.blind and not choice.is_lossless]

    def drop(self, trial: Trial) -> float:
        assert self.original_score is not None
        assert trial.score is not None
        return self.original_score - trial.score if math.isfinite(trial.score) else math.inf

    def _likely_drop(self, trial: Trial) -> float:
        """A score on a small set is noisy, and a search picks the lucky ones. The distance from the original is not,
        and the true drop can only rise with it. So a trial is pooled with those that contradict that."""
        if not math.isfinite(self.drop(trial)):
            return math.inf
        near, max_drop = self._neighbours(trial), self._job.max_drop
        drops = np.array([self.drop(each) for each in near])
        trend, own = rising_fit(drops), near.index(trial)
        noise = np.linalg.norm(drops - trend) / math.sqrt(len(near) * np.sum(trend == trend[own]))
        drop = max(drops[own], trend[own], self._credible_drop(trial))
        if trial.sized.by_labels:  # it shares none of the original's mistakes, so its score is the noisiest of all
            return float(drop + max_drop)
        return float(drop + np.clip(noise, SCORE_MARGIN[0] * max_drop, SCORE_MARGIN[1] * max_drop))

    def _credible_drop(self, trial: Trial) -> float:
        """The least that is believed of a smaller model of real values.

        A class can stay right while its logits move, but a real value cannot. A model that is far from the original and
        yet scores well has differences that suit the scored data. The more they must make up for, the less that lasts.
        """
        implied = self.drop_per_square * trial.distance**2 if trial.sized.is_resized and trial.recovered else 0.0
        doubt = min(_share(implied, INCREDIBLE * self._job.max_drop), 1)
        return (1 - doubt) * self.drop(trial) + doubt * implied

    def _neighbours(self, trial: Trial) -> list[Trial]:
        """With itself, from the best that is expected. One that learnt from scratch may be far from the original and
        yet as good, and the distance of one that learnt from the labels says nothing."""
        if trial.sized.by_labels and trial.was_trained:  # its later rounds should be the better ones
            alike = [each for each in self.trials if each.was_trained and each.sized.widths == trial.sized.widths]
            return [each for each in reversed(alike) if each.sized.by_labels and math.isfinite(self.drop(each))]
        error = trial.distance
        near = [
            other
            for other in self.trials
            if other.was_trained == trial.was_trained and math.isfinite(self.drop(other))
            if trial.was_trained or other.sized is trial.sized
            if other.sized.from_scratch == trial.sized.from_scratch
            if other is trial or 0 < error / NEIGHBOURHOOD <= other.distance <= error * NEIGHBOURHOOD < math.inf
        ]
        return sorted(near, key=lambda each: -each.seconds if trial.sized.by_labels else each.distance)


def _share(found: float, allowed: float) -> float:
    """Of a budget, which may be 0. It is capped, so that its square is finite too."""
    return 0.0 if found <= 0 else min(found / allowed, 1e100) if allowed and found < math.inf else math.inf


def rising_fit(values: Array) -> Array:
    """The nearest sequence that never falls: neighbours that are out of order share their mean."""
    pools: list[list[float]] = []
    for value in values:
        pools.append([value])
        while len(pools) > 1 and np.mean(pools[-2]) > np.mean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return np.concatenate([np.full(len(pool), np.mean(pool)) for pool in pools])
