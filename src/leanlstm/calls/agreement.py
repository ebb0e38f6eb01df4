"""How closely a graph or an exported file has to agree with the model that it came from.

A file holds rounded weights as float32, and does not round activations. A tolerance wide enough for that difference
would hide faults, so the strict comparison is with the engine on the file's own weights.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from leanlstm.calls.feeds import Feeds
from leanlstm.core import Affine, Dense, Dynamic, LinearMap, Part, maps_of, with_maps
from leanlstm.core.arrays import Array
from leanlstm.core.network import with_fast_activations
from leanlstm.graph import Graph, reference
from leanlstm.graph.reference import Nudge
from leanlstm.runtime import PackedGraph

TOLERANCE = 1e-4  # of each value; relative to the output's largest where that exceeds 1
ROUNDED_TOLERANCE = 0.1  # relative L2 error of each output, against an engine that rounds activations
NUDGE = 3e-6  # relative to an array's largest value; some ten times what a sum in another order changes
NUDGES = 4  # each is tried both ways, and one of the two breaks nearly any near tie


class Trial(NamedTuple):
    """An input, with the outputs that a graph or a file must give.

    Attributes:
        label: the input, as messages name it.
        expected: the model's outputs without its rounding of activations.
        rounded: its outputs as it is, for a sample of the user's. On noise they would tell nothing.
        advice: ends the message if it fails.
        may_refuse: whether an error passes, since the input may lie outside what was captured.
    """

    label: str
    feeds: Feeds
    expected: Sequence[Any]
    rounded: Sequence[Any] | None = None
    advice: str = ""
    may_refuse: bool = False


def require_agreement(graph: Graph, trials: Iterable[Trial]) -> None:
    """Raises ValueError unless the engine passes them."""
    engine = PackedGraph.of(graph)

    def run(feeds: Feeds) -> Sequence[Array]:
        return engine.run({name: np.array(each, order="C") for name, each in feeds.items()}) or []

    def nearby(feeds: Feeds, nudge: Nudge) -> Sequence[Array]:
        return reference.run(graph, feeds, nudge=nudge)

    if failure := first_failure([port.name for port in graph.outputs], run, nearby, trials, "the engine"):
        raise ValueError(f"it gives other answers there for {failure}")


def first_failure(
    names: Sequence[str],
    run: Callable[[Any], Sequence[Any]],
    nearby: Callable[[Any, Nudge], Sequence[Any]],
    trials: Iterable[Trial],
    place: str,
) -> str | None:
    """The first trial that `run` fails, and how. `nearby` runs the same with its arithmetic disturbed by a nudge.

    Where that moves an output too, rounding decides it, as between two nearly equal scores, and any answer is right.
    """
    for trial in trials:
        try:
            found = run(trial.feeds)
        except ValueError as error:
            if trial.may_refuse:
                continue
            return f"{trial.label}: {error}{trial.advice}"
        expected = list(trial.expected)
        for seed, sign in product(range(NUDGES), (1, -1)):
            if mismatch(names, found, expected):
                nudge = partial(_nudged, np.random.default_rng(seed), sign)
                with suppress(ValueError):
                    others = nearby({name: nudge(each) for name, each in trial.feeds.items()}, nudge)
                    expected[: len(found)] = map(_excused, expected, found, others)
        problem = mismatch(names, found, expected, place)
        if problem := problem or rounded_mismatch(names, found, trial.rounded or ()):
            return f"{trial.label}: {problem}{trial.advice}"
    return None


def _nudged(rng: np.random.Generator, sign: int, values: Array) -> Array:
    if values.dtype.kind != "f":
        return values
    scale = sign * NUDGE * np.abs(values[np.isfinite(values)]).max(initial=0)
    return np.asarray(values + scale * rng.standard_normal(values.shape), values.dtype)


def _excused(expected: Any, found: Any, nudged: Any) -> Any:
    """`expected`, with what was found wherever a nudge moves that."""
    if not all(isinstance(each, np.ndarray) for each in (expected, found, nudged)):
        return expected
    if found.shape != nudged.shape:
        return found
    return np.where(_is_far(nudged, found), found, expected) if expected.shape == found.shape else expected


def unrounded(part: Part) -> Part:
    """What a file computes in place of `part`. A table changes no result, so it is not worth filling."""
    maps = {
        name: LinearMap(tuple(f.holding(f.matrix()) if isinstance(f, Dense) else f for f in found.factors))
        for name, found in maps_of(part).items()
    }
    return with_maps(replace(part, preview=None) if isinstance(part, Affine) else with_fast_activations(part, ()), maps)


def skips_work(parts: Iterable[Part]) -> bool:
    """Whether some part previews logits or has dynamic precision. A file does neither, and so is meant to differ."""
    return any(
        (isinstance(part, Affine) and part.preview is not None)
        or any(isinstance(found.factors[-1], Dynamic) for found in maps_of(part).values())
        for part in parts
    )


def mismatch(
    names: Sequence[str], found: Sequence[Any], expected: Sequence[Any], place: str = "the file"
) -> str | None:
    """The first output that is not within TOLERANCE, in words. `place` is where `found` came from."""
    if len(found) != len(expected):
        return f"{place} has {len(found)} outputs, and the model {len(expected)}"
    for name, ours, theirs in zip(names, found, expected, strict=True):
        if isinstance(theirs, list | dict):  # ONNX's sequences and maps
            ours, theirs = (list(each.values()) if isinstance(each, dict) else each for each in (ours, theirs))
            if len(ours) != len(theirs):
                return f"{name} has {len(ours)} items in {place}, and {len(theirs)} in the model"
            problem = mismatch([name] * len(theirs), ours, theirs, place)
        else:
            problem = _differing(name, np.asarray(ours), np.asarray(theirs), place)
        if problem:
            return problem
    return None


def rounded_mismatch(names: Sequence[str], found: Sequence[Any], expected: Sequence[Any]) -> str | None:
    """Likewise for ROUNDED_TOLERANCE. Rounding may change a decision, so whole numbers and shapes are let be."""
    for name, ours, theirs in zip(names, found, expected, strict=False):
        if isinstance(theirs, np.ndarray) and theirs.dtype.kind == "f" and theirs.shape == ours.shape:
            finite = np.isfinite(theirs)
            error, size = np.linalg.norm(ours[finite] - theirs[finite]), np.linalg.norm(theirs[finite])
            if error > ROUNDED_TOLERANCE * size and _differing(name, ours, theirs, "the file"):
                return (
                    f"{name} differs by {error:.3g} in a norm of {size:.3g}, over the {ROUNDED_TOLERANCE:.0%} allowed "
                    "for the engine's rounding of activations, which a file lacks; export a more precise model"
                )
    return None


def _differing(name: str, found: Any, expected: Any, place: str) -> str | None:
    if found.shape != expected.shape:
        return f"{name} has shape {found.shape} in {place}, and {expected.shape} in the model"
    wrong = _is_far(found, expected)
    if not wrong.any():
        return None
    if expected.dtype.kind != "f":
        return f"{name} has other values in {place} than in the model"
    gap = np.abs(found[wrong] - expected[wrong]).max()
    return f"{name} differs by {gap:.3g}, where {_limit(expected):.3g} is allowed"


def _is_far(found: Array, expected: Array) -> Array:
    if expected.dtype.kind != "f":
        return np.asarray(found != expected)
    return np.asarray(~np.isclose(found, expected, rtol=0, atol=_limit(expected), equal_nan=True))


def _limit(expected: Array) -> float:
    return TOLERANCE * float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
