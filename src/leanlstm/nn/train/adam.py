"""The search's optimiser. It is no torch.optim.Optimizer, whose first use spends seconds on imports."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam

BETAS = (0.9, 0.99)
CLIP = 2.0  # times the usual norm of a gradient


class Adam:
    """Steps in proportion to each tensor's size. The tensors and their gradients must be contiguous."""

    def __init__(self, sizes: Mapping[Tensor, float]) -> None:
        self.parameters, self.rate, self.clip = list(sizes), 0.0, math.inf
        self._sizes, self._count, self._usual_norm = sizes, 0, 0.0
        self._moments = [(torch.zeros_like(each), torch.zeros_like(each), each.new_zeros(())) for each in sizes]

    @torch.no_grad()
    def update(self, norm: float) -> None:
        self._count += 1
        self._usual_norm += (min(norm, self.clip) - self._usual_norm) * max(0.1, 1 / self._count)
        self.clip = CLIP * self._usual_norm or math.inf
        for (tensor, size), (mean, square, steps) in zip(self._sizes.items(), self._moments, strict=True):
            assert tensor.grad is not None
            adam(
                [tensor],
                [tensor.grad],
                [mean],
                [square],
                [],
                [steps],
                fused=True,
                amsgrad=False,
                beta1=BETAS[0],
                beta2=BETAS[1],
                lr=self.rate * size,
                weight_decay=0.0,
                eps=1e-15,
                maximize=False,
            )
