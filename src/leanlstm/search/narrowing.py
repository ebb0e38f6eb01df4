"""Finds the narrowest good widths that keep to the budget. The search for forms then starts from those."""

import math
from collections.abc import Iterable, Mapping
from functools import partial

from leanlstm.core import Part
from leanlstm.core.plan import checked_widths
from leanlstm.machine.widths import next_good_width
from leanlstm.search.clock import OutOfTimeError
from leanlstm.search.host import Trainer
from leanlstm.search.readers import NOT_TRACED, trace
from leanlstm.search.recovery import LARGEST_ERROR, LEAST_ROUND, training_step
from leanlstm.search.units import narrow
from leanlstm.search.wording import hint
from leanlstm.search.workshop import Workshop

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


def find_layers(shop: Workshop) -> None:
    """Fills in those that can be narrowed, if widths matter, and takes up the small linear layers that read them."""
    plan, host = shop.job.plan, shop.host
    if not (shop.job.allows("width") if plan is None else plan.widths):
        return
    if plan is None and _seconds_to_narrow(shop.basis.widths.values()) > shop.clock.left / ROUNDS:
        shop.width_reasons = dict.fromkeys(shop.basis.widths, NO_TIME)
    elif not (few := shop.few).has_outputs:
        shop.width_reasons = dict.fromkeys(shop.basis.widths, "the model has no output by which to trace what reads it")
    else:
        with shop.clock.at_most(TRACING_SHARE if plan is None else 1):
            shop.layers, shop.width_reasons = trace(host, shop.samples.request, lambda: few.error().guarded)
    readers = {part for layer in shop.layers.values() for part in layer.readers.values()}
    shop.take_up({name: part for name, part in host.small_parts.items() if name in readers - shop.basis.parts.keys()})


def find_widths(shop: Workshop, trainer: Trainer | None) -> None:
    """Leaves the narrowest basis that passed in `shop`."""
    for name, layer in list(shop.layers.items()):
        own = [site for site in shop.basis.sites.values() if site.part == layer.part or site.name in layer.readers]
        if unchecked := next((site for site in own if not site.checked), None):
            del shop.layers[name]
            shop.width_reasons[name] = f"the check is not known to notice changes to {unchecked.name}"
    shop.width_reasons |= dict.fromkeys(shop.layers, NO_TIME)
    if (
        not shop.layers
        or _seconds_to_narrow(shop.basis.widths[name] for name in shop.layers) > shop.clock.left / ROUNDS
    ):
        return
    rungs, checked = _rungs(shop), len(shop.judge.trials)
    passed = -1
    # Without training, only units that are idle or repeat others can go.
    while (
        passed + 1 < len(rungs)
        and shop.clock.left > (1 - TIME_SHARE) * shop.clock.total
        and shop.clock.fits("narrow", "check")
    ):
        shop.announce(f"checking {_described(rungs[passed + 1])}")
        if not _adopt(shop, _narrowed(shop, rungs[passed + 1], None), trained=False):
            break
        passed += 1
    if trainer is not None and shop.job.train is not None and _share_of_work(shop) >= LEAST_WORK:
        passed = _train_down(shop, trainer, rungs, passed)
    if passed + 1 == len(rungs):
        shop.width_reasons |= dict.fromkeys(shop.layers, "no narrower layer is faster")
    elif any(not shop.judge.passes(trial, error_share=ERROR_SHARE) for trial in shop.judge.trials[checked:]):
        shop.width_reasons |= dict.fromkeys(shop.layers, "no narrower one that was tried kept to the budget")


def planned_widths(shop: Workshop, widths: Mapping[str, int]) -> dict[str, int]:
    """Those that narrow something. Whatever cannot be done is an error."""
    known = shop.basis.widths
    for name, width in checked_widths(widths).items():
        if name not in known:
            remedy = hint(name, known, "layers")
            raise ValueError(f"the plan gives a width to {name!r}, a layer that the model lacks; {remedy}")
        if width > known[name]:
            raise ValueError(f"the plan gives {name} a width of {width}, but it has only {known[name]} units")
        if width < known[name] and shop.width_reasons.get(name) == NOT_TRACED:
            raise OutOfTimeError
        if width < known[name] and name not in shop.layers:
            raise ValueError(f"the plan cannot narrow {name}: {shop.width_reasons[name]}")
    return {name: int(width) for name, width in widths.items() if width < known[name]}


