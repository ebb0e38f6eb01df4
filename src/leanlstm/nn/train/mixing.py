"""Makes a new input from two, for a teacher to answer. A student that only sees the training set learns it by heart."""

import random
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from leanlstm.adapters.pytorch import compat

pytree = compat.pytree()

MOST_SHAPES = 256


class Mixer:
    """It mixes an input with the latest one of the same shapes, and so need not know which axis is the batch."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._latest: dict[object, list[Any]] = {}

    def mixed(self, sample: Any) -> Any | None:
        """None if there is nothing to mix it with. The larger share of the result is the sample's own."""
        leaves, layout = pytree.tree_flatten(sample, lambda each: isinstance(each, PackedSequence))
        key = tuple((each.shape, each.dtype) if isinstance(each, Tensor) else None for each in leaves)
        others = self._latest.pop(key, None)
        self._latest[key] = [each.clone() if isinstance(each, Tensor) else each for each in leaves]
        if len(self._latest) > MOST_SHAPES:
            del self._latest[next(iter(self._latest))]
        if others is None or not any(map(_can_mix, leaves)):
            return None
        share, place = self._random.uniform(0, 0.5), self._random.random()
        pairs = zip(leaves, others, strict=True)
        return pytree.tree_unflatten([_blend(a, b, share, place) if _can_mix(a) else a for a, b in pairs], layout)


def _can_mix(leaf: Any) -> bool:
    """Lengths and masks stay as they are."""
    return isinstance(leaf, Tensor) and leaf.ndim > 1 and leaf.dtype is not torch.bool


def _blend(own: Tensor, other: Tensor, share: float, place: float) -> Tensor:
    """Floats are averaged. Ids take a stretch of the other's, along the longest axis."""
    if own.is_floating_point():
        return torch.lerp(own, other, share)
    axis = max(range(own.ndim), key=own.size)
    count = round(share * own.shape[axis])
    first, spliced = int(place * (own.shape[axis] - count + 1)), own.clone()
    spliced.narrow(axis, first, count).copy_(other.narrow(axis, first, count))
    return spliced
