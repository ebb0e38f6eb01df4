"""Which units and which weights of a layer are awake, while it is grown and pruned."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from leanlstm.adapters.pytorch.weights import cell_suffixes, to_array
from leanlstm.compress.narrow import CLOSED, closing_rows, gate_rows, side_by_side
from leanlstm.compress.prune import largest
from leanlstm.core import GATES
from leanlstm.core.arrays import Array
from leanlstm.core.blocks import block_sums, per_weight


class Masked:
    """A parameter whose dormant values are held at zero, and the sum of its recent gradients, theirs included."""

    def __init__(self, parameter: nn.Parameter) -> None:
        self.parameter = parameter
        self.mask, self.gradient = torch.ones_like(parameter.data), torch.zeros_like(parameter.data)
        self.closed: Array | None = None  # the rows of a bias that are held closed instead

    def hold(self) -> None:
        self.parameter.mul_(self.mask)
        if self.closed is not None:
            self.parameter[self.closed] = CLOSED


@dataclass
class Matrix:
    """The part of a weight that joins living units: what the engine will hold, and so what is cut into blocks."""

    masked: Masked
    rows: Array
    columns: Array
    gates: bool

    def energies(self, tensor: Tensor) -> Array:
        """For each block, the sum of the squares of `tensor`, which has the weight's shape."""
        return block_sums(np.square(to_array(tensor)[np.ix_(self.rows, self.columns)]), self.gates)

    def keep(self, blocks: Array) -> None:
        mask = np.zeros(self.masked.mask.shape, np.float32)
        mask[np.ix_(self.rows, self.columns)] = per_weight(blocks, (len(self.rows), len(self.columns)), self.gates)
        self.masked.mask.copy_(torch.from_numpy(mask))


class LayerMasks:
    """Of one nn.LSTM.

    Attributes:
        units: the living units of each cell, by the ending of its weights' names.
        can_narrow: not with a projection, which the engine cannot pad, nor without biases to close units by.
    """

    def __init__(self, layer: nn.LSTM) -> None:
        self.layer, self.can_narrow = layer, layer.bias and not layer.proj_size
        self.masked = {name: Masked(getattr(layer, name)) for name in layer._flat_weights_names}
        self._levels = [list(level.values()) for level in cell_suffixes(layer)]
        self.units = {suffix: np.arange(layer.hidden_size) for level in self._levels for suffix in level}
        self._deep = "gate_weight_l0" in self.masked

    @property
    def width(self) -> int:
        return len(self.units["_l0"])

    def matrices(self) -> Iterator[Matrix]:
        inputs = np.arange(self.layer.input_size)
        for level in self._levels:
            outputs = [
                np.arange(self.layer.proj_size) if self.layer.proj_size else self.units[suffix] for suffix in level
            ]
            for suffix, own in zip(level, outputs, strict=True):
                gates = gate_rows(self.units[suffix], self.layer.hidden_size)
                rows = np.arange(len(self.masked[f"weight_ih{suffix}"].mask)) if self._deep else gates
                yield Matrix(self.masked[f"weight_ih{suffix}"], rows, inputs, not self._deep)
                yield Matrix(self.masked[f"weight_hh{suffix}"], rows, own, not self._deep)
                if self._deep:
                    yield Matrix(self.masked[f"gate_weight{suffix}"], gates, np.arange(len(rows) // GATES), True)
                if self.layer.proj_size:
                    yield Matrix(self.masked[f"weight_hr{suffix}"], own, self.units[suffix], False)
            inputs = side_by_side(outputs, self.layer.proj_size or self.layer.hidden_size)

    def narrow(self, width: int) -> None:
        """Puts to sleep the units of least summed magnitude. What reads them stays, to carry their gradient."""
        for suffix, units in self.units.items():
            size = sum(self._by_unit(each.parameter.abs()) for each in self._making(suffix))
            size += to_array(self.masked[f"weight_hh{suffix}"].parameter.abs().sum(0))
            self._set_units(suffix, units[largest(size[units], width)])

    def widen(self, width: int) -> None:
        """Wakes the units with the largest gradients, and closes the others for good."""
        for suffix, units in self.units.items():
            pull = np.sum([self._by_unit(each.gradient.square()) for each in self._making(suffix)], axis=0)
            pull[units] = np.inf
            self._set_units(suffix, np.flatnonzero(largest(pull, width)))
            if width < self.layer.hidden_size:
                removed = np.flatnonzero(~largest(pull, width))
                bias = self.masked[("gate_bias" if self._deep else "bias_ih") + suffix]
                bias.closed = closing_rows(removed, self.layer.hidden_size)

    def _making(self, suffix: str) -> list[Masked]:
        """The weights and biases whose rows are a cell's gates."""
        stems = ("gate_weight", "gate_bias") if self._deep else ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        return [self.masked[stem + suffix] for stem in stems if stem + suffix in self.masked]

    def _by_unit(self, tensor: Tensor) -> Array:
        return to_array(tensor.reshape(GATES, self.layer.hidden_size, -1).sum((0, 2)))

    def _set_units(self, suffix: str, units: Array) -> None:
        width, old = self.layer.hidden_size, self.units[suffix]
        for each in self._making(suffix):
            each.mask[gate_rows(np.setdiff1d(old, units), width)] = 0
            each.mask[gate_rows(np.setdiff1d(units, old), width)] = 1
        self.units[suffix] = units
