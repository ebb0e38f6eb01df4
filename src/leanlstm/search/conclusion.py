"""Races the best plans against the original, and builds the result from the winner."""

import math

from leanlstm.core import Plan
from leanlstm.machine import race
from leanlstm.search.findings import Timing, findings
from leanlstm.search.frontier import WORTHWHILE
from leanlstm.search.judge import Trial
from leanlstm.search.result import Result
from leanlstm.search.share import lstm_share
from leanlstm.search.wording import SMALL_SHARE, small_share_note
from leanlstm.search.workshop import Workshop

FINALISTS = 3
WITHIN_REACH = 1.3  # of the best expected time; sums of the maps' timings are not further off than this
LEAST_GAIN = 1.02  # a smaller speed-up may be noise


def conclude(shop: Workshop) -> Result:
    finalists = _finalists(shop)
    if unscored := sum(trial.score is not None and math.isnan(trial.score) for trial in shop.judge.trials):
        shop.notes.append(f"score returned NaN for {unscored} of the plans, which were turned down.")
    times = _race(shop, shop.samples.request, finalists)
    winner = _winner(shop, finalists, times)
    timings = [Timing(times[None], times[winner])]
    for sample in shop.timed_samples[1:]:
        found = _race(shop, sample, [] if winner is None else [winner])
        timings.append(Timing(found[None], found[winner]))
        if found[winner] > LEAST_GAIN * found[None]:
            shop.notes.append("The largest sample is slower than before. If such inputs matter, give one as request=.")
    share = lstm_share(shop, winner, *timings[0])
    if share.of_request < SMALL_SHARE:
        shop.notes.append(small_share_note(share._asdict()))
    parts = {} if winner is None else winner.parts
    shop.basis = shop.original if winner is None else winner.basis
    measured = findings(shop, winner, timings, share)
    plan = Plan({} if winner is None else dict(winner.selection), measured, dict(shop.basis.narrowed))
    return Result(shop.host.finish(parts), plan)


def _finalists(shop: Workshop) -> list[Trial]:
    passing = [trial for trial in shop.judge.trials if shop.judge.passes(trial)]
    if shop.job.plan is not None:
        if shop.judge.trials[1:] and shop.judge.trials[-1] not in passing:
            shop.warn(f"The plan was not used, as it is over budget: {_shortfall(shop, shop.judge.trials[-1])}")
        return passing[-1:] if passing and passing[-1] is shop.judge.trials[-1] else passing[:1]
    expected = {trial: trial.seconds for trial in passing}
    passing.sort(key=expected.__getitem__)
    count = FINALISTS if shop.job.machine is None and shop.clock.left > 0 else 1
    return [trial for trial in passing[:count] if expected[trial] <= WITHIN_REACH * expected[passing[0]]]


def _race(shop: Workshop, sample: object, trials: list[Trial]) -> dict[Trial | None, float]:
    """Seconds a call, with None for the original."""
    host = shop.host
    with host.threads():
        calls = dict.fromkeys([None, *trials], host.timed(sample))
        return race(calls, seconds=shop.race_seconds, prepare=lambda trial: host.use(trial.parts if trial else {}))


def _winner(shop: Workshop, finalists: list[Trial], times: dict[Trial | None, float]) -> Trial | None:
    if not finalists:
        reason = (
            f"even in float32, {_shortfall(shop, shop.judge.trials[0])}" if shop.judge.trials else "none was checked"
        )
        shop.notes.append(f"This is the original model, as no plan kept to the budget: {reason}.")
        return None
    if shop.job.machine is not None:
        return finalists[0]
    fastest = min(times[trial] for trial in finalists)
    close = [trial for trial in finalists if times[trial] <= fastest * (1 + WORTHWHILE)]
    winner = min(close, key=lambda trial: trial.error.value)
    gain = times[None] / times[winner]
    if gain < LEAST_GAIN:
        shop.notes.append(f"This is the original model, as the best plan ran at {gain:.2f} times its speed.")
        return None
    if shop.job.plan is None:
        _note_nearest_failure(shop, winner)
    return winner


def _note_nearest_failure(shop: Workshop, winner: Trial) -> None:
    gains = {trial: winner.seconds / trial.seconds - 1 for trial in shop.judge.trials}
    if rejected := [trial for trial, gain in gains.items() if gain > 0 and not shop.judge.passes(trial)]:
        nearest = min(rejected, key=lambda trial: (gains[trial], trial.error.value))
        shop.notes.append(f"A plan about {gains[nearest]:.0%} faster was turned down: {_shortfall(shop, nearest)}.")


def _shortfall(shop: Workshop, trial: Trial) -> str:
    judge, job = shop.judge, shop.job
    if judge.original_score is None or trial.score is None:
        found = f"its error was {trial.error.value:.3g}, against max_error={job.max_error:g}"
    elif math.isnan(trial.score):
        found = "score returned NaN for it"
    else:
        drop = judge.original_score - trial.score
        found = f"its score {'fell' if drop >= 0 else 'rose'} by {abs(drop):.3g}, against max_drop={job.max_drop:g}"
    return f"{found}, which leaves too little margin for new data" if judge.within_budget(trial) else found
