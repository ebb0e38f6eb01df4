"""Checks whole models on data that nothing was fitted to, and says which keep to the budget."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import truediv

import numpy as np

from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.search.clock import OutOfTimeError
from leanlstm.search.comparison import Comparison
from leanlstm.search.errors import MOST_MARGIN, Error, error_between
from leanlstm.search.hosts.protocol import Host
from leanlstm.search.job import Job
from leanlstm.search.sites import Selection
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.variations import SILENT

SCORE_MARGIN = (0.2, 0.5)  # the least and the most of max_drop that is kept back for the score's noise
RESIZED_MARGIN = 1.0  # the most for a model of another size, whose score on new data strays further
INCREDIBLE = 40  # budgets; where a distance implies such a drop, a better score is put to luck entirely
NEIGHBOURHOOD = 2.0  # trials whose errors are within this factor of each other tell of each other's score
VARIED_LIMIT = 1.5  # budgets. Two are promised, and the rest is the margin for samples that are few
# With a score, times the held-back error. The score vouches for inputs on which the model errs as it does on those.
SCORED_REQUEST_LIMIT = 5.0
REQUEST = "the request"


class ScoreError(ValueError):
    """The user's `score` raised, or gave no number."""


@dataclass(eq=False)
class Trial:
    """One checked model. `pace` is its time on the held-back samples as a share of the original's, taken roughly.

    `scored_error` is its relative error on the inputs that the user's score gave it, if the host could see those.
    For logits it is Hellinger's distance, since the score takes no notice of those that are far behind.
    `beyond` has its errors on the request and on variations of the samples, if it got that far.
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
    """Make it while the host runs the original.

    Attributes:
        beyond: the request and the variations of the held-back samples, by what they are.
        holds_error: whether `max_error` applies: without a score, or beside one that sees nothing.
        blind: the maps whose loss the check does not notice.
        reads_logits: whether the model's output is known to go through a softmax.
        predicts_values: whether it is known to predict real numbers, and not classes.
    """

    def __init__(self, host: Host, job: Job, held_back: Comparison) -> None:
        self._host, self._job, self.held_back = host, job, held_back
        self.original_seconds = list(held_back.seconds)
        self.trials: list[Trial] = []
        self.beyond: dict[str, Comparison] = {}
        self.holds_error = job.score is None
        self.blind: set[str] = set()
        self.original_score: float | None = None
        self.reads_logits = self.predicts_values = False
        self._drop_per_square = 0.0  # of the distance
        self._original_answers: Sequence[Array] = ()

    def check_also(self, name: str, comparison: Comparison) -> None:
        comparison.magnified, self.beyond[name] = self.held_back.magnified, comparison

    def try_original(self) -> None:
        """Shows a mistake in the user's measures before any search."""
        job = self._job
        if not all(each.samples for each in (self.held_back, *self.beyond.values())):
            raise OutOfTimeError
        if (score := self.score("the original model")) is not None and not math.isfinite(score):
            raise ScoreError(f"score returned {score} for the original model; it must be finite")
        self.original_score, self._original_answers = score, self._host.answers
        if job.score is None and job.error is None and not self.held_back.has_outputs:
            raise ValueError("the model returns no tensor, array, number or text to compare; pass error= or score=")
        if job.error is not None and not math.isfinite(self.held_back.error(1).value):
            raise ValueError("error returned NaN or infinity for the original model's own outputs")

    def check(self, sized: SizedModel, selection: Selection, parts: Mapping[str, Part], *, trained: bool) -> Trial:
        """Of the model that the host is running, which has those `parts`."""
        error = self.held_back.error()
        pace = statistics.median(map(truediv, self.held_back.seconds, self.original_seconds))
        trial = Trial(sized, selection, parts, error, self.score("a candidate"), trained, pace, self._scored_error())
        for name, comparison in self.beyond.items() if self.within_budget(trial) else ():
            if not trial.is_lossless:
                trial.beyond[name] = comparison.error().guarded
            elif name == REQUEST:  # on the variations it is the reference
                trial.beyond[name] = comparison.error().value
        self.trials.append(trial)
        if not self.within_budget(trial):
            trial.parts = {}  # it can never be returned
        return trial

    def note_ruin(self, score: float) -> None:
        """Of a model without its matrices, which has just been scored. It shows what distance costs."""
        assert self.original_score is not None
        slope = (self.original_score - score) / (self._scored_error() or 1) ** 2
        self._drop_per_square = slope if 0 < slope < math.inf else 0.0

    def _scored_error(self) -> float | None:
        answers, original = self._host.answers, self._original_answers
        if not answers or [each.shape for each in answers] != [each.shape for each in original]:
            return None
        seen = root_probabilities if self.reads_logits else np.asarray
        pair = ([{"": np.concatenate([seen(rows).ravel() for rows in each])}] for each in (original, answers))
        return error_between(*pair)

    def within_budget(self, trial: Trial) -> bool:
        """Without any margin."""
        error = trial.error.value if trial.is_lossless else trial.error.guarded
        if self.holds_error and not error <= self._job.max_error:
            return False
        if self.failed_on(trial):
            return False
        if self.original_score is None or trial.score is None:
            return True
        return math.isfinite(trial.score) and trial.score >= self.original_score - self._job.max_drop

    def limit(self, trial: Trial, name: str) -> float:
        """For its error on one of the inputs `beyond` the held-back samples."""
        job = self._job
        # An output that all but vanishes, for silence or as one logit near zero, is held relative to the usual ones.
        smaller = 1 if job.error else max(self.held_back.size / (self.beyond[name].size or math.inf), 1)
        if not self.holds_error:
            return max(job.max_error, SCORED_REQUEST_LIMIT * smaller * trial.error.guarded)
        return job.max_error * (1 if name == REQUEST else VARIED_LIMIT * (smaller if name == SILENT else 1))

    def failed_on(self, trial: Trial) -> str | None:
        """The one of those on which it is furthest over its limit, if there is any."""
        over = {name: error / (self.limit(trial, name) or 1e-12) for name, error in trial.beyond.items()}
        return max((name for name in over if not over[name] <= 1), key=over.__getitem__, default=None)

    def unseen_changes(self, trial: Trial) -> list[str]:
        return [name for name, choice in trial.selection.items() if name in self.blind and not choice.is_lossless]

    def passes(self, trial: Trial, *, error_share: float = 1) -> bool:
        """Whether it is likely to keep to the budget on new data too. Later trials can change the answer."""
        if not self.within_budget(trial):
            return False
        if self._job.plan is not None or trial.is_lossless:
            return True  # the margins are for having picked the best of many
        if self.unseen_changes(trial):
            return False
        if self.holds_error:
            return trial.error_bound <= error_share * self._job.max_error
        return self._likely_drop(trial) <= self._job.max_drop

    def harm(self, trial: Trial) -> float:
        """In the terms of the budget, for ranking trials."""
        found = trial.error.guarded if self.holds_error else self._drop(trial)
        return math.inf if math.isnan(found) else found

    def hopeful_excess(self, trial: Trial) -> float:
        """How many times the drop that could pass it has, given the benefit of the doubt.

        Its own drop is averaged with what its neighbours' drops say of its distance, and their scatter is taken off.
        """
        if not math.isfinite(self._drop(trial) + trial.distance):
            return math.inf
        near = self._neighbours(trial)
        residuals = self._residuals(near)
        scatter = np.linalg.norm(residuals) / math.sqrt(max(len(near) - 1, 1))
        likely = max(self._drop(trial) - (residuals[near.index(trial)] + scatter) / 2, self.credible_drop(trial))
        return float(likely / max((1 - statistics.fmean(SCORE_MARGIN)) * self._job.max_drop, 1e-12))

    def _likely_drop(self, trial: Trial) -> float:
        """A score on a small set is noisy, and a search picks the lucky ones. The distance from the original is not,
        and the true drop can only rise with it. So a trial is pooled with those that contradict that."""
        near = self._neighbours(trial)
        drops = np.array([self._drop(each) for each in near])
        trend, own = rising_fit(drops), near.index(trial)
        noise = np.linalg.norm(drops - trend) / math.sqrt(len(near) * np.sum(trend == trend[own]))
        least, most = SCORE_MARGIN[0], RESIZED_MARGIN if trial.sized.is_resized else SCORE_MARGIN[1]
        max_drop = self._job.max_drop
        drop = max(drops[own], trend[own], self.credible_drop(trial))
        return float(drop + np.clip(noise, least * max_drop, most * max_drop))

    def credible_drop(self, trial: Trial) -> float:
        """The least that is believed of a smaller model of real values.

        A class can stay right while its logits move, but a real value cannot. A model that is far from the original and
        yet scores well has differences that suit the scored data. The more they must make up for, the less that lasts.
        """
        if self.holds_error or not (self.predicts_values and trial.sized.is_resized and trial.recovered):
            return -math.inf
        implied = self._drop_per_square * trial.distance**2
        doubt = min(implied / max(INCREDIBLE * self._job.max_drop, 1e-12), 1)
        return (1 - doubt) * self._drop(trial) + doubt * implied

    def _residuals(self, trials: Sequence[Trial]) -> Array:
        """How far each drop lies above their common trend, which goes with the distance's square."""
        drops, squares = np.array([(self._drop(each), each.distance**2) for each in trials]).T
        return drops - drops.sum() / (squares.sum() or 1) * squares

    def _neighbours(self, trial: Trial) -> list[Trial]:
        """With itself, by distance. One that learnt from scratch may be far from the original and yet as good."""
        error = trial.distance
        near = [
            other
            for other in self.trials
            if other.was_trained == trial.was_trained and math.isfinite(self._drop(other))
            if trial.was_trained or other.sized is trial.sized
            if other.sized.from_scratch == trial.sized.from_scratch
            if other is trial or 0 < error / NEIGHBOURHOOD <= other.distance <= error * NEIGHBOURHOOD < math.inf
        ]
        return sorted(near, key=lambda each: each.distance)

    def _drop(self, trial: Trial) -> float:
        assert self.original_score is not None
        assert trial.score is not None
        return self.original_score - trial.score

    def score(self, subject: str) -> float | None:
        if self._job.score is None:
            return None
        try:
            value = self._host.evaluate(self._job.score)
        except OutOfTimeError:
            raise
        except Exception as error:
            raise ScoreError(f"score raised {type(error).__name__} on {subject}: {error}") from error
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise ScoreError(f"score must return one number, but gave {value!r:.80} for {subject}") from None


def root_probabilities(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        roots = np.exp((logits - logits.max(axis=-1, keepdims=True)) / 2)
        return roots / np.linalg.norm(roots, axis=-1, keepdims=True)


def rising_fit(values: Array) -> Array:
    """The nearest sequence that never falls: neighbours that are out of order share their mean."""
    pools: list[list[float]] = []
    for value in values:
        pools.append([value])
        while len(pools) > 1 and np.mean(pools[-2]) > np.mean(pools[-1]):
            pools[-2:] = [pools[-2] + pools[-1]]
    return np.concatenate([np.full(len(pool), np.mean(pool)) for pool in pools])
