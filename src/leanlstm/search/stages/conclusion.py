"""Picks the winner among the checked plans, and builds the result from it."""

import math
from contextlib import suppress

from leanlstm.core import Plan
from leanlstm.core.network import networks_in
from leanlstm.search.clock import Clock, OutOfTimeError
from leanlstm.search.evaluator import Evaluator
from leanlstm.search.frontier import WORTHWHILE
from leanlstm.search.job import Job
from leanlstm.search.judge import ERROR, REQUEST, SCORE, Judge, Trial
from leanlstm.search.log import Log
from leanlstm.search.result import Result
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.stages.evidence import weigh_evidence
from leanlstm.search.stages.final_race import LEAST_GAIN, Standings, final_race, is_a_gain
from leanlstm.search.stages.measurements import Measurements
from leanlstm.search.stages.recurrent_share import estimated_share, timed_share
from leanlstm.search.timer import Timer
from leanlstm.search.wording import (
    AS_A_MODEL,
    INTERRUPTION,
    ONLY_AS_A_MODEL,
    UNRELIABLE,
    is_small,
    listed,
    microseconds,
    output_name,
    small_share_note,
)

FINALISTS = 3
WITHIN_REACH = 1.3  # of the best expected time; sums of the maps' timings are not further off than this
# What the samples do not use, other inputs may. So a plan that drops weights errs more on those than the check shows,
# and is worth the risk only if it gains this much over one that only rounds them.
WORTH_DROPPING = 0.1


def conclude(original: SizedModel, evaluator: Evaluator, timer: Timer, clock: Clock, log: Log) -> Result:
    host, job, judge = evaluator.host, evaluator.job, evaluator.judge
    finalists = _finalists(judge, job, log)
    if unscored := sum(trial.score is not None and math.isnan(trial.score) for trial in judge.trials):
        log.note(f"score returned NaN for {unscored} of the plans, which were turned down.")
    standings = final_race(finalists, evaluator.samples.request, timer, log)
    winner = _winner(standings, judge, job, log)
    timing = standings.timing(winner)
    if not timing.gain.reliable:
        log.note(UNRELIABLE.format(standings.doubt))
    if winner is not None and standings.whole is not None:
        after = standings.whole.median(winner)
        log.note(AS_A_MODEL.format(microseconds(after), timing.before / after))
    if winner is not None and host.gains_only_as_a_model:
        log.note(ONLY_AS_A_MODEL.format(microseconds(timing.after), timing.gain.ratio))
    weigh_evidence(original, evaluator, log, lossy=winner is not None and not winner.is_lossless)

    share, measured = estimated_share(winner, timing, original), Measurements(winner, original, evaluator, log)
    try:
        with suppress(OutOfTimeError):
            measured.add_details(timer, clock)
            share = share if host.whole else timed_share(winner, timing, evaluator, timer, clock)
    except KeyboardInterrupt:
        log.note(INTERRUPTION)
    families = {network.kind.family for network in networks_in(host.parts).values()}
    share = share._replace(cells=families.pop() if len(families) == 1 else "recurrent", whole=host.whole)
    if is_small(share._asdict()):
        log.note(small_share_note(share._asdict()))

    try:
        model = host.finish(measured.parts)
    except KeyboardInterrupt:  # all is decided by now, and a second one still ends it
        log.note(INTERRUPTION)
        model = host.finish(measured.parts)
    sized, figures = measured.sized, measured.as_json(standings, share, clock.elapsed)
    return Result(model, Plan(dict(measured.selection), figures, dict(sized.narrowed), depths=sized.depths))


def _finalists(judge: Judge, job: Job, log: Log) -> list[Trial]:
    """The likely fastest come first. Mere rounding and float32 are among them, since a plan must beat those too."""
    passing = [trial for trial in judge.trials if judge.passes(trial)]
    if job.plan is not None:
        if not judge.planned:
            log.warn("The plan was not used, as the search ended before it was checked")
        elif (best := min(judge.planned, key=judge.excess)) in passing:
            return [best]
        else:
            log.warn(f"The plan was not used, as it is over budget: {_shortfall(best, judge, job)}")
        return passing[:1]
    expected = {trial: trial.seconds for trial in passing}
    passing.sort(key=lambda trial: (expected[trial], judge.excess(trial)))
    near = [trial for trial in passing if expected[trial] <= WITHIN_REACH * expected[passing[0]]]
    rounded, exact = [trial for trial in near if trial.only_rounds], [trial for trial in passing if trial.is_lossless]
    return list(dict.fromkeys([*near[:FINALISTS], *rounded[:1], *exact[:1]]))


