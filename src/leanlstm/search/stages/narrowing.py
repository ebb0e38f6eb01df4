"""Finds the narrowest good widths that keep to the budget. The search for forms then starts from those."""

import math
from collections.abc import Iterable, Mapping
from functools import partial

from leanlstm.core import Part
from leanlstm.core.plan import checked_widths
from leanlstm.machine.widths import next_good_width
from leanlstm.search.clock import OutOfTimeError
from leanlstm.search.hosts.protocol import Trainer
from leanlstm.search.stages.recovery import LARGEST_ERROR, LEAST_ROUND, training_step
from leanlstm.search.stages.tracing import NOT_TRACED, trace
from leanlstm.search.stages.units import narrow
from leanlstm.search.state import SearchState
from leanlstm.search.wording import hint

# Of each layer's width; two steps halve it.
SHARES = (3 / 4, 1 / 2, 3 / 8, 1 / 4, 3 / 16, 1 / 8, 3 / 32, 1 / 16, 1 / 32)
LEAST_WIDTH = 8  # one vector; fewer units take as long
TIME_SHARE, ROUNDS = 0.65, 4
TRACING_SHARE = 0.2
NO_TIME = "there was no time to try a narrower one"
PULL_SECONDS = 1.0
PROFILED_FROM = 60  # seconds, more beyond 512 units; a shorter search cannot spare the profile, and takes whole vectors
SECONDS_PER_CUBE = 3e-9  # a guess at the time to choose a layer's units, by the cube of its width
LEAST_WORK = 1 / 3  # of a request's multiply-adds must be in those layers, or training them is not worth its time
ERROR_SHARE = 0.5  # of max_error. Errors add in squares, so most is left for precision, which gains more


def find_layers(search: SearchState) -> None:
    """Fills in those that can be narrowed, if widths matter, and takes up the small linear layers that read them."""
    plan, host = search.job.plan, search.host
    if not (search.job.allows("width") if plan is None else plan.widths):
        return
    if plan is None and _seconds_to_narrow(search.sized.widths.values()) > search.clock.left / ROUNDS:
        search.width_reasons = dict.fromkeys(search.sized.widths, NO_TIME)
    elif not (few := search.few).has_outputs:
        search.width_reasons = dict.fromkeys(
            search.sized.widths, "the model has no output by which to trace what reads it"
        )
    else:
        with search.clock.at_most(TRACING_SHARE if plan is None else 1):
            search.layers, search.width_reasons = trace(host, search.samples.request, lambda: few.error().guarded)
    readers = {part for layer in search.layers.values() for part in layer.readers.values()}
    search.take_up(
        {name: part for name, part in host.small_parts.items() if name in readers - search.sized.parts.keys()}
    )


def find_widths(search: SearchState, trainer: Trainer | None) -> None:
    """Leaves the narrowest sized model that passed in `search`."""
    for name, layer in list(search.layers.items()):
        own = [site for site in search.sized.sites.values() if site.part == layer.part or site.name in layer.readers]
        if unchecked := next((site for site in own if not site.checked), None):
            del search.layers[name]
            search.width_reasons[name] = f"the check is not known to notice changes to {unchecked.name}"
    search.width_reasons |= dict.fromkeys(search.layers, NO_TIME)
    if (
        not search.layers
        or _seconds_to_narrow(search.sized.widths[name] for name in search.layers) > search.clock.left / ROUNDS
    ):
        return
    rungs, checked = _rungs(search), len(search.judge.trials)
    passed = -1
    # Without training, only units that are idle or repeat others can go.
    while (
        passed + 1 < len(rungs)
        and search.clock.left > (1 - TIME_SHARE) * search.clock.total
        and search.clock.fits("narrow", "check")
    ):
        search.announce(f"checking {_described(rungs[passed + 1])}")
        if not _adopt(search, _narrowed(search, rungs[passed + 1], None), trained=False):
            break
        passed += 1
    if trainer is not None and search.job.train is not None and _share_of_work(search) >= LEAST_WORK:
        passed = _train_down(search, trainer, rungs, passed)
    if passed + 1 == len(rungs):
        search.width_reasons |= dict.fromkeys(search.layers, "no narrower layer is faster")
    elif any(not search.judge.passes(trial, error_share=ERROR_SHARE) for trial in search.judge.trials[checked:]):
        search.width_reasons |= dict.fromkeys(search.layers, "no narrower one that was tried kept to the budget")


