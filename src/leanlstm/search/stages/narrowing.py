"""Finds out which layers can be narrowed or dropped, and holds the sizes in a user's plan against that."""

from contextlib import suppress
from dataclasses import dataclass, field

from leanlstm.core import Plan
from leanlstm.core.network import input_maps, networks_in
from leanlstm.core.plan import checked_depths, checked_widths
from leanlstm.search.clock import Clock, OutOfTimeError
from leanlstm.search.evaluator import Evaluator
from leanlstm.search.job import Job
from leanlstm.search.log import Log
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.stages.tracing import NOT_TRACED, Layer, Tracer
from leanlstm.search.wording import hint

NO_TIME = "there was no time to try a narrower one"


@dataclass
class Layers:
    """
    Attributes:
        traced: those that can be narrowed.
        shallow: the networks that can do without their last layers.
        embeddings: by network, the embedding that feeds it alone.
    """

    traced: dict[str, Layer] = field(default_factory=dict)
    shallow: set[str] = field(default_factory=set)
    embeddings: dict[str, str] = field(default_factory=dict)

    @property
    def readers(self) -> set[str]:
        return {part for layer in self.traced.values() for part in layer.readers}

    def leave_out_unchecked(self, sized: SizedModel) -> dict[str, str]:
        """Returns the reason for each."""
        reasons = {}
        for name, layer in list(self.traced.items()):
            reading = {key for reader in layer.readers for key in input_maps(sized.parts[reader], reader)}
            own = [site for site in sized.sites.values() if site.part == layer.part or site.name in reading]
            if unchecked := next((site for site in own if not site.checked), None):
                del self.traced[name]
                self.shallow.discard(layer.part)
                reasons[name] = f"the check is not known to notice changes to {unchecked.name}"
        return reasons


def find_layers(original: SizedModel, evaluator: Evaluator, clock: Clock, log: Log) -> Layers:
    """None, unless sizes matter. The log gets the reason for each other layer."""
    job, host, request, layers = evaluator.job, evaluator.host, evaluator.samples.request, Layers()
    drops = (job.allows("depth") and job.train is not None) if job.plan is None else bool(job.plan.depths)
    if not original.widths or not (drops or (job.allows("width") if job.plan is None else job.plan.widths)):
        return layers
    log.width_reasons = dict.fromkeys(original.widths, NOT_TRACED)
    with suppress(OutOfTimeError):
        clock.require(clock.expected("narrowing", sum(width**3 for width in original.widths.values())))
        if not (few := evaluator.few).has_outputs:
            log.width_reasons = dict.fromkeys(
                original.widths, "the model has no output by which to trace what reads it"
            )
            return layers
        tracer = Tracer(host, request, lambda: few.error().guarded)
        layers.traced, log.width_reasons = tracer.layers()
        layers.shallow = tracer.shallow(layers.traced) if drops else set()
        layers.embeddings = {} if job.train is None else tracer.embeddings(layers.traced)
    return layers


def planned_sizes(
    plan: Plan, original: SizedModel, layers: Layers, job: Job, log: Log
) -> tuple[dict[str, int], dict[str, int]]:
    """The widths and the depths that change something. Whatever cannot be done is an error."""
    widths = original.widths
    depths = {name: len(part.layers) for name, part in networks_in(original.parts).items()}
    for name, width in checked_widths(plan.widths).items():
        if name not in widths:
            remedy = hint(name, widths, "layers")
            raise ValueError(f"the plan gives a width to {name!r}, a layer that the model lacks; {remedy}")
        if width > widths[name]:
            raise ValueError(f"the plan gives {name} a width of {width}, but it has only {widths[name]} units")
    for name, depth in checked_depths(plan.depths).items():
        if name not in depths:
            remedy = hint(name, depths, "modules")
            raise ValueError(f"the plan gives a depth to {name!r}, which the model lacks; {remedy}")
        if depth > depths[name]:
            raise ValueError(f"the plan gives {name} a depth of {depth}, but it has only {depths[name]} layer(s)")
    narrower = {name: int(width) for name, width in plan.widths.items() if width < widths[name]}
    shallower = {name: int(depth) for name, depth in plan.depths.items() if depth < depths[name]}
    if NOT_TRACED in map(log.width_reasons.get, widths if shallower else narrower):
        raise OutOfTimeError
    for name in narrower:
        if name not in layers.traced:
            raise ValueError(f"the plan cannot narrow {name}: {log.width_reasons[name]}")
    for name in shallower:
        if name not in layers.shallow:
            raise ValueError(f"the plan cannot drop layers of {name}: their state is read, or they cannot be narrowed")
        if job.train is None:
            raise ValueError(f"the plan drops layers of {name}, and the rest must be trained afresh; pass train=")
    return narrower, shallower
