"""Simulated quantisation: the rounding of `compress`, in PyTorch's operators so that it runs on any device."""

import torch
from torch import Tensor
from torch.nn import functional

from leanlstm.compress.four_bits import CLIPPINGS
from leanlstm.core import Factor, Sparse
from leanlstm.core.maps.factors import INT4_GROUP, INT4_LEVELS, INT4_MOST_STEP, INT8_LIMIT, INT8_PAIR_LIMIT

TINY = torch.finfo(torch.float32).tiny


def as_rounded(weight: Tensor, factor: Factor) -> Tensor:
    """The values that rounding as in `factor` will give, with the gradient of the unrounded ones.

    Dynamic precision counts as int8, and int16 is too fine to matter.
    """
    if factor.precision in ("float32", "int16"):
        return weight
    values = weight.detach()
    if factor.precision == "float16":
        rounded = values.half().float()
    elif factor.precision == "int4":
        rounded = _sparse_int4(values) if isinstance(factor, Sparse) else _int4(values)
    else:
        rounded = _int8(values)
    return weight + (rounded - values)


def _peaks(values: Tensor) -> Tensor:
    return values.abs().amax(-1, keepdim=True)


def _int8(values: Tensor) -> Tensor:
    pairs = functional.pad(values[:, :-1:2] + values[:, 1::2], (0, 1))  # a lone column has none
    scales = torch.maximum(_peaks(values) / INT8_LIMIT, _peaks(pairs) / INT8_PAIR_LIMIT).clamp_min(TINY)
    return (values / scales).round() * scales


def _int4(values: Tensor) -> Tensor:
    scales = (_peaks(values) / (-INT4_LEVELS[0] * INT4_MOST_STEP)).clamp_min(TINY)
    groups = functional.pad(values / scales, (0, -values.shape[1] % INT4_GROUP)).unflatten(1, (-1, INT4_GROUP))
    signs = torch.where(groups.amax(2, keepdim=True) > -groups.amin(2, keepdim=True), -1.0, 1.0)
    widest = _peaks(groups) / -INT4_LEVELS[0]
    steps = torch.stack([signs * (widest * share).ceil().clamp(1, INT4_MOST_STEP) for share in CLIPPINGS])
    return _closest(groups, steps).flatten(1)[:, : values.shape[1]] * scales


def _sparse_int4(values: Tensor) -> Tensor:
    widest = _peaks(values) / INT4_LEVELS[1]
    return _closest(values, torch.stack([(widest * share).clamp_min(TINY) for share in CLIPPINGS]))


def _closest(groups: Tensor, steps: Tensor) -> Tensor:
    """Each group along the last axis, rounded with that one of its `steps` which loses the least."""
    rounded = (groups / steps).round().clamp(*INT4_LEVELS) * steps
    best = (rounded - groups).square().sum(-1, keepdim=True).argmin(0, keepdim=True)
    return rounded.gather(0, best.expand(1, *groups.shape))[0]
