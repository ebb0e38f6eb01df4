"""Decides how much of a graph the engine runs: all of it, some regions, or only the recurrent nodes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from leanlstm.calls.agreement import mismatch
from leanlstm.calls.feeds import Feeds, leaves
from leanlstm.calls.outputs import Outputs, named_arrays
from leanlstm.compress import rewrite_part
from leanlstm.core import Affine, Part, Recipe
from leanlstm.formats.onnx.graphs import own_nodes
from leanlstm.formats.onnx.importer import import_graph
from leanlstm.formats.onnx.regions import Cutter, Region
from leanlstm.formats.onnx.session import NODES, WHOLE, Placement, Session
from leanlstm.formats.onnx.survey import Survey
from leanlstm.machine import race
from leanlstm.runtime import PackedGraph, pack

RACE, REGION_RACE = 0.1, 0.01  # seconds; slower calls are timed once
LEAST_ON_LONG = 0.85  # of the speed without it; a model that is mostly given short inputs may lose so much on long ones
LEAST_FOR_A_SEARCH = 0.9  # of that speed; a search can do more with the further layers than round them
Request = Callable[[Session], Outputs]


class NotWholeError(ValueError):
    """The graph is not to run wholly in the engine."""


def best_session(
    found: Survey,
    nodes: Session,
    calls: list[Feeds],
    *,
    rounds: bool = False,
    timed: bool = True,
    long: Sequence[Feeds] = (),
) -> Session:
    """The whole graph or else some regions, for a request of these calls. It must keep up on each `long` input."""

    def request(session: Session) -> Outputs:
        return named_arrays(leaves(list(map(session.call, calls))))

    with suppress(NotWholeError):
        if _keeps_up(whole := whole_session(found, nodes, request, rounds=rounds, timed=timed), nodes, long):
            return whole
    regions = region_session(found, nodes, request, rounds=rounds, timed=timed)
    return regions if regions is nodes or _keeps_up(regions, nodes, long) else nodes


def whole_session(found: Survey, nodes: Session, request: Request, *, rounds: bool, timed: bool = True) -> Session:
    """If it gives the same answers as `nodes`, which has only the recurrent nodes in the engine, and no later.

    With `rounds`, its linear layers may yet become int8, and that counts towards its speed.
    """
    if left := [f"{name} {reason}" for name, reason in found.skipped.items() if name not in found.spelled_out]:
        raise NotWholeError(left[0])
    try:
        whole = found.session(found.networks, nodes.threads, WHOLE)
    except ValueError as error:
        raise NotWholeError(str(error)) from None
    if problem := _difference(whole, nodes, request):
        raise NotWholeError(f"the whole graph gave other answers there: {problem}")
    if timed and not _is_faster(whole, nodes, request, RACE, rounds=rounds):
        raise NotWholeError("the whole graph was no faster there")
    return whole


def region_session(found: Survey, nodes: Session, request: Request, *, rounds: bool, timed: bool = True) -> Session:
    """Likewise with each region that is faster by itself. If there is none, it is `nodes`."""
    with suppress(ValueError):
        cutter = Cutter(found.with_operators(found.targets), found.networks)
        with_regions = partial(_session, found, nodes.threads)
        if possible := [each for each in cutter.regions() if _loads(cutter, each, found.networks)]:
            session = with_regions(possible)
            for slot in session.region_slots:
                slot.tap()
            if not _difference(session, nodes, request):
                seen = zip(possible, [slot.untap() for slot in session.region_slots], strict=True)
                faster = [
                    each
                    for each, calls in seen
                    if calls and (not timed or _gains(cutter, each, calls[0], session, rounds))
                ]
                return session if faster == possible else with_regions(faster) if faster else nodes
    return nodes


def _session(found: Survey, threads: int, regions: list[Region]) -> Session:
    return found.session(found.networks, threads, Placement(regions=tuple(regions)))


def _loads(cutter: Cutter, region: Region, networks: Mapping[str, Part]) -> bool:
    try:
        return bool(PackedGraph.of(import_graph(cutter.cut_out(region), networks)).parts)
    except ValueError:  # such as a branch on the values of floats
        return False


def _gains(cutter: Cutter, region: Region, feeds: Any, session: Session, rounds: bool) -> bool:
    """Both ways pay for a call of ONNX Runtime here."""
    model = cutter.cut_out(region)
    own = {str(each.name) for each in own_nodes(model)}
    networks = {name: session.slots[name].engine._unpack() for name in own}
    placement = Placement(regions=(tuple(Cutter(model, networks).variable_nodes),))
    theirs, ours = (Session(model, networks, threads=session.threads, placement=each) for each in (NODES, placement))
    return _is_faster(ours, theirs, lambda each: each.call(feeds), REGION_RACE, rounds=rounds)


def _keeps_up(ours: Session, theirs: Session, inputs: Iterable[Feeds]) -> bool:
    def does_on(feeds: Feeds) -> bool:
        times = race({each: partial(each.call, feeds) for each in (ours, theirs)}, seconds=RACE, summary=min)
        return times[theirs] >= LEAST_ON_LONG * times[ours]

    try:
        return all(
            does_on(feeds) or does_on(feeds) for feeds in inputs
        )  # a slow call is timed once, so a loss is checked
    except ValueError:  # a region refuses it
        return False


def _difference(ours: Session, theirs: Session, request: Request) -> str | None:
    expected = request(theirs)
    try:
        return mismatch(list(expected), list(request(ours).values()), list(expected.values()), "the engine")
    except Exception as error:  # the caller's own code may wrap what the engine refuses
        return str(error)


def _is_faster(
    ours: Session, theirs: Session, request: Callable[[Session], object], seconds: float, *, rounds: bool
) -> bool:
    def gain() -> float:
        calls, times = {each: partial(request, each) for each in (ours, theirs)}, {}
        for each, call in calls.items():
            start = perf_counter()
            call()
            times[each] = perf_counter() - start
        if sum(times.values()) < 2 * seconds:
            times = race(calls, seconds=seconds, summary=min)
        return times[theirs] / times[ours]

    if (exact := gain()) > 1 or not rounds:
        return exact > 1
    packed = ours.packed
    linear = {name: part for name, part in ours.parts.items() if isinstance(part, Affine)}
    ours.plug({name: pack(rewrite_part(part, Recipe("int8")), threads=ours.threads) for name, part in linear.items()})
    rounded = gain()
    ours.plug(packed)
    return math.sqrt(exact * rounded) > LEAST_FOR_A_SEARCH  # either may be what keeps to the budget
