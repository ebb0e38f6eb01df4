"""The host's trainer, with what a search must know of it: whether it works, and how long a step takes."""

from leanlstm.core.errors import RecoveryError
from leanlstm.core.network import networks_in
from leanlstm.search.clock import Clock
from leanlstm.search.evaluator import Evaluator
from leanlstm.search.hosts.deadline import seconds_to_pack
from leanlstm.search.log import Log
from leanlstm.search.sized_model import SizedModel

CALLS_PER_STEP, PACKINGS_PER_STEP = 6, 8  # a guess at a step of training, with what it takes to set one up
LEAST_STEPS = 5
TEACHER_ERROR = 0.02
CAUTION = 4.0  # by which the rate falls after a round that does harm


class Training:
    """Making one shows a mistake in `train` or `loss`."""

    def __init__(self, evaluator: Evaluator, clock: Clock, log: Log) -> None:
        self._evaluator, self._clock, self._log = evaluator, clock, log
        job, samples = evaluator.job, evaluator.samples.calibration
        with clock.timing("batch"):
            self.trainer = evaluator.host.trainer(samples, job.train, job.loss, job.seed, scored=bool(job.score))
        self.is_possible = job.train is not None or bool(samples)

    def step_seconds(self, sized: SizedModel) -> float:
        call = max(self._clock.longest("call"), self._clock.longest("batch"))
        return CALLS_PER_STEP * call + PACKINGS_PER_STEP * seconds_to_pack(self._clock, sized.parts)

    def weigh_outputs(self, sized: SizedModel) -> None:
        """Gives each site its importance. That takes gradients, and so also shows whether training is possible."""
        least = max(LEAST_STEPS * self.step_seconds(sized), self._clock.longest("check", "check"))
        self.is_possible &= self._clock.fits(least)
        if not self.is_possible:
            return
        try:
            for name, importance in self.trainer.importance(sized.parts, self._clock.allowance("importance")).items():
                site = sized.sites[name]
                site.importance = importance if len(importance) == site.original.outputs else None
        except RecoveryError as error:
            self.is_possible = False
            if self._evaluator.job.train is None:
                self._log.note(f"There was no fine-tuning: {error}.")
            else:
                self._log.warn(f"There was no fine-tuning: {error}")

    def choose_teacher(self) -> None:
        """A quicker one, since the teacher can otherwise take most of a training step."""
        host, judge = self._evaluator.host, self._evaluator.judge
        rounded = next((trial for trial in judge.trials if not trial.is_lossless and judge.passes(trial)), None)
        if self.is_possible and not judge.holds_error and rounded is not None:
            parts = host.parts | networks_in(rounded.parts)
            if self._evaluator.plain_error(parts) < TEACHER_ERROR:
                self.trainer.teacher = parts
