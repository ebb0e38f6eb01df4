"""Joins samples into batches to train on, which is many times faster than training on each alone."""

from collections import defaultdict
from typing import Any

import numpy as np

from leanlstm.calls.feeds import Feeds, inputs_of
from leanlstm.calls.sessions import Runnable

BATCH = 32


def batches_of(samples: list[Any], session: Runnable, seed: int) -> list[Any]:
    """Shuffled. They stay single if they are clips, or if the model takes no batch.

    An input is joined along its first open axis of size 1. One that has none must be the same throughout a batch.
    """
    rng, inputs = np.random.default_rng(seed), inputs_of(session)
    samples = [samples[at] for at in rng.permutation(len(samples))]
    if not isinstance(samples[0], dict):
        return samples

    def axis(name: str, array: Any) -> int | None:
        return next((at for at, size in enumerate(inputs[name].shape) if size is None and array.shape[at] == 1), None)

    def joined(group: list[Feeds]) -> Feeds:
        axes = {name: axis(name, array) for name, array in group[0].items()}
        return {n: group[0][n] if at is None else np.concatenate([x[n] for x in group], at) for n, at in axes.items()}

    alike = defaultdict(list)
    for feeds in samples:
        alike[tuple((x.shape, axis(name, x) is None and hash(x.tobytes())) for name, x in feeds.items())].append(feeds)
    batches = [joined(group[at : at + BATCH]) for group in alike.values() for at in range(0, len(group), BATCH)]
    try:
        session.call(joined(max(alike.values(), key=len)[:2]))
    except ValueError:
        return samples
    return [batches[at] for at in rng.permutation(len(batches))]
