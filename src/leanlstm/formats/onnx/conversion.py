"""`accelerate` and `inspect` for an ONNX file."""

import warnings
from functools import partial
from typing import Any

from leanlstm.compress.graphs import recipe_targets, rewrite_parts
from leanlstm.core import Network, Part, Recipe
from leanlstm.core.patterns import Patterns
from leanlstm.formats.onnx import node_timing
from leanlstm.formats.onnx.export import made_up_trials
from leanlstm.formats.onnx.exported import parts_in, record_in
from leanlstm.formats.onnx.graphs import fixed_sizes
from leanlstm.formats.onnx.long_inputs import long_inputs
from leanlstm.formats.onnx.nodes import is_quantised
from leanlstm.formats.onnx.placement import best_session
from leanlstm.formats.onnx.protos import described, holders, serialised
from leanlstm.formats.onnx.reading import Source, name_of, read_model
from leanlstm.formats.onnx.session import NODES, Session
from leanlstm.formats.onnx.survey import Survey, survey
from leanlstm.inspection.layers import (
    Entry,
    Inspection,
    dense_bytes,
    inspect_packed,
    inspect_parts,
    kind_of,
    with_provenance,
)

QUANTISED = (
    "was quantised by ONNX Runtime. The engine rounds in a way of its own, so the numbers will differ a little; "
    "leanlstm.optimize checks by how much"
)
LEAST_SPEED_UP = 0.97


def accelerate(
    source: Source, recipe: Recipe | None, *, threads: int, include: Patterns, exclude: Patterns, options: Any
) -> Session:
    """Nodes that `include` names go into the engine untimed."""
    found = survey(source, include, exclude, options)
    wider = _wider_session(found, threads, recipe) if include is exclude is None else None
    if wider is None or wider.placement == NODES:
        found.require_lstm()
    networks, skipped = found.networks, dict(found.skipped if wider is None else wider.skipped)
    quantised = {name: target.network for name, target in found.targets.items() if is_quantised(target.node)}
    if quantised:
        warnings.warn(f"leanlstm: {next(iter(quantised))} {QUANTISED}", stacklevel=3)
    linear = {} if wider is None or recipe is None else _beyond_the_nodes(wider)
    parts = rewrite_parts(quantised, Recipe("int8")) if recipe is None else rewrite_parts(networks | linear, recipe)
    networks |= {name: part for name, part in parts.items() if isinstance(part, Network)}
    if wider is not None and linear:  # it may be the linear layers that gain
        return found.session(parts, threads, wider.placement)
    values = described(found.model) if include is None else {}
    for name, target in found.targets.items() if include is None else ():
        sizes = fixed_sizes(values.get(x.name)) if (x := target.node.inputs[0]) else []
        speed = node_timing.speed_up(found.model, target, networks[name], sizes, threads)
        if speed < LEAST_SPEED_UP:
            skipped[name] = (
                f"is left to ONNX Runtime, as the engine ran at {speed:.2f} times its speed; include= forces it"
            )
            del networks[name]
    if left := [f"{name} {reason}" for name, reason in skipped.items() if name not in found.unwanted]:
        more = f" (and {len(left) - 1} more; see leanlstm.inspect)" if left[1:] else ""
        warnings.warn(f"leanlstm: {left[0]}{more}", stacklevel=3)
    if wider is not None and networks.keys() == found.targets.keys():
        return found.session(networks, threads, wider.placement)
    return Session(found.with_operators(networks), networks, skipped, threads=threads, options=options)


def _wider_session(found: Survey, threads: int, recipe: Recipe | None) -> Session | None:
    """With more than the recurrent nodes in the engine. That can be checked only if the graph takes made-up inputs."""
    if not (found.targets or found.spelled_out):
        return None
    nodes = found.session(found.networks, threads)
    if not (calls := [trial.feeds for trial in made_up_trials(nodes)]):
        return None
    best = partial(best_session, found, nodes, calls, long=list(long_inputs(nodes, calls[0])))
    # A recipe reaches the same layers on every machine, so no timing may decide whether they are in the engine.
    if recipe is not None and _beyond_the_nodes(untimed := best(timed=False)):
        return untimed
    return best(timed=True)


def _beyond_the_nodes(session: Session) -> dict[str, Part]:
    """What a recipe is for: the wide linear layers, and the layers that were read from loops."""
    graphs = [session.engine] if session.engine else [slot.engine for slot in session.region_slots]
    found = {name: part for each in graphs for name, part in recipe_targets(each.graph).items()}
    return {name: part for name, part in found.items() if name not in session.slots}


def inspect(model: Source | Session) -> Inspection:
    if isinstance(model, Session):
        return inspect_packed(model, len(model.graph), "the ONNX graph")
    exported = read_model(model, as_exported=True)
    if parts := parts_in(exported, name_of(model)):
        return with_provenance(inspect_parts(parts, {}, len(serialised(exported)), converted=True), record_in(exported))
    found = survey(model)
    entries = []
    for name, target in found.targets.items():
        notes = (f"lies inside {', '.join(holders(target.node))}",) if holders(target.node) else ()
        entries.append(Entry(name, kind_of(target.network), None, False, dense_bytes(target.network), 0, notes))
    report = Inspection(tuple(entries), found.skipped, len(serialised(found.model)), "the ONNX graph")
    return with_provenance(report, record_in(exported))
