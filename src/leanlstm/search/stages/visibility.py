"""Finds out what the check can see, by knocking maps out. A map is changed only as far as the check can see it.

A search would otherwise destroy, at no measured cost, whatever does not move its one number.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from leanlstm.core import Dense, LinearMap, Part, maps_of, with_maps
from leanlstm.core.plan import Choice
from leanlstm.search.clock import Clock, OutOfTimeError
from leanlstm.search.evaluator import Evaluator, ScoreError
from leanlstm.search.log import Log
from leanlstm.search.sites import Site
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.wording import listed, output_name

# An output is held to the budget as it is if at least the second share of its size can change at all, and relative
# to that part of it if less than the first can.
HIDDEN, VISIBLE = 0.1, 0.3
SEEN_FROM = 2.0  # budgets; a map that moves the error by less when it is gone could be all but destroyed
SURELY_SEEN = 0.05  # a relative error that shows a map, however generous the budget
LEAST_CHANGES = 3  # the budget must allow this many changed decisions, or to see none would prove nothing
QUICK_LOOK = 2  # samples, on which most maps show
ROUNDING_ROOM = 10  # times what float32 in the engine does to a score; a fall within that shows nothing
KEPT_EXACT = "What the check cannot see was kept in float32"
ONLY_ROUNDED = (
    "The samples do not check {}, so the layers whose values it can show keep all their units and weights. "
    "To have it checked, return its result as well through call=."
)


def knock_out_all(original: SizedModel, evaluator: Evaluator, log: Log, *, real_values: bool) -> None:
    """Shows which outputs hide their changes, and whether the score can tell a ruined model from the original."""
    job, judge, held_back = evaluator.job, evaluator.judge, evaluator.held_back
    _use_without(original.sites.values(), original, evaluator)
    if (before := judge.original_score) is not None:
        if (fall := _fall_of_score(evaluator)) <= (tolerance := _tolerance(evaluator)):
            judge.holds_error = True
            cause = (
                "Higher must be better, so negate a loss or an error rate"
                if fall < -tolerance
                else "It must run the model that it is given, on data that the model does well on"
            )
            log.warn(
                f"score cannot tell a ruined model from the original: it gives {before - fall:.5g} with every matrix "
                f"zero, against {before:.5g}. {cause}. So the outputs were also held to max_error={job.max_error:g}"
            )
        elif real_values and (slope := fall / (evaluator.scored_error() or 1) ** 2) < math.inf:
            judge.drop_per_square = slope
    if job.error is not None:
        return
    try:
        moved = {name: each.value for name, each in held_back.tally().errors().items()}
    except OutOfTimeError:
        raise
    except Exception:  # the model needs its maps even to run
        moved = {}
    variations = held_back.variations()
    for name, share in moved.items():
        if share and (share := min(share, variations.get(name) or 1.0)) < VISIBLE:
            scale = float(np.interp(share, (0, HIDDEN, VISIBLE), (0, HIDDEN, 1)))
            held_back.magnified[name] = 1 / scale
            if judge.holds_error and share < HIDDEN:
                log.note(
                    f"Only {share:.1g} of the size of {output_name(name)} depends on the converted layers; the rest, "
                    "such as a mask or an offset, would hide their errors. So max_error was also held relative to that "
                    "part. To measure the error in another way, pass error=."
                )


def knock_out_each(sites: Iterable[Site], original: SizedModel, evaluator: Evaluator, clock: Clock, log: Log) -> None:
    """Marks as `checked` those whose loss the check notices. The others stay as they are in any later plan."""
    host, judge, sites = evaluator.host, evaluator.judge, [site for site in sites if site.reached]
    stepped, blind = [] if host.remembers else original.stepped, dict[str, Site]()
    for site in sites:
        if way := host.other_ways.exposed.get(site.part):
            site.exposed = True
            if evaluator.job.plan is None:
                log.note(ONLY_ROUNDED.format(way))
    with suppress(OutOfTimeError), clock.stage("visibility"):
        for part in dict.fromkeys(site.part for site in sites):
            own = [site for site in sites if site.part == part]
            unseen = _unseen(own, original, evaluator)
            if any(site.role == "recurrent" for site in unseen) and part in stepped:
                unseen = own  # their errors would add up in a state that no sample carried
            blind |= {site.name: site for site in unseen}
            for site in own:
                site.checked = site not in unseen
            judge.blind |= blind.keys()
    if blind:
        _tell({name: site for name, site in original.sites.items() if name in judge.blind}, stepped, evaluator, log)
    if untested := [site.name for site in sites if not site.checked and site.name not in blind]:
        log.note(
            f"There was no time to see whether the check notices changes to {listed(untested)}, so nothing coarser "
            "than int8 was tried there; allow more minutes."
        )


def _unseen(sites: list[Site], original: SizedModel, evaluator: Evaluator) -> list[Site]:
    """Of the maps of one part."""
    job = evaluator.job

    def error_rises(site: Site, least: float) -> bool:
        _use_without([site], original, evaluator)
        return _error_exceeds(least, evaluator)

    def score_falls(without: list[Site]) -> bool:
        _use_without(without, original, evaluator)
        return _fall_of_score(evaluator) > _tolerance(evaluator)

    if evaluator.judge.holds_error:
        least = SEEN_FROM * job.max_error if job.error else min(SEEN_FROM * job.max_error, SURELY_SEEN)
        return [site for site in sites if not error_rises(site, least)]
    if len(original.parts) > 1 and not score_falls(sites):
        return sites
    # A score may rightly not care for one map of a layer that it needs. Only a map that nothing shows is suspect.
    return [site for site in sites if not error_rises(site, 0.0) and not score_falls([site])]


def _error_exceeds(least: float, evaluator: Evaluator) -> bool:
    job, held_back = evaluator.job, evaluator.held_back

    def shows(count: int | None) -> bool:
        if job.error is not None:
            return held_back.error(count).value > least
        tally = held_back.tally(count)
        return any(
            not least or name not in tally.decisions or tally.changed(name) * job.max_error >= LEAST_CHANGES
            for name, error in tally.errors(held_back.magnified).items()
            if error.guarded > least
        )

    try:
        return shows(QUICK_LOOK) or (len(held_back.samples) > QUICK_LOOK and shows(None))
    except OutOfTimeError:
        raise
    except Exception:  # the model, or the user's measure, cannot do without it
        return True


def _fall_of_score(evaluator: Evaluator) -> float:
    try:
        fall = evaluator.judge.original_score - evaluator.score("a model without some of its matrices")  # type: ignore[operator]
    except ScoreError:
        return math.inf
    return math.inf if math.isnan(fall) else fall


def _tolerance(evaluator: Evaluator) -> float:
    """A score that falls by no more shows nothing."""
    judge = evaluator.judge
    rounding = next((abs(judge.drop(each)) for each in judge.trials if each.is_lossless), 0.0)
    return max(min(0.1 * evaluator.job.max_drop, 0.01 * abs(judge.original_score or 0)), ROUNDING_ROOM * rounding)


def _tell(blind: Mapping[str, Site], stepped: list[str], evaluator: Evaluator, log: Log) -> None:
    plan, holds_error = evaluator.job.plan, evaluator.judge.holds_error
    measure = "the error on the held-back samples" if holds_error else "score"
    if not holds_error:
        remedy = "pass a score= that depends on it"
    elif any(site.part in stepped for site in blind.values()):
        remedy = "no sample exercises the state, so give longer sequences, or carry it with call= (for ONNX, state=)"
    else:
        remedy = (
            "give more samples, return what it computes (logits, not only ids) through call=, or pass error= or score="
        )
    found = f"{measure} hardly moves if {listed(list(blind), 'or')} is set to zero"
    asked = plan is not None and any(
        not Choice.of(recipe).is_lossless for name, recipe in plan.maps.items() if name in blind
    )
    if asked:
        log.warn(f"The plan changes what the check cannot see: {found}. To have it checked, {remedy}")
    elif plan is None:
        log.notes[:] = [note for note in log.notes if not note.startswith(KEPT_EXACT)]  # it named fewer maps
        log.note(f"{KEPT_EXACT}: {found}. To have it checked, {remedy}.")


def _use_without(sites: Iterable[Site], original: SizedModel, evaluator: Evaluator) -> None:
    """The parts that lose no map are the originals in the engine, which a host has ready."""
    parts: dict[str, Part] = dict(original.parts)
    zeros = {site.name: site for site in sites}
    for name in dict.fromkeys(site.part for site in zeros.values()):
        maps = {key: _zero(found) for key, found in maps_of(parts[name], name).items() if key in zeros}
        parts[name] = with_maps(parts[name], maps, name)
    evaluator.host.use(parts)


def _zero(linear_map: LinearMap) -> LinearMap:
    """Its last factor is zero, and it keeps the form that its module holds."""
    *earlier, last = linear_map.factors
    assert isinstance(last, Dense)
    return replace(linear_map, factors=(*earlier, Dense(np.zeros_like(last.values, np.float32), None, last.each_gate)))
