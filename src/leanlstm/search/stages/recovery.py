"""Spends the time that is left on training plans that are too lossy as they stand."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from leanlstm.core import Part
from leanlstm.search.frontier import Option
from leanlstm.search.hosts.deadline import seconds_to_pack
from leanlstm.search.hosts.protocol import Trainer
from leanlstm.search.judge import Trial
from leanlstm.search.sites import Selection
from leanlstm.search.state import SearchState

ROUNDS = 5
WORTHWHILE = 1.06  # times as fast as a plan that has passed; less would not win the final race
LEAST_ROUND = 8  # in checks of a model; a shorter round would spend its time on checking, not on training
LARGEST_ERROR = 1.0  # what stands in for an infinite one in setting the rate of learning
CAUTION, MOST_SETBACKS = 4.0, 2  # the rate falls by the first after each round that does harm, and the second ends it
CALLS_PER_STEP, PACKINGS_PER_STEP = 6, 8  # a guess at a step of training, with what it takes to set one up
LEAST_STEPS = 10
AIM, STRIDE = 0.65, 4.0  # a share of max_drop; the most by which the distance grows from one round to the next
HEALING = 0.3  # the power of its training time at which a drop falls
HOLDS, NEAR_MISS = 0.75, 0.6  # a share of max_drop; the share of the time left that may go into reaching it
SETBACKS = "Fine-tuning made the plans worse, even at a lower rate, so it was stopped."


class Trained(NamedTuple):
    selection: Selection
    parts: Mapping[str, Part]
    trial: Trial
    seconds: float  # of training, in all its rounds


def training_step(search: SearchState) -> float:
    """Seconds, at a guess."""
    call = max(search.clock.longest("call"), search.clock.longest("batch"))
    return CALLS_PER_STEP * call + PACKINGS_PER_STEP * seconds_to_pack(search.clock, search.sized.parts)


def can_afford_training(search: SearchState) -> bool:
    return search.clock.left > max(LEAST_STEPS * training_step(search) / 2, search.clock.longest("check", "check"))


def recover(search: SearchState, trainer: Trainer, rungs: list[Option], *, persist: bool) -> None:
    """Searches `rungs`, which get faster, with a round of training for each. A round starts from the last that passed.

    Once no rung is left between those that passed and failed, and only with `persist`, the first that failed trains on.
    So does a near miss at any time.
    A round that leaves a plan worse than it was is undone.
    """
    judge, setbacks = search.judge, 0
    tried: dict[int, Trained] = {}
    for rounds_left in range(ROUNDS, 0, -1):
        # Judged afresh each round, since every trial tells of its neighbours.
        passed = max((index for index, each in tried.items() if judge.passes(each.trial)), default=-1)
        source, failures = tried.get(passed), {index: each for index, each in tried.items() if index > passed}
        check = search.clock.longest("check")
        spare = search.clock.left - 2 * check - training_step(search)
        seconds = min(spare, max(search.clock.left / rounds_left - 2 * check, LEAST_ROUND * check))
        failed, enough = min(failures, default=len(rungs)), rungs[passed].seconds / WORTHWHILE if source else math.inf
        left = range(next((at for at in range(passed + 1, failed) if rungs[at].seconds <= enough), failed), failed)
        hopeless = not persist and source is None and len(failures) > 1
        if seconds < check or hopeless or not (left or (persist and failed in failures)):
            return
        if persist and failed in failures and (needed := _needed(search, failures[failed])) < NEAR_MISS * spare:
            index, seconds = failed, max(seconds, needed)
        else:
            index = _next_rung(search, rungs, tried, passed, left) if left else failed
        selection = rungs[index].selection
        search.announce(f"training a plan of about {rungs[index].seconds * 1e6:,.0f} us")

        start = search.clock.elapsed
        if index in failures:
            parts = failures[index].parts
        elif source is None:
            parts = search.sized.fitter.parts(_half_pruned(selection, {}))
        else:
            parts = search.sized.fitter.continued(
                source.parts, source.selection, _half_pruned(selection, source.selection)
            )
        error = min(search.plain_error(parts), LARGEST_ERROR)
        densities = {name: choice.density for name, choice in selection.items() if choice.density is not None}
        earlier = [each for each in judge.trials if each.sized is search.sized and each.selection == selection]
        trained = trainer.train(parts, seconds - (search.clock.elapsed - start), error, densities, CAUTION**setbacks)
        trial = search.check(selection, trained)
        if earlier:
            harmed = any(
                each.error.guarded < trial.error.guarded and judge.harm(each) < judge.harm(trial) for each in earlier
            )
        else:  # pruning does harm of its own, and labels may rightly lead away from the original
            harmed = judge.holds_error and not densities and search.plain_error(trained) > error
        if judge.passes(trial) or not harmed:
            tried[index] = Trained(
                selection, trained, trial, seconds + (failures[index].seconds if index in failures else 0)
            )
        elif (setbacks := setbacks + 1) == MOST_SETBACKS:
            search.notes.append(SETBACKS)
            return


def _needed(search: SearchState, failure: Trained) -> float:
    """Further seconds of training, until its score should hold."""
    if search.judge.holds_error or not search.job.max_drop:
        return math.inf
    excess = min(max(search.judge.harm(failure.trial) / (HOLDS * search.job.max_drop), 1), STRIDE)
    return failure.seconds * (excess ** (1 / HEALING) - 1)


def _next_rung(search: SearchState, rungs: list[Option], tried: Mapping[int, Trained], passed: int, left: range) -> int:
    """One of those that are `left`. A round takes long, so it goes where a score should just hold, not to the middle.

    What is left of the drop after training is about in proportion to the rung's distance before it.
    """
    judge, known = search.judge, left.stop if left.stop in tried else passed
    if judge.holds_error or not (distance := rungs[max(known, 0)].distance):
        return left[(len(left) - 1) // 2]
    drop, wanted = judge.harm(tried[known].trial) if known in tried else 0.0, AIM * search.job.max_drop
    reach = distance * (wanted / drop if drop * STRIDE > wanted else STRIDE)
    return max((index for index in left if rungs[index].distance <= reach), default=left.start)


def _half_pruned(wanted: Selection, had: Selection) -> Selection:
    """Where a round starts. Training prunes the rest of the way, a little at a time."""
    return {
        name: choice
        if choice.density is None or had.get(name) == choice
        else replace(choice, density=choice.density**0.5)
        for name, choice in wanted.items()
    }
