"""Finds the smallest sizes that keep to the budget. The search for forms then starts from those."""

from collections.abc import Mapping
from contextlib import suppress

from leanlstm.core import Network, Part
from leanlstm.core.plan import checked_depths, checked_widths
from leanlstm.search.clock import OutOfTimeError
from leanlstm.search.hosts.protocol import Trainer
from leanlstm.search.sized_model import layer_widths
from leanlstm.search.stages.depth import trace_depths
from leanlstm.search.stages.embeddings import trace_embeddings, with_embeddings
from leanlstm.search.stages.recovery import training_step
from leanlstm.search.stages.sizing import ERROR_SHARE, described, fresh, good_width, narrowed, seconds_to_narrow
from leanlstm.search.stages.students import Contest
from leanlstm.search.stages.tracing import NOT_TRACED, trace
from leanlstm.search.state import SearchState
from leanlstm.search.wording import hint

# Of each layer's width, tried in turn without training.
SHARES = (3 / 4, 1 / 2, 3 / 8, 1 / 4, 3 / 16, 1 / 8, 3 / 32, 1 / 16, 1 / 32)
TIME_SHARE, ROUNDS = 0.65, 4
TRACING_SHARE = 0.2
NO_TIME = "there was no time to try a narrower one"
LEAST_WORK = 1 / 3  # of a request's multiply-adds must be in those layers, or training them is not worth its time


def find_layers(search: SearchState) -> None:
    """Fills in those that can be narrowed, if widths matter, and takes up the small linear layers that read them."""
    plan, host = search.job.plan, search.host
    drops = (search.job.allows("depth") and search.job.train is not None) if plan is None else bool(plan.depths)
    if not (drops or (search.job.allows("width") if plan is None else plan.widths)):
        return
    if plan is None and seconds_to_narrow(search.sized.widths.values()) > search.clock.left / ROUNDS:
        search.width_reasons = dict.fromkeys(search.sized.widths, NO_TIME)
    elif not (few := search.few).has_outputs:
        search.width_reasons = dict.fromkeys(
            search.sized.widths, "the model has no output by which to trace what reads it"
        )
    else:

        def error() -> float:
            return few.error().guarded

        with search.clock.at_most(TRACING_SHARE if plan is None else 1):
            search.layers, search.width_reasons = trace(host, search.samples.request, error)
            with suppress(OutOfTimeError):
                search.shallow = trace_depths(host, search.samples.request, search.layers) if drops else set()
                if search.job.train is not None:
                    search.embeddings = trace_embeddings(host, search.samples.request, error, search.layers)
    readers = {part for layer in search.layers.values() for part in layer.readers.values()}
    search.take_up(
        {name: part for name, part in host.small_parts.items() if name in readers - search.sized.parts.keys()}
    )


def find_sizes(search: SearchState, trainer: Trainer | None) -> None:
    """Leaves the narrowest sized model that passed in `search`."""
    for name, layer in list(search.layers.items()):
        own = [site for site in search.sized.sites.values() if site.part == layer.part or site.name in layer.readers]
        if unchecked := next((site for site in own if not site.checked), None):
            del search.layers[name]
            search.shallow.discard(layer.part)
            search.width_reasons[name] = f"the check is not known to notice changes to {unchecked.name}"
    search.width_reasons |= dict.fromkeys(search.layers, NO_TIME)
    if (
        not search.layers
        or seconds_to_narrow(search.sized.widths[name] for name in search.layers) > search.clock.left / ROUNDS
    ):
        return
    rungs, checked = _rungs(search) if search.job.allows("width") else [], len(search.judge.trials)
    passed = -1
    # Without training, only units that are idle or repeat others can go.
    while (
        passed + 1 < len(rungs)
        and search.clock.left > (1 - TIME_SHARE) * search.clock.total
        and search.clock.fits("narrow", "check")
    ):
        search.announce(f"checking {described(rungs[passed + 1])}")
        if not _adopt(search, narrowed(search, rungs[passed + 1], None), trained=False):
            break
        passed += 1
    if trainer is not None and search.job.train is not None and _share_of_work(search) >= LEAST_WORK:
        Contest(search, trainer).run()
    if not search.job.allows("width"):
        search.width_reasons.clear()
    elif passed + 1 == len(rungs):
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


def planned_depths(search: SearchState, depths: Mapping[str, int]) -> dict[str, int]:
    """Likewise."""
    known = {name: len(part.layers) for name, part in search.sized.parts.items() if isinstance(part, Network)}
    for name, depth in checked_depths(depths).items():
        if name not in known:
            raise ValueError(
                f"the plan gives a depth to {name!r}, which the model lacks; {hint(name, known, 'modules')}"
            )
        if depth > known[name]:
            raise ValueError(f"the plan gives {name} a depth of {depth}, but it has only {known[name]} layer(s)")
        if depth < known[name] and NOT_TRACED in search.width_reasons.values():
            raise OutOfTimeError
        if depth < known[name] and name not in search.shallow:
            raise ValueError(f"the plan cannot drop layers of {name}: their state is read, or they cannot be narrowed")
        if depth < known[name] and search.job.train is None:
            raise ValueError(
                f"the plan drops layers of {name}, and the rest must be trained afresh; pass train= and loss="
            )
    return {name: int(depth) for name, depth in depths.items() if depth < known[name]}


def follow_sizes(
    search: SearchState, trainer: Trainer | None, widths: Mapping[str, int], depths: Mapping[str, int]
) -> None:
    """Leaves a model of those sizes in `search`, trained for half the time if it does not pass as it is."""
    search.announce(f"narrowing to {described(widths)}" if widths else "dropping layers")
    widths = dict(widths)
    for name, depth in depths.items():  # the last layer that stays takes the place of the last of all
        own = list(layer_widths({name: search.sized.parts[name]}))
        widths |= dict.fromkeys(own[depth:], widths.get(own[depth - 1], search.sized.widths[own[depth - 1]]))
    if _adopt(search, fresh(search, narrowed(search, widths, None), depths), trained=False):
        return
    best = search.judge.trials[-1]
    seconds = search.clock.left / 2 - search.clock.longest("narrow", "check")
    if trainer is not None and seconds > training_step(search):
        parts = fresh(search, narrowed(search, widths, trainer), depths)
        changed = {name: part for name, part in parts.items() if part is not search.sized.parts[name]}
        changed = with_embeddings(search.host, changed, search.embeddings)
        sized = search.derive(parts | trainer.distil(changed, seconds, rate_scale=1.0), trained=True)
        sized.from_scratch = bool(depths)
        best = min(best, search.check(sized.exact, sized=sized), key=search.judge.harm)
    search.adopt(best.sized)


def _adopt(search: SearchState, parts: Mapping[str, Part], *, trained: bool) -> bool:
    """Checks `parts`, and goes on from them if they pass."""
    sized = search.derive(parts, trained=trained)
    passes = search.judge.passes(search.check(sized.exact, sized=sized), error_share=ERROR_SHARE)
    if passes:
        search.adopt(sized)
    return passes


def _rungs(search: SearchState) -> list[dict[str, int]]:
    full = {name: search.sized.widths[name] for name in search.layers}
    rungs = [full]
    for share in SHARES:
        if (widths := {name: good_width(search, width, share) for name, width in full.items()}) != rungs[-1]:
            rungs.append(widths)
    return rungs[1:]


def _share_of_work(search: SearchState) -> float:
    parts, sized = {layer.part for layer in search.layers.values()}, search.original
    work = {site: sized.costs.multiply_adds(site) for site in sized.sites.values()}
    return sum(count for site, count in work.items() if site.part in parts) / (sum(work.values()) or 1)
