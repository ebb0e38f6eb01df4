"""Picks the winner among the checked plans, and builds the result from it."""

import math
from contextlib import suppress

from leanlstm.core import Network, Plan
from leanlstm.search.clock import OutOfTimeError
from leanlstm.search.frontier import WORTHWHILE
from leanlstm.search.judge import REQUEST, Trial
from leanlstm.search.result import Result
from leanlstm.search.stages.evidence import weigh_evidence
from leanlstm.search.stages.final_race import LEAST_GAIN, Standings, final_race, is_a_gain
from leanlstm.search.stages.measurements import Details, add_details, measurements
from leanlstm.search.stages.recurrent_share import estimated_share, timed_share
from leanlstm.search.state import SearchState
from leanlstm.search.wording import (
    AS_A_MODEL,
    INTERRUPTION,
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
GRACE = 0.04  # of the whole time; the last timing is worth running this much over


def conclude(search: SearchState) -> Result:
    search.clock.reserved = search.finishing_seconds - GRACE * search.clock.total
    finalists = _finalists(search)
    if unscored := sum(trial.score is not None and math.isnan(trial.score) for trial in search.judge.trials):
        search.notes.append(f"score returned NaN for {unscored} of the plans, which were turned down.")
    standings = final_race(search, finalists)
    winner = _winner(search, standings)
    search.sized = search.original if winner is None else winner.sized
    if not standings.timing(winner).gain.reliable:
        search.notes.append(UNRELIABLE.format(standings.doubt))
    if winner is not None and standings.whole is not None:
        before, after = standings.timing(winner).before, standings.whole.median(winner)
        search.notes.append(AS_A_MODEL.format(microseconds(after), before / after))
    weigh_evidence(search, lossy=winner is not None and not winner.is_lossless)

    share, details = estimated_share(search, winner, standings.timing(winner)), Details()
    try:
        with suppress(OutOfTimeError):
            add_details(search, winner, details)
            share = share if search.host.whole else timed_share(search, winner, standings.timing(winner))
    except KeyboardInterrupt:
        search.note_once(INTERRUPTION)
    families = {part.kind.family for part in search.host.parts.values() if isinstance(part, Network)}
    share = share._replace(cells=families.pop() if len(families) == 1 else "recurrent", whole=search.host.whole)
    if is_small(share._asdict()):
        search.notes.append(small_share_note(share._asdict()))

    parts = {} if winner is None else winner.parts
    try:
        model = search.host.finish(parts)
    except KeyboardInterrupt:  # all is decided by now, and a second one still ends it
        search.note_once(INTERRUPTION)
        model = search.host.finish(parts)
    measured = measurements(search, winner, standings, details, share)
    return Result(
        model,
        Plan(
            {} if winner is None else dict(winner.selection),
            measured,
            dict(search.sized.narrowed),
            depths=search.sized.depths,
        ),
    )


def _finalists(search: SearchState) -> list[Trial]:
    """The likely fastest come first. Mere rounding and float32 are among them, since a plan must beat those too."""
    judge = search.judge
    passing = [trial for trial in judge.trials if judge.passes(trial)]
    if search.job.plan is not None:
        if not search.planned:
            search.warn("The plan was not used, as the search ended before it was checked")
        elif (best := min(search.planned, key=judge.harm)) in passing:
            return [best]
        else:
            search.warn(f"The plan was not used, as it is over budget: {_shortfall(search, best)}")
        return passing[:1]
    expected = {trial: trial.seconds for trial in passing}
    passing.sort(key=lambda trial: (expected[trial], judge.harm(trial)))
    if search.job.machine is not None:
        return passing[:1]
    near = [trial for trial in passing if expected[trial] <= WITHIN_REACH * expected[passing[0]]]
    rounded, exact = [trial for trial in near if trial.only_rounds], [trial for trial in passing if trial.is_lossless]
    return list(dict.fromkeys([*near[:FINALISTS], *rounded[:1], *exact[:1]]))


def _winner(search: SearchState, standings: Standings) -> Trial | None:
    """The most accurate finalist that no other beats by more than the noise."""
    finalists, trials = standings.finalists, search.judge.trials
    if not finalists:
        exact = next((trial for trial in trials if trial.is_lossless), None)
        if exact is None:
            search.notes.append("This is the original model, as the search ended before any plan had passed.")
        else:
            reason = f"even in float32, {_shortfall(search, exact)}"
            search.notes.append(f"This is the original model, as no plan kept to the budget: {reason}.")
        return None
    if search.job.machine is not None:
        return finalists[0]
    fastest = max(finalists, key=lambda trial: standings.gain(trial, None).ratio)
    faster = [trial for trial in finalists if is_a_gain(standings.gain(trial, None))]
    if not faster:
        ratio, noise, _ = standings.gain(fastest, None)
        within = f", which is within the noise of {noise:.0%}" if ratio > LEAST_GAIN else ""
        search.notes.append(f"This is the original model, as the best plan ran at {ratio:.2f} times its speed{within}.")
        return None
    # As a Model, since Python's own cost would hide most of a difference between small ones.
    laps = standings.whole if standings.whole is not None else standings.laps
    fastest = max(faster, key=lambda trial: laps.gain(trial, faster[0]).ratio)
    close = [trial for trial in faster if not laps.gain(fastest, trial).exceeds(_lead_needed(fastest, trial))]
    winner = min(close, key=lambda trial: (not trial.is_lossless, trial.error.guarded))
    if search.job.plan is None:
        _note_nearest_failure(search, winner, standings)
    return winner


def _lead_needed(faster: Trial, slower: Trial) -> float:
    return 1 + (WORTH_DROPPING if slower.only_rounds and not faster.only_rounds else WORTHWHILE)


def _note_nearest_failure(search: SearchState, winner: Trial, standings: Standings) -> None:
    own = standings.seconds(winner, winner)
    gains = {trial: own / standings.seconds(trial, winner) - 1 for trial in search.judge.trials}
    if rejected := [trial for trial, gain in gains.items() if gain > WORTHWHILE and not search.judge.passes(trial)]:
        nearest = min(rejected, key=lambda trial: (round(gains[trial], 2), search.judge.harm(trial)))
        search.notes.append(f"A plan about {gains[nearest]:.0%} faster was turned down: {_shortfall(search, nearest)}.")


def _shortfall(search: SearchState, trial: Trial) -> str:
    judge, job, error = search.judge, search.job, trial.error
    within = judge.within_budget(trial)
    if within and (unseen := judge.unseen_changes(trial)):
        return f"it changed {listed(unseen)}, which the check cannot see"
    if trial.score is not None and math.isnan(trial.score):
        return "score returned NaN for it"
    if name := judge.failed_on(trial):
        subject = name if name == REQUEST else f"{name} samples"
        return f"its error was {trial.beyond[name]:.3g} on {subject}, where {judge.limit(trial, name):.3g} is allowed"
    if judge.holds_error and (within or trial.score is None or not error.guarded <= job.max_error):
        found = f"its error was {error.value:.3g}"
        if error.value < error.guarded and not trial.is_lossless:
            found += f", but {error.guarded:.3g} in what can change of {output_name(error.output)}"
        found += f", against max_error={job.max_error:g}"
    else:
        assert judge.original_score is not None
        assert trial.score is not None
        drop = judge.original_score - trial.score
        found = f"its score {'fell' if drop >= 0 else 'rose'} by {abs(drop):.3g}, against max_drop={job.max_drop:g}"
    return f"{found}, which leaves too little margin for new data" if within else found
