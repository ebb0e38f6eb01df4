"""Times the finalists against the original, each just as it would be returned."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from leanlstm.machine import Gain
from leanlstm.machine.timing import LONG_CALL, Laps
from leanlstm.search.clock import OutOfTimeError
from leanlstm.search.judge import Trial
from leanlstm.search.log import Log
from leanlstm.search.timer import WANTED_ROUNDS, Timer
from leanlstm.search.wording import INTERRUPTION

LEAST_GAIN = 1.05  # two copies of one model can differ by nearly as much, in every round, by where their weights lie
BRIEF_RACE = 0.2  # seconds, after Ctrl-C
LEAST_TIME = 0.1  # of the winner's, for an estimate of another plan's


class Timing(NamedTuple):
    """Seconds for a call of the original, and what the result gains."""

    before: float
    gain: Gain

    @property
    def after(self) -> float:
        return self.before / self.gain.ratio


@dataclass(frozen=True)
class Standings:
    """In the `laps`, None is the original. They are `rough` if they come from the checks, and not from a race.

    `whole` are the finalists' laps as whole Models, if the host could make such.
    """

    laps: Laps[Trial | None]
    rough: bool = False
    whole: Laps[Trial | None] | None = None

    @property
    def finalists(self) -> list[Trial]:
        return [trial for trial in self.laps.seconds if trial is not None]

    @property
    def doubt(self) -> str:
        """Why a timing may be unreliable."""
        if self.laps.disturbed:
            return "other processes took the cores that it needed"
        if self.rough or len(self.laps.seconds[None]) < WANTED_ROUNDS:
            return "there was too little time to repeat it"
        return "it varied too much from round to round"

    def gain(self, trial: Trial | None, over: Trial | None) -> Gain:
        return self.laps.gain(trial, over)

    def timing(self, trial: Trial | None) -> Timing:
        if trial is not None:
            return Timing(self.laps.median(None), self.gain(trial, None))
        # The original is as fast as itself, but the verdict that nothing beats it is only as sure as the race.
        others = [self.gain(each, None) for each in self.finalists] or [self.gain(None, None)]
        return Timing(self.laps.median(None), Gain(1.0, 0.0, all(each.reliable for each in others)))

    def seconds(self, trial: Trial, winner: Trial | None) -> float:
        """Of a request. A plan that did not race differs from one that did by what their maps are expected to take."""
        if trial in self.laps.seconds:
            return self.timing(trial).after
        if (known := winner or next(iter(self.finalists), None)) is None:
            return self.laps.median(None) * trial.pace
        took = self.timing(known).after
        return max(
            took + trial.seconds - known.seconds, took * min(trial.seconds / known.seconds, 1), LEAST_TIME * took
        )


def is_a_gain(gain: Gain) -> bool:
    return gain.exceeds(LEAST_GAIN)


def final_race(finalists: list[Trial], request: object, timer: Timer, log: Log) -> Standings:
    with suppress(OutOfTimeError):
        try:
            found = Standings(timer.race(request, finalists, 2 * timer.race_seconds, WANTED_ROUNDS))
            return replace(found, whole=timer.race_as_models(found.finalists))
        except KeyboardInterrupt:
            log.note(INTERRUPTION)
        if timer.call_seconds < LONG_CALL:
            with suppress(KeyboardInterrupt):
                return Standings(timer.race(request, finalists, BRIEF_RACE, 1))
    before = timer.call_seconds
    return Standings(Laps({None: [before]} | {trial: [before * trial.pace] for trial in finalists}), rough=True)
