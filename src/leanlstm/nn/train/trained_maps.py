"""A map's factors as trainable tensors, which are rounded as they will be stored."""

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanlstm.compress.quantise import quantise_like
from leanlstm.core import Dense, Diagonal, Factor, LinearMap
from leanlstm.core.arrays import Array
from leanlstm.nn.backends.products import linear
from leanlstm.nn.train.quantisation import as_rounded
from leanlstm.pytorch.weights import to_array, to_tensor


class TrainedMap:
    """`known` holds the part's tensors by their first values, so that a factor which two maps share stays shared.

    Attributes:
        factors: the one that each of the `tensors` comes from.
    """

    def __init__(self, linear_map: LinearMap, known: dict[bytes, Tensor], device: torch.device) -> None:
        self.source, self.factors = linear_map, list(linear_map.factors)
        self.tensors = [_trainable(_values(factor), device) for factor in self.factors]
        if len(self.tensors) > 1:
            first = _values(self.factors[0])
            self.tensors[0] = known.setdefault(f"{first.shape}".encode() + first.tobytes(), self.tensors[0])

    def rounded(self) -> list[Tensor]:
        return [as_rounded(tensor, factor) for tensor, factor in zip(self.tensors, self.factors, strict=True)]

    def applied(self, x: Tensor, bias: Tensor | None, outputs: Tensor | None = None) -> Tensor:
        """With `outputs`, only those are computed."""
        last = as_rounded(_rows(self.tensors[-1], outputs), self.factors[-1])
        return linear(self._through(x, -1), last, None if bias is None else _rows(bias, outputs))

    def pair(self) -> tuple[Tensor, Tensor | None]:
        """The last matrix and, if there are several, the product of those before it."""
        *earlier, last = self.rounded()
        if self.source.by_gate:
            last = (last * earlier.pop()[:, None]).flatten(0, 1)
        return last, reduce(lambda down, up: up @ down, earlier) if earlier else None

    def finished(self) -> LinearMap:
        factors = [
            quantise_like(factor, values) if isinstance(factor, Dense) else Diagonal(values)
            for values, factor in zip(self._arrays(), self.source.factors, strict=True)
        ]
        return replace(self.source, factors=tuple(factors))

    def _through(self, x: Tensor, end: int) -> Tensor:
        return reduce(linear, map(as_rounded, self.tensors[:end], self.factors), x)

    def _arrays(self) -> list[Array]:
        return [to_array(tensor) for tensor in self.tensors]


class TrainedBands(TrainedMap):
    """Each band of the last factor is a tensor of its own, so that a step takes no more products than the bands do."""

    def __init__(self, linear_map: LinearMap, device: torch.device) -> None:
        super().__init__(linear_map, {}, device)
        banded = linear_map.banded
        assert banded is not None
        self._bands, matrix = banded.bands, banded.matrix()
        self.tensors[-1:] = [_trainable(matrix[outputs, :rank], device) for rank, outputs in self._bands]
        self.factors[-1:] = [banded] * len(self._bands)

    def applied(self, x: Tensor, bias: Tensor | None, outputs: Tensor | None = None) -> Tensor:
        count, pieces, order = len(self._bands), [], []
        wanted = np.arange(self.source.outputs) if outputs is None else outputs.cpu().numpy()
        x = self._through(x, -count)
        for band, (rank, own) in zip(self.tensors[-count:], self._bands, strict=True):
            chosen, rows, places = np.intersect1d(own, wanted, assume_unique=True, return_indices=True)
            weight = as_rounded(_rows(band, _indices(rows, x)), self.factors[-1])
            own_bias = None if bias is None else _rows(bias, _indices(chosen, x))
            pieces.append(linear(x[..., :rank], weight, own_bias))
            order.append(places)
        found = np.concatenate(order)
        return _Permuted.apply(torch.cat(pieces, -1), _indices(np.argsort(found), x), _indices(found, x))

    def _arrays(self) -> list[Array]:
        arrays, count = super()._arrays(), len(self._bands)
        matrix = np.zeros(self.factors[-1].values.shape, np.float32)
        for (rank, outputs), values in zip(self._bands, arrays[-count:], strict=True):
            matrix[outputs, :rank] = values
        return [*arrays[:-count], matrix]


class _Permuted(torch.autograd.Function):
    """Its gradient is a gather too, where autograd's own would be a slower scatter."""

    @staticmethod
    def forward(context: Any, values: Tensor, places: Tensor, inverse: Tensor) -> Tensor:
        context.inverse = inverse
        return values.gather(-1, places.expand_as(values))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.gather(-1, context.inverse.expand_as(gradient)), None, None


def _rows(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor.index_select(0, rows)


def _indices(values: Array, beside: Tensor) -> Tensor:
    return to_tensor(values, beside.device).long()


def _values(factor: Factor) -> Any:
    return factor.matrix() if isinstance(factor, Dense) else factor.values


def _trainable(values: Array, device: torch.device) -> Tensor:
    return to_tensor(np.ascontiguousarray(values), device).requires_grad_()
