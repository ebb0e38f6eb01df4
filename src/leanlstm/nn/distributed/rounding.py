"""A gradient in four bits a value, with error feedback: what rounding takes away is added to the next one."""

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP = 128  # neighbouring values that share a scale
LEVELS = 7  # on either side of zero
SMALL = 16 * GROUP  # up to this many values, each is its own scale: they cost little, and may differ widely in size
SCALE = torch.bfloat16  # it has the range of float32
ROW = GROUP // 2  # bytes
SHARE = (ROW + SCALE.itemsize) / (4 * GROUP)  # of the bytes of float32


def groups_in(gradient: Tensor) -> int:
    return 0 if gradient.numel() <= SMALL else -(-gradient.numel() // GROUP)


def residual_for(gradient: Tensor) -> Tensor:
    return gradient.new_zeros(groups_in(gradient), GROUP, dtype=torch.float32)


def encode(gradient: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """The scales of a flat gradient's groups, and a row of bytes for each whose scale is not 0. Updates `residual`.

    A group without a gradient, as most of an embedding is, gets that scale, and keeps its residual for later.
    """
    if not len(residual):
        return gradient.to(SCALE), gradient.new_empty(0, ROW, dtype=torch.int8)
    missing = residual.numel() - len(gradient)
    groups = (pad(gradient, (0, missing)) if missing else gradient).view(-1, GROUP)
    sent = _largest(groups).nonzero()[:, 0]
    every = len(sent) == len(groups)
    owed = residual.add_(groups) if every else residual.index_select(0, sent).add_(groups.index_select(0, sent))
    scales = (_largest(owed) / LEVELS).clamp_(min=torch.finfo(SCALE).tiny).to(SCALE)
    steps = scales.float()[:, None]
    levels = (owed / steps).round_()
    owed.addcmul_(levels, steps, value=-1)
    if not every:
        residual.index_copy_(0, sent, owed)
        scales = scales.new_zeros(len(groups)).index_copy_(0, sent, scales)
    low, high = levels.chunk(2, 1)
    return scales, low.add(high, alpha=16).to(torch.int8)


def decode(scales: Tensor, codes: Tensor, total: Tensor) -> Tensor:
    """Adds a gradient, from the first rows of `codes`, to the flat `total`, and returns the other rows."""
    if not groups_in(total):
        total += scales
        return codes
    sent = scales.nonzero()[:, 0]
    own, steps = codes[: len(sent)], scales[sent].float()[:, None]
    high = (own + 8) >> 4
    values = torch.cat([own - 16 * high, high], 1).float().mul_(steps)
    if len(sent) == len(scales):
        total += values.view(-1)[: len(total)]
    elif len(total) % GROUP:
        total += values.new_zeros(len(scales), GROUP).index_copy_(0, sent, values).view(-1)[: len(total)]
    else:
        total.view(-1, GROUP).index_add_(0, sent, values.to(total.dtype))
    return codes[len(sent) :]


def _largest(groups: Tensor) -> Tensor:
    return groups.abs().amax(1)
