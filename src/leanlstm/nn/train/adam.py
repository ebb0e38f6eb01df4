"""The search's optimiser. It is no torch.optim.Optimizer, whose first use spends seconds on imports."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam

from leanlstm.nn.train.eigenbasis import Eigenbasis

BETAS = (0.9, 0.99)
CLIP = 2.0  # times the usual norm of a gradient
# In an eigenbasis, a step no longer crowds into the few steepest directions, and so may be longer.
ROTATED_RATE, ROTATED_BETAS = 3.0, (0.95, 0.99)
FEW_INPUTS = 48  # the steps of more weights than that add up in each output, and so must be shorter
NOISE = 1e-6  # of a gradient's usual values; a rotation leaves less than that in the directions that it lacks


class Adam:
    """Steps in proportion to each tensor's size. The tensors and their gradients must be contiguous.

    If it `rotates`, small matrices take their steps in the eigenbasis of their gradients (SOAP; Vyas et al., 2024).
    In each step, matrices shrink by `decay` times the rate. Neither moves a row that has had no gradient yet, such as
    an embedding's for padding.
    """

    def __init__(self, sizes: Mapping[Tensor, float], *, rotates: bool = False, decay: float = 0.0) -> None:
        self.parameters, self.rate, self.clip = list(sizes), 0.0, math.inf
        self._sizes, self._decay, self._count, self._usual_norm = sizes, decay, 0, 0.0
        self._moments = {each: (torch.zeros_like(each), torch.zeros_like(each), each.new_zeros(())) for each in sizes}
        self._bases = {each: basis for each in sizes if rotates and (basis := Eigenbasis(each.shape)).axes}
        self._taught = {each: each.new_zeros(len(each), 1) for each in sizes if each.ndim == 2 and (rotates or decay)}

    @torch.no_grad()
    def update(self, norm: float) -> None:
        self._count += 1
        self._usual_norm += (min(norm, self.clip) - self._usual_norm) * max(0.1, 1 / self._count)
        self.clip = CLIP * self._usual_norm or math.inf
        for tensor, size in self._sizes.items():
            assert tensor.grad is not None
            if tensor in self._taught:
                self._taught[tensor].masked_fill_(tensor.grad.norm(dim=1, keepdim=True) > 0, 1)
                tensor *= 1 - self._decay * self.rate * self._taught[tensor]
            if (basis := self._bases.get(tensor)) is None:
                _step(tensor, tensor.grad, self._moments[tensor], self.rate * size, BETAS)
                continue
            if basis.is_known:
                step, floor = torch.zeros_like(tensor), NOISE * self._usual_norm / math.sqrt(tensor.numel())
                rate = self.rate * size * ROTATED_RATE * math.sqrt(min(FEW_INPUTS / tensor.shape[1], 1))
                _step(step, basis.rotated(tensor.grad), self._moments[tensor], rate, ROTATED_BETAS, floor)
                tensor.addcmul_(basis.unrotated(step), self._taught[tensor])
            basis.follow(tensor.grad, *self._moments[tensor][:2])


def _step(
    tensor: Tensor,
    gradient: Tensor,
    moments: tuple[Tensor, Tensor, Tensor],
    rate: float,
    betas: tuple[float, float],
    floor: float = 0.0,
) -> None:
    mean, square, steps = moments
    adam(
        [tensor],
        [gradient],
        [mean],
        [square],
        [],
        [steps],
        fused=True,
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=rate,
        weight_decay=0.0,
        eps=floor + 1e-15,
        maximize=False,
    )
