"""Matrix products on our training kernels. PyTorch's own reach under half of their speed on AMD's CPUs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from leanlstm.pytorch import compat
from leanlstm.pytorch.obstacles import kernel_obstacle
from leanlstm.pytorch.samples import lent
from leanlstm.runtime.training import PARALLEL_WORK, product


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As PyTorch's, which also takes the products that are too small to repay this function's own time."""
    if kernel_obstacle([x, weight]) or x.numel() * len(weight) < PARALLEL_WORK:
        return functional.linear(x, weight, bias)
    y = _Product.apply(x.reshape(-1, x.shape[-1]), weight.T).view(*x.shape[:-1], -1)
    return y.contiguous() if bias is None else y + bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return torch.from_numpy(product(lent(left), lent(right), torch.get_num_threads()))

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        multiply = torch.mm if compat.is_batched(given) else _Product.apply
        # The second is made as the transpose of a weight's gradient, which then has the weight's own layout.
        return (
            multiply(given, right.T) if ctx.needs_input_grad[0] else None,
            multiply(given.T, left).T if ctx.needs_input_grad[1] else None,
        )
