"""How closely an exported graph has to agree with the model that it came from.

A file holds rounded weights as float32, and does not round activations. A tolerance wide enough for that difference
would hide faults, so the strict comparison is with the engine on the file's own weights.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from leanlstm.core import Affine, Dense, Dynamic, LinearMap, Part, maps_of, with_maps
from leanlstm.core.network import with_fast_activations

TOLERANCE = 1e-4  # of each value; relative to the output's largest where that exceeds 1
ROUNDED_TOLERANCE = 0.1  # relative L2 error of each output, against an engine that rounds activations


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
    for name, ours, theirs in zip(names, found, expected, strict=True):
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
    if expected.dtype.kind != "f":
        return None if np.array_equal(found, expected) else f"{name} has other values in {place} than in the model"
    limit = TOLERANCE * float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
    wrong = ~np.isclose(found, expected, rtol=0, atol=limit, equal_nan=True)
    if wrong.any():
        return f"{name} differs by {np.abs(found[wrong] - expected[wrong]).max():.3g}, where {limit:.3g} is allowed"
    return None
