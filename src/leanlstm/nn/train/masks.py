"""Which units and which weights of a layer are awake, while it is grown and pruned."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from leanlstm.compress.narrow import closing_rows, gate_rows, side_by_side
from leanlstm.compress.units import Reader, drop_units, regrow_units
from leanlstm.core.arrays import Array
from leanlstm.nn.train.pruning import Masked, Matrix
from leanlstm.pytorch import compat
from leanlstm.pytorch.stock import kind_of
from leanlstm.pytorch.weights import cell_suffixes, to_array


class LayerMasks:
    """Of one recurrent layer.

    Attributes:
        units: the living units of each cell, by the ending of its weights' names.
        can_narrow: not with a projection, which the engine cannot pad, nor without biases to close units by.
    """

    def __init__(self, layer: nn.RNNBase) -> None:
        self._kind = kind_of(layer)
        self.layer, self.can_narrow = layer, layer.bias and not layer.proj_size
        self.masked = {name: Masked(getattr(layer, name)) for name in compat.flat_names(layer)}
        self._levels = [list(level.values()) for level in cell_suffixes(layer)]
        self.units = {suffix: np.arange(layer.hidden_size) for level in self._levels for suffix in level}
        self._deep = "gate_weight_l0" in self.masked

    @property
    def width(self) -> int:
        return len(self.units["_l0"])

    def matrices(self) -> Iterator[Matrix]:
        inputs, count = np.arange(self.layer.input_size), self._kind.gate_count
        for level in self._levels:
            outputs = [
                np.arange(self.layer.proj_size) if self.layer.proj_size else self.units[suffix] for suffix in level
            ]
            for suffix, own in zip(level, outputs, strict=True):
                gates = gate_rows(self._kind, self.units[suffix], self.layer.hidden_size)
                rows = np.arange(len(self.masked[f"weight_ih{suffix}"].mask)) if self._deep else gates
                yield Matrix(self.masked[f"weight_ih{suffix}"], rows, inputs, count * (not self._deep))
                yield Matrix(self.masked[f"weight_hh{suffix}"], rows, own, count * (not self._deep))
                if self._deep:
                    yield Matrix(self.masked[f"gate_weight{suffix}"], gates, np.arange(len(rows) // count), count)
                if self.layer.proj_size:
                    yield Matrix(self.masked[f"weight_hr{suffix}"], own, self.units[suffix], 0)
            inputs = side_by_side(outputs, self.layer.proj_size or self.layer.hidden_size)

    def narrow(self, width: int) -> None:
        """Puts units to sleep. What reads them stays, to carry their gradient."""
        hidden = self.layer.hidden_size
        for level, above in zip(self._levels, [*self._levels[1:], []], strict=True):
            kept, readers = self._kept(level), []
            units, gram = np.arange(kept.size).reshape(kept.shape), np.zeros((kept.size, kept.size))
            for suffix, own in zip(level, units, strict=True):
                # Units whose weights are alike put out alike. That needs no batch, so a resumed run finds the same.
                rows = np.hstack([self._by_unit(each.parameter) for each in self._making(suffix)]).astype(np.float64)
                gram[np.ix_(own, own)] = rows @ rows.T
                readers.append(Reader(self._values(f"weight_hh{suffix}"), gram[np.ix_(own, own)], own))
            # What reads the last layer is not known, so there every unit counts alike.
            later = [self._values(f"weight_ih{suffix}") for suffix in above] or [np.eye(len(level) * hidden)]
            drop_units([*readers, *(Reader(weights, gram, units.ravel()) for weights in later)], kept, width)
            self._set_units(level, kept)

    def widen(self, width: int) -> None:
        """Wakes the units with the largest gradients, and closes the others for good."""
        for level in self._levels:
            kept = self._kept(level)
            gradients = [np.hstack([self._by_unit(each.gradient) for each in self._making(name)]) for name in level]
            regrow_units(np.square(np.vstack(gradients)).sum(axis=1), kept, width)
            self._set_units(level, kept)
            for suffix, flags in zip(level, kept, strict=True) if width < self.layer.hidden_size else ():
                bias = self.masked[("gate_bias" if self._deep else "bias_ih") + suffix]
                bias.closed = closing_rows(self._kind, np.flatnonzero(~flags), self.layer.hidden_size)

    def _kept(self, level: list[str]) -> Array:
        return np.array([np.isin(np.arange(self.layer.hidden_size), self.units[suffix]) for suffix in level])

    def _values(self, name: str) -> Array:
        return to_array(self.masked[name].parameter)

    def _making(self, suffix: str) -> list[Masked]:
        """The weights and biases whose rows are a cell's gates."""
        stems = ("gate_weight", "gate_bias") if self._deep else ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        return [self.masked[stem + suffix] for stem in stems if stem + suffix in self.masked]

    def _by_unit(self, tensor: Tensor) -> Array:
        """A row for each unit, with those of all its gates."""
        return to_array(tensor.reshape(self._kind.gate_count, self.layer.hidden_size, -1).transpose(0, 1).flatten(1))

    def _set_units(self, level: list[str], kept: Array) -> None:
        for suffix, flags in zip(level, kept, strict=True):
            old, units = self.units[suffix], np.flatnonzero(flags)
            for each in self._making(suffix):
                each.mask[gate_rows(self._kind, np.setdiff1d(old, units), len(flags))] = 0
                each.mask[gate_rows(self._kind, np.setdiff1d(units, old), len(flags))] = 1
            self.units[suffix] = units
