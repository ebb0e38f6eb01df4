"""Parts as trainable tensors, and a way to run the user's own model on them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from leanlstm.adapters.pytorch.classes import slip_in
from leanlstm.adapters.pytorch.fronts import FastLinear, FastLSTM, FastLSTMCell, stock_class
from leanlstm.adapters.pytorch.weights import cell_suffixes, matrix_names, to_array, to_tensor
from leanlstm.compress.quantise import int8_scales, quantise
from leanlstm.core import GATES, Affine, Dense, Diagonal, Factor, LinearMap, Network, Part, maps_of, with_maps

STUDENT = "_leanlstm_student"


def _values(factor: Factor) -> Any:
    return factor.matrix() if isinstance(factor, Dense) else factor.values


def _as_rounded(weight: Tensor, precision: str) -> Tensor:
    """The values that rounding will give, with the gradient of the unrounded ones."""
    if precision == "float32":
        return weight
    with torch.no_grad():
        if precision == "int8":
            scales = torch.from_numpy(int8_scales(weight.detach().numpy()))[:, None]
            change = (weight / scales).round() * scales - weight
        else:
            change = weight.half().float() - weight
    return weight + change


class TrainedMap:
    """`known` holds the part's tensors by their first values, so that a factor which two maps share stays shared."""

    def __init__(self, linear_map: LinearMap, known: dict[bytes, Tensor]) -> None:
        self._map = linear_map
        self.tensors = [to_tensor(_values(factor)).requires_grad_() for factor in linear_map.factors]
        if len(self.tensors) > 1:
            first = _values(linear_map.factors[0])
            self.tensors[0] = known.setdefault(f"{first.shape}".encode() + first.tobytes(), self.tensors[0])

    def rounded(self) -> list[Tensor]:
        return [_as_rounded(tensor, f.precision) for tensor, f in zip(self.tensors, self._map.factors, strict=True)]

    def dense(self) -> Tensor:
        matrix, *rest = self.rounded()
        if self._map.by_gate:
            diagonals, last = rest
            return (last * diagonals[:, None]).reshape(GATES * len(last), -1) @ matrix
        for factor in rest:
            matrix = factor @ matrix
        return matrix

    def finished(self) -> LinearMap:
        factors = [
            quantise(Dense(to_array(tensor), None, factor.each_gate), factor.precision)
            if isinstance(factor, Dense)
            else Diagonal(to_array(tensor))
            for tensor, factor in zip(self.tensors, self._map.factors, strict=True)
        ]
        return replace(self._map, factors=tuple(factors))


class AffineStudent:
    """Behind a preview the exact matrix stays as it is, so that `restore` can give it back."""

    def __init__(self, affine: Affine) -> None:
        self._affine = affine
        self.maps = {"": TrainedMap(affine.map if affine.preview is None else affine.preview.map, {})}
        self._exact = None if affine.preview is None else to_tensor(affine.map.dense())
        self._bias = None if affine.bias is None else to_tensor(affine.bias).requires_grad_(affine.preview is None)
        self.biases = [] if self._bias is None or affine.preview is not None else [self._bias]

    def __call__(self, input: Tensor) -> Tensor:
        *earlier, last = self.maps[""].rounded()
        y = input
        for factor in earlier:
            y = functional.linear(y, factor)
        y = functional.linear(y, last, self._bias)
        if self._exact is None or self._affine.preview is None:
            return y
        best = y.topk(self._affine.preview.exact, sorted=False).indices
        exact = (self._exact[best] @ input[..., None])[..., 0]
        return y.scatter(-1, best, exact if self._bias is None else exact + self._bias[best])

    def finished(self) -> Affine:
        if self._affine.preview is not None:
            return replace(self._affine, preview=replace(self._affine.preview, map=self.maps[""].finished()))
        return Affine(self.maps[""].finished(), None if self._bias is None else to_array(self._bias))


class NetworkStudent:
    """The products of the factors go to a stock module, whose fused operator is far quicker than a loop in Python."""

    def __init__(self, network: Network, module: Any) -> None:
        self._network = network
        known: dict[bytes, Tensor] = {}
        self.maps = {name: TrainedMap(linear_map, known) for name, linear_map in maps_of(network).items()}
        self._bias_of = {name: to_tensor(cell.bias).requires_grad_() for name, cell in network.cells() if module.bias}
        self.biases = list(self._bias_of.values())
        sizes = module.input_size, module.hidden_size
        self._twin: Any = nn.LSTMCell(*sizes, module.bias, device="meta")
        if isinstance(module, nn.LSTM):
            options = module.num_layers, module.bias, module.batch_first, 0.0, module.bidirectional, module.proj_size
            self._twin = nn.LSTM(*sizes, *options, device="meta")

    def begin(self) -> None:
        """A cell is called once a step, and its weights must be multiplied out only once a pass."""
        weights = {weight: self.maps[name].dense() for name, weight in matrix_names(self._twin).items()}
        suffixes = {cell: suffix for layer in cell_suffixes(self._twin) for cell, suffix in layer.items()}
        for cell, bias in self._bias_of.items():
            weights |= {f"bias_ih{suffixes[cell]}": bias, f"bias_hh{suffixes[cell]}": torch.zeros_like(bias)}
        self._twin._parameters.update(weights)

    def __call__(self, input: Any, hx: Any = None) -> Any:
        return self._twin.forward(input, hx)

    def finished(self) -> Network:
        network = with_maps(self._network, {name: trained.finished() for name, trained in self.maps.items()})
        if not self.biases:
            return network
        biases = iter(self.biases)
        return Network(tuple(tuple(replace(c, bias=to_array(next(biases))) for c in layer) for layer in network.layers))


Student = AffineStudent | NetworkStudent


def student_of(part: Part, module: nn.Module) -> Student:
    return AffineStudent(part) if isinstance(part, Affine) else NetworkStudent(part, module)


class TaughtLSTM(FastLSTM):
    def forward(self, input: Any, hx: Any = None) -> Any:
        return vars(self)[STUDENT](input, hx)


class TaughtLSTMCell(FastLSTMCell):
    def forward(self, input: Any, hx: Any = None) -> Any:
        return vars(self)[STUDENT](input, hx)


class TaughtLinear(FastLinear):
    def forward(self, input: Any) -> Any:
        return vars(self)[STUDENT](input)


TAUGHT: dict[type | None, type] = {nn.LSTM: TaughtLSTM, nn.LSTMCell: TaughtLSTMCell, nn.Linear: TaughtLinear}


@contextmanager
def standing_in(students: Mapping[nn.Module, Student]) -> Iterator[None]:
    """Inside, each module computes with its student's weights as they are now, and its own are not touched."""
    classes = {module: type(module) for module in students}
    try:
        for module, student in students.items():
            if isinstance(student, NetworkStudent):
                student.begin()
            vars(module)[STUDENT] = student
            slip_in(module, TAUGHT[stock_class(module)])
        yield
    finally:
        for module, earlier in classes.items():
            module.__class__ = earlier
            vars(module).pop(STUDENT, None)
