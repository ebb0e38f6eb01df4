"""Cuts a sample down if a Python loop over its steps makes each call slow."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from leanlstm.pytorch.capture.other_calls import with_sizes

MOST_CALLS = 3000  # of PyTorch's functions, which take some tens of milliseconds
SHORTENING, MOST_SHORTENINGS = 16, 5
SHORTEST = 16  # no axis is cut to less


class TooLongError(BaseException):
    """The model must not catch it. `length` is that of the sample's longest axis."""

    def __init__(self, length: int) -> None:
        self.length = length


def cut(sample: Sequence[Tensor], length: int | None) -> list[Tensor]:
    longest = _longest(sample)
    return [with_sizes(each, [length if length and n == longest else n for n in each.shape]) for each in sample]


def limited(sample: Sequence[Tensor], most_calls: float) -> AbstractContextManager[Any]:
    """Inside, a call of the model ends after so many functions, if its sample could be shorter."""

    class Limit(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.calls += 1
            if self.calls > most_calls:
                raise TooLongError(_longest(sample))
            return func(*args, **(kwargs or {}))

    return Limit() if most_calls < math.inf and _longest(sample) >= SHORTENING * SHORTEST else nullcontext()


def _longest(sample: Sequence[Tensor]) -> int:
    return max((size for each in sample for size in each.shape), default=0)
