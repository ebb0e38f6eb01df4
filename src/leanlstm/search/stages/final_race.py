"""Times the finalists against the original, each just as it would be returned."""

import statistics
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from leanlstm.machine import Gain, laps
from leanlstm.machine.timing import LONG_CALL, Laps
from leanlstm.search.clock import OutOfTimeError
from leanlstm.search.judge import Trial
from leanlstm.search.state import SearchState
from leanlstm.search.wording import INTERRUPTION

LEAST_GAIN = 1.05  # two copies of one model can differ by nearly as much, in every round, by where their weights lie
ROUNDS = 21
WANTED_ROUNDS = 7  # slow calls get the time for these, if there is that much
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


def final_race(search: SearchState, finalists: list[Trial]) -> Standings:
    with suppress(OutOfTimeError):
        try:
            found = Standings(race_models(search, search.samples.request, finalists, 2 * search.race_seconds))
            return replace(found, whole=_race_whole(search, found.finalists))
        except KeyboardInterrupt:
            search.note_once(INTERRUPTION)
        if _call_seconds(search) < LONG_CALL:
            with suppress(KeyboardInterrupt):
                return Standings(race_models(search, search.samples.request, finalists, BRIEF_RACE, rounds=1))
    before = _call_seconds(search)
    return Standings(Laps({None: [before]} | {trial: [before * trial.pace] for trial in finalists}), rough=True)


def race_models(
    search: SearchState, sample: object, trials: list[Trial], seconds: float, rounds: int = WANTED_ROUNDS
) -> Laps[Trial | None]:
    """It goes on beyond `seconds` if so many `rounds` need that, and leaves out the later `trials` if time is short."""
    host, clock, call = search.host, search.clock, _call_seconds(search)
    entrants: list[Trial | None] = [None]
    one_round = call
    with suppress(OutOfTimeError):
        for trial in trials:
            if clock.left < 1.5 * (call + one_round + call * trial.pace):
                break
            with clock.at_most(1 - 1.2 * (call + one_round + call * trial.pace) / clock.left):
                host.use_as_result(trial.parts)
            entrants.append(trial)
            one_round += call * trial.pace
    if (trials and not entrants[1:]) or clock.left < 1.2 * (call + one_round):
        raise OutOfTimeError
    with host.threads():
        calls = dict.fromkeys(entrants, host.timed(sample))
        seconds = min(max(seconds, rounds * one_round * (2 if call < LONG_CALL else 1)), max(clock.left / 2, 1e-3))
        with clock.unlimited():
            return laps(
                calls,
                seconds=seconds,
                rounds=ROUNDS,
                prepare=lambda trial: host.use_as_result(trial.parts if trial else {}),
                warm=call >= LONG_CALL,
            )


def _race_whole(search: SearchState, trials: list[Trial]) -> Laps[Trial | None] | None:
    if search.clock.left < search.race_seconds + len(trials) * search.clock.longest("packing"):
        return None
    calls: dict[Trial | None, Any] = {
        trial: call for trial in trials if (call := search.host.timed_whole(trial.parts)) is not None
    }
    return laps(calls, seconds=search.race_seconds / 2, rounds=ROUNDS) if calls else None


def _call_seconds(search: SearchState) -> float:
    """Of the original, roughly."""
    return statistics.median(search.judge.original_seconds or [search.clock.longest("first call")])
