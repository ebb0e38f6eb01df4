"""Makes a new input from two, for a teacher to answer. A student that only sees the training set learns it by heart."""

import random
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from leanlstm.pytorch import compat

pytree = compat.pytree()

MOST_SHAPES = 256
GAIN_SPREAD, OTHER_SPREAD = 0.5, 0.7  # of a wide mixture: of the logarithm of its own weight, and of the other's weight


class Mixer:
    """It mixes an input with the latest one of the same shapes, and so need not know which axis is the batch."""

    def __init__(self, seed: int) -> None:
        self._random, self._generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self._latest: dict[object, list[Any]] = {}

    def mixed(self, sample: Any, *, widely: bool = False) -> Any | None:
        """None if there is nothing to mix it with. It lies between the two, unless they are mixed `widely`."""
        leaves, layout = pytree.tree_flatten(sample, lambda each: isinstance(each, PackedSequence))
        key = tuple((each.shape, each.dtype) if isinstance(each, Tensor) else None for each in leaves)
        others = self._latest.pop(key, None)
        self._latest[key] = [each.clone() if isinstance(each, Tensor) else each for each in leaves]
        if len(self._latest) > MOST_SHAPES:
            del self._latest[next(iter(self._latest))]
        if others is None or not any(map(_can_mix, leaves)):
            return None
        share, place = self._random.uniform(0, 0.5), self._random.random()

        def blend(own: Tensor, other: Tensor) -> Tensor:
            if not own.is_floating_point():
                return _spliced(own, other, share, place)
            return self._wide(own, other) if widely else torch.lerp(own, other, share)

        pairs = zip(leaves, others, strict=True)
        return pytree.tree_unflatten([blend(a, b) if _can_mix(a) else a for a, b in pairs], layout)

    def _wide(self, own: Tensor, other: Tensor) -> Tensor:
        """Each feature gets weights of its own, about its mean.

        In a training set, features keep their sizes and move together. Later inputs need not, and a small student
        that has come to rely on it then strays from its teacher.
        """
        features = own.shape[-1] if own.ndim > 2 else 1  # the last of two axes may be time
        gains, weights = torch.randn(2, features, generator=self._generator, device="cpu").to(own)
        mean = own.reshape(-1, features).nanmean(0)
        wide = mean + (GAIN_SPREAD * gains).exp() * (own - mean) + OTHER_SPREAD * weights * (other - mean)
        return wide if (own < 0).any() else wide.clamp_(min=0)  # the model may take its logarithm


def _can_mix(leaf: Any) -> bool:
    """Lengths and masks stay as they are."""
    return isinstance(leaf, Tensor) and leaf.ndim > 1 and leaf.dtype is not torch.bool


def _spliced(own: Tensor, other: Tensor, share: float, place: float) -> Tensor:
    """Ids take a stretch of the other's, along the longest axis."""
    axis = max(range(own.ndim), key=own.size)
    count = round(share * own.shape[axis])
    first, spliced = int(place * (own.shape[axis] - count + 1)), own.clone()
    spliced.narrow(axis, first, count).copy_(other.narrow(axis, first, count))
    return spliced
