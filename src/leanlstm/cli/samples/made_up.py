"""Feeds to time a model on, where there are no samples."""

from itertools import product
from typing import Any

import numpy as np

from leanlstm.calls.feeds import Feeds, Input, inputs_of
from leanlstm.calls.sessions import Runnable
from leanlstm.cli.common import CommandError
from leanlstm.cli.samples.arrays import MOST_BYTES
from leanlstm.cli.samples.probe import oddness
from leanlstm.core.arrays import Array

STEPS = 32
MOST_OPEN_SIZES = 6


def made_up_feeds(session: Runnable) -> Feeds:
    """Each open size is 1 or STEPS, whichever gives the LSTMs one sequence."""
    inputs = inputs_of(session)
    # Open sizes of one name are equal, and each of those without a name stands alone.
    axes: dict[str, list[Any]] = {
        each.name: [(each.name, at) if size in (None, "") else size for at, size in enumerate(each.shape)]
        for each in session.get_inputs()
    }
    unknown = list(dict.fromkeys(size for sizes in axes.values() for size in sizes if not isinstance(size, int)))
    tried, problem = [], "it leaves too many sizes open"
    for choice in product((1, STEPS), repeat=len(unknown)) if len(unknown) <= MOST_OPEN_SIZES else ():
        chosen: dict[Any, int] = dict(zip(unknown, choice, strict=True))
        try:
            feeds = {name: _values(inputs[name], [chosen.get(size, size) for size in axes[name]]) for name in inputs}
            tried.append((oddness(session, feeds), feeds))
        except ValueError as error:
            problem = str(error)
    if not tried:
        raise CommandError(f"give real inputs with --samples, as made-up ones do not work for this model: {problem}")
    return min(tried, key=lambda each: each[0])[1]


def _values(wanted: Input, shape: list[int]) -> Array:
    if 8 * np.prod(shape, dtype=float) > MOST_BYTES:
        raise ValueError(f"{wanted.name} {wanted.shown_shape} is too large")
    if wanted.dtype.kind == "f":
        return np.asarray(np.random.default_rng(0).standard_normal(shape), wanted.dtype)
    if wanted.dtype.kind == "b" or (wanted.dtype.kind in "iu" and len(shape) > 1):
        return np.ones(shape, wanted.dtype)  # a full mask, or a token that any vocabulary has
    raise ValueError(f"the value of {wanted.name} may decide what it does, as a length or a rate would")