def planned_widths(search: SearchState, widths: Mapping[str, int]) -> dict[str, int]:
    """Those that narrow something. Whatever cannot be done is an error."""
    known = search.sized.widths
    for name, width in checked_widths(widths).items():
        if name not in known:
            remedy = hint(name, known, "layers")
            raise ValueError(f"the plan gives a width to {name!r}, a layer that the model lacks; {remedy}")
        if width > known[name]:
            raise ValueError(f"the plan gives {name} a width of {width}, but it has only {known[name]} units")
        if width < known[name] and search.width_reasons.get(name) == NOT_TRACED:
            raise OutOfTimeError
        if width < known[name] and name not in search.layers:
            raise ValueError(f"the plan cannot narrow {name}: {search.width_reasons[name]}")
    return {name: int(width) for name, width in widths.items() if width < known[name]}


def follow_widths(search: SearchState, trainer: Trainer | None, widths: Mapping[str, int]) -> None:
    """Leaves a sized model of those widths in `search`, trained for half the time if it does not pass as it is."""
    search.announce(f"narrowing to {_described(widths)}")
    parts = _narrowed(search, widths, None)
    if _adopt(search, parts, trained=False):
        return
    best = search.judge.trials[-1]
    seconds = search.clock.left / 2 - search.clock.longest("narrow", "check")
    if trainer is not None and seconds > training_step(search):
        parts = _narrowed(search, widths, trainer)
        changed = {name: part for name, part in parts.items() if part is not search.sized.parts[name]}
        sized = search.derive(parts | _trained(search, trainer, changed, seconds), trained=True)
        best = min(best, search.check(sized.exact, sized=sized), key=search.judge.harm)
    search.adopt(best.sized)


def _train_down(search: SearchState, trainer: Trainer, rungs: list[dict[str, int]], passed: int) -> int:
    """Halves the widths while they pass, and then tries the step between."""
    end, failed = search.clock.left * (1 - TIME_SHARE), len(rungs)
    for rounds_left in range(ROUNDS, 0, -1):
        check = search.clock.longest("check")
        seconds = (search.clock.left - end) / rounds_left - search.clock.longest("narrow", "check")
        if failed - passed == 1 or seconds < max(LEAST_ROUND * check / 2, 2 * training_step(search)):
            break
        index = min(passed + 2, failed - 1)
        search.announce(f"training {_described(rungs[index])}")
        if _adopt(search, _trained(search, trainer, _narrowed(search, rungs[index], trainer), seconds), trained=True):
            passed = index
        else:
            failed = index
    return passed


def _narrowed(search: SearchState, widths: Mapping[str, int], trainer: Trainer | None) -> dict[str, Part]:
    with search.clock.step("narrow", guess=_seconds_to_narrow(search.sized.widths[name] for name in widths)):
        seconds = min(PULL_SECONDS, search.clock.total / 100)
        return narrow(
            search.sized, search.layers, widths, None if trainer is None else partial(trainer.pulls, seconds=seconds)
        )


def _trained(search: SearchState, trainer: Trainer, parts: Mapping[str, Part], seconds: float) -> dict[str, Part]:
    return trainer.train(parts, seconds, min(search.plain_error(parts), LARGEST_ERROR), {})


def _adopt(search: SearchState, parts: Mapping[str, Part], *, trained: bool) -> bool:
    """Checks `parts`, and goes on from them if they pass."""
    sized = search.derive(parts, trained=trained)
    passes = search.judge.passes(search.check(sized.exact, sized=sized), error_share=ERROR_SHARE)
    if passes:
        search.adopt(sized)
    return passes


def _rungs(search: SearchState) -> list[dict[str, int]]:
    def good(width: int, share: float) -> int:
        least = max(math.ceil(share * width), LEAST_WIDTH)
        if search.job.machine is not None or search.clock.total < PROFILED_FROM * max(width / 512, 1):
            return min(width, least + -least % LEAST_WIDTH)
        return next_good_width(least, width)

    full = {name: search.sized.widths[name] for name in search.layers}
    rungs = [full]
    for share in SHARES:
        if (widths := {name: good(width, share) for name, width in full.items()}) != rungs[-1]:
            rungs.append(widths)
    return rungs[1:]


def _seconds_to_narrow(widths: Iterable[int]) -> float:
    return sum(SECONDS_PER_CUBE * width**3 for width in widths)


def _share_of_work(search: SearchState) -> float:
    parts, sized = {layer.part for layer in search.layers.values()}, search.original
    work = {site: sized.costs.multiply_adds(site) for site in sized.sites.values()}
    return sum(count for site, count in work.items() if site.part in parts) / (sum(work.values()) or 1)


def _described(widths: Mapping[str, int]) -> str:
    return f"a width of {' and '.join(map(str, dict.fromkeys(widths.values())))}"
