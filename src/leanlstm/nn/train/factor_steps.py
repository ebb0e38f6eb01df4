"""Makes an optimiser move the product of two factors about as fast as it would have moved the matrix.

A step in one factor is multiplied by the other, and so is its gradient. Once a matrix has grown, a rate that suited it
is therefore several times too high for its factors. Here the optimiser sees each factor as if the other had directions
of one `LENGTH`: the gradient is scaled to that before its step, and the step after it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

Factors = tuple[Tensor, Tensor]
"""`down` and `up`."""

LENGTH = 2**0.5  # over 1, since factors can follow only a part of their matrix's gradient


@torch.no_grad()
def scale_gradients(pairs: Sequence[Factors]) -> None:
    for factor, scale in _scales(pairs):
        if factor.grad is not None:
            factor.grad.mul_(scale)


@contextmanager
def scaled_step(pairs: Sequence[Factors]) -> Iterator[None]:
    """Scales whatever is added to the factors inside."""
    before = [(factor.detach(), factor.detach().clone(), scale) for factor, scale in _scales(pairs)]
    yield
    for factor, old, scale in before:
        torch.lerp(old, factor, scale, out=factor)


def _scales(pairs: Sequence[Factors]) -> Iterator[tuple[Tensor, Tensor]]:
    for down, up in pairs:
        for factor, other, axis in (down, up, 0), (up, down, 1):
            # A short direction is sped up no further, as the product of two long steps would then outweigh both.
            yield factor, LENGTH / other.detach().norm(dim=axis).clamp(min=1).unsqueeze(1 - axis)
