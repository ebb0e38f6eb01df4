"""One cell that neither our kernels nor PyTorch's operators have, a step at a time, in its kind's own equations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from leanlstm.core import Variant
from leanlstm.nn.backends.operators import CellTensors, Steps, resumed
from leanlstm.pytorch.stock import States
from leanlstm.pytorch.weights import to_tensor

ACTIVATIONS: dict[str, Callable[[float, float, Tensor], Tensor]] = {
    "sigmoid": lambda a, b, x: x.sigmoid(),
    "tanh": lambda a, b, x: x.tanh(),
    "relu": lambda a, b, x: x.relu(),
    "affine": lambda a, b, x: a * x + b,
    "leakyrelu": lambda a, b, x: functional.leaky_relu(x, a),
    "thresholdedrelu": lambda a, b, x: functional.threshold(x, a, 0.0),
    "scaledtanh": lambda a, b, x: a * (b * x).tanh(),
    "hardsigmoid": lambda a, b, x: (a * x + b).clamp(0, 1),
    "elu": lambda a, b, x: functional.elu(x, a),
    "softsign": lambda a, b, x: functional.softsign(x),
    "softplus": lambda a, b, x: functional.softplus(x),
}


class _OnTensors:
    """Stands for a `Variant` in a kind's `update`."""

    def __init__(self, variant: Variant, device: torch.device) -> None:
        self.activations = [partial(ACTIVATIONS[each.name], each.alpha, each.beta) for each in variant.activations]
        self.peepholes = None if variant.peepholes is None else to_tensor(variant.peepholes, device)
        self.coupled, self._clip = variant.coupled, variant.clip

    def activate(self, which: int, sums: Tensor) -> Tensor:
        return self.activations[which](sums if self._clip is None else sums.clamp(-self._clip, self._clip))


def variant_cell(cell: CellTensors, x: Tensor, steps: Steps, states: States, reverse: bool) -> Sequence[Tensor]:
    """The outputs, and the last states."""
    if cell.variant is None or cell.gate is not None:
        raise ValueError("a variant of an H-LSTM cannot be trained")
    variant, cell, outputs = _OnTensors(cell.variant, x.device), cell.multiplied_out(), []
    sums = functional.linear(x, cell.input, cell.biases[0]).split(steps.sizes)
    recurrent = partial(functional.linear, weight=cell.recurrent, bias=cell.biases[1])
    for from_input in sums[::-1] if reverse else sums:
        new: Any = cell.kind.update(variant, from_input, recurrent, *(each[: len(from_input)] for each in states))
        outputs.append(new[0] if cell.projection is None else functional.linear(new[0], cell.projection))
        states = list(map(resumed, (outputs[-1], *new[1:]), states))
    return torch.cat(outputs[::-1] if reverse else outputs), *states