def _winner(standings: Standings, judge: Judge, job: Job, log: Log) -> Trial | None:
    """The most accurate finalist that no other beats by more than the noise."""
    finalists, trials = standings.finalists, judge.trials
    if not finalists:
        exact = next((trial for trial in trials if trial.is_lossless), None)
        if exact is None:
            log.note("This is the original model, as the search ended before any plan had passed.")
        else:
            reason = f"even in float32, {_shortfall(exact, judge, job)}"
            log.note(f"This is the original model, as no plan kept to the budget: {reason}.")
        return None
    fastest = max(finalists, key=lambda trial: standings.gain(trial, None).ratio)
    faster = [trial for trial in finalists if is_a_gain(standings.gain(trial, None))]
    if not faster:
        ratio, noise, _ = standings.gain(fastest, None)
        within = f", which is within the noise of {noise:.0%}" if ratio > LEAST_GAIN else ""
        log.note(f"This is the original model, as the best plan ran at {ratio:.2f} times its speed{within}.")
        return None
    # As a Model, since Python's own cost would hide most of a difference between small ones.
    laps = standings.whole if standings.whole is not None else standings.laps
    fastest = max(faster, key=lambda trial: laps.gain(trial, faster[0]).ratio)
    close = [trial for trial in faster if not laps.gain(fastest, trial).exceeds(_lead_needed(fastest, trial))]
    winner = min(close, key=lambda trial: (not trial.is_lossless, trial.error.guarded))
    if job.plan is None:
        _note_nearest_failure(winner, standings, judge, job, log)
    return winner


def _lead_needed(faster: Trial, slower: Trial) -> float:
    return 1 + (WORTH_DROPPING if slower.only_rounds and not faster.only_rounds else WORTHWHILE)


def _note_nearest_failure(winner: Trial, standings: Standings, judge: Judge, job: Job, log: Log) -> None:
    own = standings.seconds(winner, winner)
    gains = {trial: own / standings.seconds(trial, winner) - 1 for trial in judge.trials}
    if rejected := [trial for trial, gain in gains.items() if gain > WORTHWHILE and not judge.passes(trial)]:
        nearest = min(rejected, key=lambda trial: (round(gains[trial], 2), judge.excess(trial)))
        log.note(f"A plan about {gains[nearest]:.0%} faster was turned down: {_shortfall(nearest, judge, job)}.")


def _shortfall(trial: Trial, judge: Judge, job: Job) -> str:
    over, error = judge.over_budget(trial), trial.error
    if over is None and (unseen := judge.unseen_changes(trial)):
        return f"it changed {listed(unseen)}, which the check cannot see"
    if trial.score is not None and math.isnan(trial.score):
        return "score returned NaN for it"
    name = over or (ERROR if judge.holds_error else SCORE)
    if over is None and job.error and name == ERROR and trial.varied_bound > trial.error_bound:
        name = max(trial.beyond, key=trial.beyond.__getitem__)
    if name == ERROR:
        found = f"its error was {error.value:.3g}"
        if error.value < error.guarded and not trial.is_lossless:
            found += f", but {error.guarded:.3g} in what can change of {output_name(error.output)}"
        found += f", against max_error={job.max_error:g}"
    elif name == SCORE:
        drop = judge.drop(trial)
        found = f"its score {'fell' if drop >= 0 else 'rose'} by {abs(drop):.3g}, against max_drop={job.max_drop:g}"
    else:
        subject = name if name == REQUEST else f"{name} samples"
        found = f"its error was {trial.beyond[name]:.3g} on {subject}"
        found += f", where {judge.limit(trial, name):.3g} is allowed" if over else ""
    return found if over else f"{found}, which leaves too little margin for new data"
