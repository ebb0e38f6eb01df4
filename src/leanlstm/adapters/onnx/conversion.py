"""`accelerate` and `inspect` for an ONNX file."""

import warnings
from functools import cache, partial

from leanlstm.adapters.inspection import Entry, Inspection, describe
from leanlstm.adapters.onnx import node_timing
from leanlstm.adapters.onnx.session import Session
from leanlstm.adapters.onnx.survey import survey
from leanlstm.adapters.patterns import Patterns, listed, lossy_choice
from leanlstm.compress import check_rank, rewrite_part
from leanlstm.core import Network, Part, Recipe, maps_of
from leanlstm.core.format.atomic import PathLike

LEAST_SPEED_UP = 0.97


def accelerate(path: PathLike, recipe: Recipe | None, *, threads: int, include: Patterns, exclude: Patterns) -> Session:
    """Nodes that `include` names go into the engine untimed."""
    include = None if include is None else listed(include)  # it is read twice, and may be an iterator
    found = survey(path, include, exclude)
    found.require_lstm()
    networks, skipped = found.networks, dict(found.skipped)
    if recipe is not None:
        chosen = lossy_choice({name: each.kind for name, each in networks.items()}, include, found.named_by)
        check_rank([networks[name] for name in chosen], recipe)
        rewritten = cache(partial(rewrite_part, recipe=recipe))  # nodes may share a network
        networks |= {name: rewritten(networks[name]) for name in chosen}
    sizes = node_timing.fixed_sizes(found.model) if include is None else {}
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
    return Session(found.with_operators(networks), networks, skipped, threads=threads)


def inspect(model: PathLike | Session) -> Inspection:
    if isinstance(model, Session):
        entries = [
            Entry(name, _kind(part), describe(part), True, _bytes(part), model.slots[name].engine.nbytes, ())
            for name, part in model.parts.items()
        ]
        return Inspection(tuple(entries), dict(model.skipped), len(model.graph), "the ONNX graph")
    found = survey(model)
    entries = []
    for name, target in found.targets.items():
        notes = (f"lies inside {', '.join(target.inside)}",) if target.inside else ()
        entries.append(Entry(name, _kind(target.network), None, False, _bytes(target.network), 0, notes))
    return Inspection(tuple(entries), found.skipped, found.model.ByteSize(), "the ONNX graph")


def _kind(part: Part) -> str:
    assert isinstance(part, Network)
    first, *rest = part.layers[0]
    return f"{first.kind.family}({part.inputs}, {first.hidden}{', bidirectional' if rest else ''})"


def _bytes(part: Part) -> int:
    """In float32, and dense."""
    return sum(4 * each.inputs * each.outputs for each in maps_of(part).values())
