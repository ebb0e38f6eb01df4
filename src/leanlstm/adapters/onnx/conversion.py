"""`accelerate` and `inspect` for an ONNX file."""

import warnings
from functools import cache, partial
from typing import Any

from leanlstm.adapters.inspection import Entry, Inspection, dense_bytes, inspect_packed, kind_of
from leanlstm.adapters.onnx import node_timing
from leanlstm.adapters.onnx.export import made_up_trials
from leanlstm.adapters.onnx.graphs import fixed_sizes
from leanlstm.adapters.onnx.long_inputs import long_inputs
from leanlstm.adapters.onnx.nodes import is_quantised
from leanlstm.adapters.onnx.placement import best_session
from leanlstm.adapters.onnx.reading import Source
from leanlstm.adapters.onnx.session import NODES, Placement, Session
from leanlstm.adapters.onnx.survey import Survey, survey
from leanlstm.adapters.patterns import Patterns, listed, lossy_choice
from leanlstm.compress import check_rank, rewrite_part
from leanlstm.core import Recipe

QUANTISED = (
    "was quantised by ONNX Runtime. The engine rounds in a way of its own, so the numbers will differ a little; "
    "leanlstm.optimize checks by how much"
)
LEAST_SPEED_UP = 0.97


def accelerate(
    source: Source, recipe: Recipe | None, *, threads: int, include: Patterns, exclude: Patterns, options: Any
) -> Session:
    """Nodes that `include` names go into the engine untimed. The recipe is for the recurrent nodes alone."""
    include = None if include is None else listed(include)  # it is read twice, and may be an iterator
    found = survey(source, include, exclude, options)
    found.require_lstm()
    networks, skipped = found.networks, dict(found.skipped)
    rewritten = cache(partial(rewrite_part, recipe=recipe or Recipe("int8")))  # nodes may share a network
    chosen = [name for name, target in found.targets.items() if is_quantised(target.node)]
    if chosen:
        warnings.warn(f"leanlstm: {chosen[0]} {QUANTISED}", stacklevel=3)
    if recipe is not None:
        chosen = lossy_choice({name: each.kind for name, each in networks.items()}, include, found.named_by)
        check_rank([networks[name] for name in chosen], recipe)
    networks |= {name: rewritten(networks[name]) for name in chosen}
    sizes = fixed_sizes(found.model) if include is None else {}
    for name, target in found.targets.items() if include is None else ():
        speed = node_timing.speed_up(found.model, target, networks[name], sizes.get(target.node.input[0], []), threads)
        if speed < LEAST_SPEED_UP:
            skipped[name] = (
                f"is left to ONNX Runtime, as the engine ran at {speed:.2f} times its speed; include= forces it"
            )
            del networks[name]
    if left := [f"{name} {reason}" for name, reason in skipped.items() if name not in found.unwanted]:
        more = f" (and {len(left) - 1} more; see leanlstm.inspect)" if left[1:] else ""
        warnings.warn(f"leanlstm: {left[0]}{more}", stacklevel=3)
    if include is exclude is None and networks.keys() == found.targets.keys():
        return found.session(networks, threads, _placement(found, threads))
    return Session(found.with_operators(networks), networks, skipped, threads=threads, options=options)


def _placement(found: Survey, threads: int) -> Placement:
    """Without samples, the engine can be compared with ONNX Runtime only where the graph takes made-up inputs."""
    nodes = found.session(found.networks, threads)
    calls = [trial.feeds for trial in made_up_trials(nodes)]
    if not calls:
        return NODES
    return best_session(found, nodes, calls, rounds=False, long=list(long_inputs(nodes, calls[0]))).placement


def inspect(model: Source | Session) -> Inspection:
    if isinstance(model, Session):
        return inspect_packed(model, len(model.graph), "the ONNX graph")
    found = survey(model)
    entries = []
    for name, target in found.targets.items():
        notes = (f"lies inside {', '.join(target.inside)}",) if target.inside else ()
        entries.append(Entry(name, kind_of(target.network), None, False, dense_bytes(target.network), 0, notes))
    return Inspection(tuple(entries), found.skipped, found.model.ByteSize(), "the ONNX graph")
