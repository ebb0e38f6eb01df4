"""Keeps the whole meaning of `pad_packed_sequence` in a trace.

The exporter only cancels it against the packing, and so loses `padding_value` and `total_length`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from leanlstm.adapters.pytorch import compat


class ExplicitPadding(TorchFunctionMode):
    """A mode, since models import the function under names of their own, and a mode holds for one thread alone."""

    _latest_size: tuple[Any, Any] = (None, None)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is compat.pad_packed and not kwargs:
            data, batch_sizes, batch_first, value, total = args
            # Without total_length, the size of batch_sizes stands for it. In ONNX that would be the batch.
            given = self._latest_size[0] is not batch_sizes or self._latest_size[1] is not total
            y, lengths = _padded(data, batch_sizes, value, total if given else None)
            return y.transpose(0, 1) if batch_first else y, lengths
        result = func(*args, **(kwargs or {}))
        if func is Tensor.size:
            self._latest_size = args[0], result
        return result


def _padded(data: Tensor, batch_sizes: Tensor, value: Any, total: Any) -> tuple[Tensor, Tensor]:
    # In ONNX, y is what was packed, with any padding that it had, and the lengths are int32 whatever they are here.
    y, lengths = compat.pad_packed(data, batch_sizes, False, 0.0, batch_sizes.size(0))
    lengths = lengths.int().long()
    longest: Any = lengths.max()
    steps = torch.arange(longest if total is None else total)
    counted = steps.unsqueeze(1) < lengths.unsqueeze(0)
    for axis in range(2, y.dim()):
        counted = counted.unsqueeze(axis)
    return y.index_select(0, torch.minimum(steps, longest - 1)).masked_fill(~counted, value), lengths