def follow_widths(shop: Workshop, trainer: Trainer | None, widths: Mapping[str, int]) -> None:
    """Leaves a basis of those widths in `shop`, trained for half the time if it does not pass as it is."""
    shop.announce(f"narrowing to {_described(widths)}")
    parts = _narrowed(shop, widths, None)
    if _adopt(shop, parts, trained=False):
        return
    best = shop.judge.trials[-1]
    seconds = shop.clock.left / 2 - shop.clock.longest("narrow", "check")
    if trainer is not None and seconds > training_step(shop):
        parts = _narrowed(shop, widths, trainer)
        changed = {name: part for name, part in parts.items() if part is not shop.basis.parts[name]}
        basis = shop.derive(parts | _trained(shop, trainer, changed, seconds), trained=True)
        best = min(best, shop.check(basis.exact, basis=basis), key=shop.judge.harm)
    shop.adopt(best.basis)


def _train_down(shop: Workshop, trainer: Trainer, rungs: list[dict[str, int]], passed: int) -> int:
    """Halves the widths while they pass, and then tries the step between."""
    end, failed = shop.clock.left * (1 - TIME_SHARE), len(rungs)
    for rounds_left in range(ROUNDS, 0, -1):
        check = shop.clock.longest("check")
        seconds = (shop.clock.left - end) / rounds_left - shop.clock.longest("narrow", "check")
        if failed - passed == 1 or seconds < max(LEAST_ROUND * check / 2, 2 * training_step(shop)):
            break
        index = min(passed + 2, failed - 1)
        shop.announce(f"training {_described(rungs[index])}")
        if _adopt(shop, _trained(shop, trainer, _narrowed(shop, rungs[index], trainer), seconds), trained=True):
            passed = index
        else:
            failed = index
    return passed


def _narrowed(shop: Workshop, widths: Mapping[str, int], trainer: Trainer | None) -> dict[str, Part]:
    with shop.clock.step("narrow", guess=_seconds_to_narrow(shop.basis.widths[name] for name in widths)):
        seconds = min(PULL_SECONDS, shop.clock.total / 100)
        return narrow(
            shop.basis, shop.layers, widths, None if trainer is None else partial(trainer.pulls, seconds=seconds)
        )


def _trained(shop: Workshop, trainer: Trainer, parts: Mapping[str, Part], seconds: float) -> dict[str, Part]:
    return trainer.train(parts, seconds, min(shop.plain_error(parts), LARGEST_ERROR), {})


def _adopt(shop: Workshop, parts: Mapping[str, Part], *, trained: bool) -> bool:
    """Checks `parts`, and goes on from them if they pass."""
    basis = shop.derive(parts, trained=trained)
    passes = shop.judge.passes(shop.check(basis.exact, basis=basis), error_share=ERROR_SHARE)
    if passes:
        shop.adopt(basis)
    return passes


def _rungs(shop: Workshop) -> list[dict[str, int]]:
    def good(width: int, share: float) -> int:
        least = max(math.ceil(share * width), LEAST_WIDTH)
        if shop.job.machine is not None or shop.clock.total < PROFILED_FROM * max(width / 512, 1):
            return min(width, least + -least % LEAST_WIDTH)
        return next_good_width(least, width)

    full = {name: shop.basis.widths[name] for name in shop.layers}
    rungs = [full]
    for share in SHARES:
        if (widths := {name: good(width, share) for name, width in full.items()}) != rungs[-1]:
            rungs.append(widths)
    return rungs[1:]


def _seconds_to_narrow(widths: Iterable[int]) -> float:
    return sum(SECONDS_PER_CUBE * width**3 for width in widths)


def _share_of_work(shop: Workshop) -> float:
    parts, basis = {layer.part for layer in shop.layers.values()}, shop.original
    work = {site: basis.costs.multiply_adds(site) for site in basis.sites.values()}
    return sum(count for site, count in work.items() if site.part in parts) / (sum(work.values()) or 1)


def _described(widths: Mapping[str, int]) -> str:
    return f"a width of {' and '.join(map(str, dict.fromkeys(widths.values())))}"
