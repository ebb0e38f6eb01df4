"""Finds out what the check can see, by knocking maps out. A map is changed only as far as the check can see it.

A search would otherwise destroy, at no measured cost, whatever does not move its one number.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from leanlstm.core import Dense, LinearMap, Part, maps_of, with_maps
from leanlstm.core.plan import Choice
from leanlstm.search.clock import OutOfTimeError
from leanlstm.search.judge import ScoreError
from leanlstm.search.sites import Site
from leanlstm.search.state import SearchState
from leanlstm.search.wording import listed, output_name

# An output is held to the budget as it is if at least the second share of its size can change at all, and relative
# to that part of it if less than the first can.
HIDDEN, VISIBLE = 0.1, 0.3
SEEN_FROM = 2.0  # budgets; a map that moves the error by less when it is gone could be all but destroyed
SURELY_SEEN = 0.05  # a relative error that shows a map, however generous the budget
LEAST_CHANGES = 3  # the budget must allow this many changed decisions, or to see none would prove nothing
QUICK_LOOK = 2  # samples, on which most maps show
TIME_SHARE = 0.5
ROUNDING_ROOM = 10  # times what float32 in the engine does to a score; a fall within that shows nothing
KEPT_EXACT = "What the check cannot see was kept in float32"
ONLY_ROUNDED = (
    "The samples do not check {}, so the layers whose values it can show keep all their units and weights. "
    "To have it checked, return its result as well through call=."
)


def knock_out_all(search: SearchState) -> None:
    """Shows which outputs hide their changes, and whether the score can tell a ruined model from the original."""
    judge = search.judge
    if search.job.score is None:
        _use_without(search, search.original.sites.values())
    elif not _score_falls(search, search.original.sites.values(), are_all=True):
        judge.holds_error = True
    if search.job.error is not None:
        return
    try:
        moved = {name: each.value for name, each in judge.held_back.tally().errors().items()}
    except OutOfTimeError:
        raise
    except Exception:  # the model needs its maps even to run
        moved = {}
    variations = judge.held_back.variations()
    for name, share in moved.items():
        if share and (share := min(share, variations.get(name) or 1.0)) < VISIBLE:
            scale = float(np.interp(share, (0, HIDDEN, VISIBLE), (0, HIDDEN, 1)))
            judge.held_back.magnified[name] = 1 / scale
            if judge.holds_error and share < HIDDEN:
                search.notes.append(
                    f"Only {share:.1g} of the size of {output_name(name)} depends on the converted layers; the rest, "
                    "such as a mask or an offset, would hide their errors. So max_error was also held relative to that "
                    "part. To measure the error in another way, pass error=."
                )


def knock_out_each(search: SearchState, sites: Iterable[Site]) -> None:
    """Marks as `checked` those whose loss the check notices. The others stay as they are in any later plan."""
    judge, sites = search.judge, [site for site in sites if site.reached]
    blind: dict[str, Site] = {}
    for site in sites:
        if way := search.host.other_ways.exposed.get(site.part):
            site.exposed = True
            if search.job.plan is None:
                search.note_once(ONLY_ROUNDED.format(way))
    with suppress(OutOfTimeError), search.clock.at_most(TIME_SHARE):
        for part in dict.fromkeys(site.part for site in sites):
            own = [site for site in sites if site.part == part]
            unseen = _unseen(search, own)
            if any(site.role == "recurrent" for site in unseen) and part in search.stepped:
                unseen = own  # their errors would add up in a state that no sample carried
            blind |= {site.name: site for site in unseen}
            for site in own:
                site.checked = site not in unseen
            judge.blind |= blind.keys()
    if blind:
        _tell(search, {name: site for name, site in search.original.sites.items() if name in judge.blind})
    if untested := [site.name for site in sites if not site.checked and site.name not in blind]:
        search.notes.append(
            f"There was no time to see whether the check notices changes to {listed(untested)}, so nothing coarser "
            "than int8 was tried there; allow more minutes."
        )


def _unseen(search: SearchState, sites: list[Site]) -> list[Site]:
    """Of the maps of one part."""
    if search.judge.holds_error:
        return [site for site in sites if not _error_rises(search, site)]
    if len(search.original.parts) > 1 and not _score_falls(search, sites):
        return sites
    # A score may rightly not care for one map of a layer that it needs. Only a map that nothing shows is suspect.
    hidden = [site for site in sites if not _error_rises(search, site, least=0.0)]
    return [site for site in hidden if not _score_falls(search, [site])]


def _error_rises(search: SearchState, site: Site, least: float | None = None) -> bool:
    job, held_back = search.job, search.judge.held_back
    if least is None:
        least = SEEN_FROM * job.max_error if job.error else min(SEEN_FROM * job.max_error, SURELY_SEEN)

    def shows(count: int | None) -> bool:
        if job.error is not None:
            return held_back.error(count).value > least
        tally = held_back.tally(count)
        return any(
            not least or name not in tally.decisions or tally.changed(name) * job.max_error >= LEAST_CHANGES
            for name, error in tally.errors(held_back.magnified).items()
            if error.guarded > least
        )

    _use_without(search, [site])
    try:
        return shows(QUICK_LOOK) or (len(held_back.samples) > QUICK_LOOK and shows(None))
    except OutOfTimeError:
        raise
    except Exception:  # the model, or the user's measure, cannot do without it
        return True


def _score_falls(search: SearchState, sites: Iterable[Site], *, are_all: bool = False) -> bool:
    judge = search.judge
    assert judge.original_score is not None
    _use_without(search, sites)
    try:
        score = judge.score("a model without some of its matrices")
    except ScoreError:
        return True
    assert score is not None
    if are_all:
        judge.note_ruin(score)
    exact = next((each.score for each in judge.trials if each.is_lossless and each.score is not None), None)
    rounding = 0.0 if exact is None else ROUNDING_ROOM * abs(exact - judge.original_score)
    tolerance = max(min(0.1 * search.job.max_drop, 0.01 * abs(judge.original_score)), rounding)
    if not score >= judge.original_score - tolerance:
        return True
    if are_all:
        cause = (
            "Higher must be better, so negate a loss or an error rate"
            if score > judge.original_score + tolerance
            else "It must run the model that it is given, on data that the model does well on"
        )
        search.warn(
            f"score cannot tell a ruined model from the original: it gives {score:.5g} with every matrix zero, "
            f"against {judge.original_score:.5g}. {cause}. "
            f"So the outputs were also held to max_error={search.job.max_error:g}"
        )
    return False


def _tell(search: SearchState, blind: Mapping[str, Site]) -> None:
    measure = "the error on the held-back samples" if search.judge.holds_error else "score"
    if not search.judge.holds_error:
        remedy = "pass a score= that depends on it"
    elif any(site.part in search.stepped for site in blind.values()):
        remedy = "no sample exercises the state, so give longer sequences, or carry it with call= (for ONNX, state=)"
    else:
        remedy = (
            "give more samples, return what it computes (logits, not only ids) through call=, or pass error= or score="
        )
    found = f"{measure} hardly moves if {listed(list(blind), 'or')} is set to zero"
    asked = search.job.plan is not None and any(
        not Choice.of(recipe).is_lossless for name, recipe in search.job.plan.maps.items() if name in blind
    )
    if asked:
        search.warn(f"The plan changes what the check cannot see: {found}. To have it checked, {remedy}")
    elif search.job.plan is None:
        search.notes[:] = [note for note in search.notes if not note.startswith(KEPT_EXACT)]  # it named fewer maps
        search.notes.append(f"{KEPT_EXACT}: {found}. To have it checked, {remedy}.")


def _use_without(search: SearchState, sites: Iterable[Site]) -> None:
    """The parts that lose no map are the originals in the engine, which a host has ready."""
    parts: dict[str, Part] = dict(search.original.parts)
    zeros = {site.name: site for site in sites}
    for name in dict.fromkeys(site.part for site in zeros.values()):
        maps = {key: _zero(found) for key, found in maps_of(parts[name], name).items() if key in zeros}
        parts[name] = with_maps(parts[name], maps, name)
    search.host.use(parts)


def _zero(linear_map: LinearMap) -> LinearMap:
    """Its last factor is zero, and it keeps the form that its module holds."""
    *earlier, last = linear_map.factors
    assert isinstance(last, Dense)
    return replace(linear_map, factors=(*earlier, Dense(np.zeros_like(last.values, np.float32), None, last.each_gate)))
