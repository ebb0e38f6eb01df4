"""What each form of each map costs in one call of the model."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from leanlstm.calls.call import Call
from leanlstm.core import Dense, Sparse
from leanlstm.core.plan import Choice
from leanlstm.machine import Machine, cost_model
from leanlstm.machine.cost_model import Block, Sketch
from leanlstm.machine.map_timing import time_maps
from leanlstm.search.sites import EXACT, Site

SECONDS_PER_TIMING = 0.02


class Load(NamedTuple):
    """A part's work, as so many calls of the shape in which it does the most."""

    steps: int
    batch: int
    calls: float


def load_of(calls: list[Call]) -> Load:
    rows: Counter[tuple[int, int]] = Counter()
    for call in calls:
        steps, batch = (1, len(call.x)) if call.x.ndim == 2 else call.x.shape[:2]
        rows[steps, batch] += steps * batch if call.lengths is None else int(call.lengths.sum())
    (steps, batch), _ = max(rows.items(), key=lambda item: item[1], default=((1, 1), 0))
    return Load(steps, batch, rows.total() / (steps * batch))


def sketch_of(site: Site, choice: Choice) -> Sketch:
    outputs, inputs, precision = site.original.outputs, site.original.inputs, choice.precision
    if choice.rank is None:
        dense = [factor for factor in site.original.factors if isinstance(factor, Dense)]
        blocks = [
            Block(
                len(f.values),
                f.values.shape[1],
                precision,
                f.each_gate or 1,
                f.density if isinstance(f, Sparse) else None,
            )
            for f in dense
        ]
    elif choice.bands:
        bands = (Block(count, rank, precision) for count, rank in choice.bands[::-1])
        lowest = Block(outputs - sum(count for count, _ in choice.bands), choice.rank, precision)
        blocks = [Block(choice.bands[0][1], inputs, precision), lowest, *bands]
    else:
        copies = site.gates if choice.decomposition == "cp" else 1
        blocks = [Block(choice.rank, inputs, precision), Block(outputs // copies, choice.rank, precision, copies)]
    blocks[-1] = replace(blocks[-1], outputs=blocks[-1].outputs // site.groups)
    for index, block in enumerate(blocks):
        if (precision == "int4" and block.copies > 1) or (precision == "dynamic" and index < len(blocks) - 1):
            blocks[index] = replace(block, precision="int8")
        if precision == "int16" and (block.copies > 1 or block.density is not None):
            blocks[index] = replace(block, precision="float16")
    if choice.prunes:
        blocks = [replace(block, density=choice.density) if block.copies == 1 else block for block in blocks]
    if choice.shared and site.role == "input":
        del blocks[0]  # the layer below has computed it
    entries = len(site.table) if choice.table and site.table is not None else 0
    role = "recurrent" if site.role == "gate" else site.role
    return Sketch(role, tuple(blocks), entries, choice.exact or 0, site.kind, len(choice.bands))


class Costs:
    """Seconds by the cost model until `measure` has timed the real kernel, and by that timing from then on.

    Attributes:
        has_ids: whether a table gets the ids of its rows, as in a whole model. Alone it must find them by their values.
    """

    def __init__(self, machine: Machine, sites: Mapping[str, Site], captured: Mapping[str, list[Call]]) -> None:
        self._machine, self.has_ids = machine, False
        self._loads = {name: load_of(calls) for name, calls in captured.items()}
        self._exact_shares = {name: calls[0].exact_share for name, calls in captured.items() if calls}
        self._model_bytes = max(1, sum(site.original.nbytes for site in sites.values() if captured[site.part]))
        self._races: dict[tuple[int, int], list[dict[Sketch, float]]] = {}
        self._timed: dict[str, dict[Sketch, float]] = {}

    def is_used(self, site: Site) -> bool:
        return self._loads[site.part].calls > 0

    def bytes_moved(self, site: Site, choice: Choice) -> int:
        """Of weights, in one request: once a step inside the recurrence, and elsewhere once a call."""
        sketch, load = sketch_of(site, choice), self._loads[site.part]
        nbytes: float = sketch.nbytes * site.groups
        if sketch.table:  # only the rows that are looked up
            nbytes *= min(load.steps * load.batch / sketch.table, 1)
        if choice in site.at_four_bits:
            nbytes += sketch.blocks[-1].weights * (cost_model.DYNAMIC_SHARE - site.at_four_bits[choice]) / 2
        return round(nbytes * load.calls * (load.steps if sketch.looped else 1))

    def predicted(self, site: Site, choice: Choice) -> float:
        sketch, (steps, batch, _) = sketch_of(site, choice), self._loads[site.part]
        return self._in_model(site, sketch, cost_model.predict(self._machine, sketch, steps, batch))

    def saved_by_fast_activations(self, site: Site) -> float:
        """In the cell of that recurrent map."""
        steps, batch, calls = self._loads[site.part]
        return calls * cost_model.saved_by_fast_activations(self._machine, site.original.outputs, steps, batch)

    def seconds(self, site: Site, choice: Choice) -> float:
        sketch = sketch_of(site, choice)
        timed = self._timed.get(site.name, {}).get(sketch)
        seconds = self.predicted(site, choice) if timed is None else self._in_model(site, sketch, timed)
        outputs, inputs = site.original.outputs, site.original.inputs
        return seconds * outputs / (outputs + inputs) if sketch.table and self.has_ids else seconds

    def is_timed(self, site: Site) -> bool:
        return site.name in self._timed

    def measure(self, site: Site, choices: Iterable[Choice], most_seconds: float) -> None:
        """Times the forms side by side, as only then can they be compared. Maps that are alike share one race."""
        steps, batch, _ = self._loads[site.part]
        sketches = list(dict.fromkeys(sketch_of(site, choice) for choice in choices))
        races = self._races.setdefault((steps, batch), [])
        if not any(times.keys() >= set(sketches) for times in races):
            seconds = max(min(SECONDS_PER_TIMING * len(sketches), most_seconds), 1e-3)
            races.append(time_maps(self._machine, sketches, steps, batch, seconds))
        self._timed[site.name] = next(times for times in races if times.keys() >= set(sketches))

    def regime(self, site: Site) -> tuple[str, str]:
        steps, batch, _ = self._loads[site.part]
        model_bytes = max(self._model_bytes, site.original.nbytes)
        return cost_model.regime(self._machine, sketch_of(site, EXACT), steps, batch, model_bytes)

    def _in_model(self, site: Site, sketch: Sketch, alone: float) -> float:
        """The other maps are taken to shrink as much as this one."""
        steps, batch, _ = self._loads[site.part]
        nbytes = sketch.nbytes * min(steps * batch, sketch.table) // sketch.table if sketch.table else sketch.nbytes
        model_bytes = max(self._model_bytes * nbytes // max(site.original.nbytes, 1), nbytes)
        reload = cost_model.reload_seconds(self._machine, nbytes, model_bytes)
        if [(each.precision, each.density) for each in sketch.blocks] == [("float32", None)]:
            alone *= self._exact_shares.get(site.part, 1.0)
        return self._loads[site.part].calls * (alone + reload)
