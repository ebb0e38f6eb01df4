"""Picks the winner among the checked plans, and builds the result from it."""

import math
from contextlib import suppress

from leanlstm.core import Plan
from leanlstm.search.clock import OutOfTimeError
from leanlstm.search.evidence import weigh_evidence
from leanlstm.search.final_race import LEAST_GAIN, Standings, final_race, is_a_gain
from leanlstm.search.findings import Details, add_details, findings
from leanlstm.search.frontier import WORTHWHILE
from leanlstm.search.judge import Trial
from leanlstm.search.result import Result
from leanlstm.search.share import estimated_share, timed_share
from leanlstm.search.wording import INTERRUPTION, UNRELIABLE, is_small, listed, output_name, small_share_note
from leanlstm.search.workshop import Workshop

FINALISTS = 3
WITHIN_REACH = 1.3  # of the best expected time; sums of the maps' timings are not further off than this
GRACE = 0.04  # of the whole time; the last timing is worth running this much over


def conclude(shop: Workshop) -> Result:
    shop.clock.reserved = shop.finishing_seconds - GRACE * shop.clock.total
    finalists = _finalists(shop)
    if unscored := sum(trial.score is not None and math.isnan(trial.score) for trial in shop.judge.trials):
        shop.notes.append(f"score returned NaN for {unscored} of the plans, which were turned down.")
    standings = final_race(shop, finalists)
    winner = _winner(shop, standings)
    shop.basis = shop.original if winner is None else winner.basis
    if not standings.timing(winner).gain.reliable:
        shop.notes.append(UNRELIABLE.format(standings.doubt))
    weigh_evidence(shop, lossy=winner is not None and not winner.is_lossless)

    share, details = estimated_share(shop, winner, standings.timing(winner)), Details()
    try:
        with suppress(OutOfTimeError):
            add_details(shop, winner, details)
            share = timed_share(shop, winner, standings.timing(winner))
    except KeyboardInterrupt:
        shop.note_once(INTERRUPTION)
    if is_small(share._asdict()):
        shop.notes.append(small_share_note(share._asdict()))

    parts = {} if winner is None else winner.parts
    try:
        model = shop.host.finish(parts)
    except KeyboardInterrupt:  # all is decided by now, and a second one still ends it
        shop.note_once(INTERRUPTION)
        model = shop.host.finish(parts)
    measured = findings(shop, winner, standings, details, share)
    return Result(model, Plan({} if winner is None else dict(winner.selection), measured, dict(shop.basis.narrowed)))


def _finalists(shop: Workshop) -> list[Trial]:
    """The likely fastest come first. Float32 is among them, since a lossy plan must beat that too."""
    judge = shop.judge
    passing = [trial for trial in judge.trials if judge.passes(trial)]
    if shop.job.plan is not None:
        if not shop.planned:
            shop.warn("The plan was not used, as the search ended before it was checked")
        elif (best := min(shop.planned, key=judge.harm)) in passing:
            return [best]
        else:
            shop.warn(f"The plan was not used, as it is over budget: {_shortfall(shop, best)}")
        return passing[:1]
    expected = {trial: trial.seconds for trial in passing}
    passing.sort(key=lambda trial: (expected[trial], judge.harm(trial)))
    if shop.job.machine is not None:
        return passing[:1]
    near = [trial for trial in passing[:FINALISTS] if expected[trial] <= WITHIN_REACH * expected[passing[0]]]
    return list(dict.fromkeys([*near, *[trial for trial in passing if trial.is_lossless][:1]]))


def _winner(shop: Workshop, standings: Standings) -> Trial | None:
    """The most accurate finalist that no other beats by more than the noise."""
    finalists, trials = standings.finalists, shop.judge.trials
    if not finalists:
        exact = next((trial for trial in trials if trial.is_lossless), None)
        if exact is None:
            shop.notes.append("This is the original model, as the search ended before any plan had passed.")
        else:
            reason = f"even in float32, {_shortfall(shop, exact)}"
            shop.notes.append(f"This is the original model, as no plan kept to the budget: {reason}.")
        return None
    if shop.job.machine is not None:
        return finalists[0]
    fastest = max(finalists, key=lambda trial: standings.gain(trial, None).ratio)
    faster = [trial for trial in finalists if is_a_gain(standings.gain(trial, None))]
    if not faster:
        ratio, noise, _ = standings.gain(fastest, None)
        within = f", which is within the noise of {noise:.0%}" if ratio > LEAST_GAIN else ""
        shop.notes.append(f"This is the original model, as the best plan ran at {ratio:.2f} times its speed{within}.")
        return None
    fastest = max(faster, key=lambda trial: standings.gain(trial, None).ratio)
    close = [trial for trial in faster if not standings.gain(fastest, trial).exceeds(1 + WORTHWHILE)]
    winner = min(close, key=lambda trial: (not trial.is_lossless, trial.error.guarded))
    if shop.job.plan is None:
        _note_nearest_failure(shop, winner, standings)
    return winner


def _note_nearest_failure(shop: Workshop, winner: Trial, standings: Standings) -> None:
    own = standings.seconds(winner, winner)
    gains = {trial: own / standings.seconds(trial, winner) - 1 for trial in shop.judge.trials}
    if rejected := [trial for trial, gain in gains.items() if gain > WORTHWHILE and not shop.judge.passes(trial)]:
        nearest = min(rejected, key=lambda trial: (round(gains[trial], 2), shop.judge.harm(trial)))
        shop.notes.append(f"A plan about {gains[nearest]:.0%} faster was turned down: {_shortfall(shop, nearest)}.")


def _shortfall(shop: Workshop, trial: Trial) -> str:
    judge, job, error = shop.judge, shop.job, trial.error
    within = judge.within_budget(trial)
    if within and (unseen := judge.unseen_changes(trial)):
        return f"it changed {listed(unseen)}, which the check cannot see"
    if trial.score is not None and math.isnan(trial.score):
        return "score returned NaN for it"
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
