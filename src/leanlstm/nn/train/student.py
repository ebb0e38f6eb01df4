"""Parts as trainable tensors, and a way to run the user's own model on them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from leanlstm.adapters.pytorch.copying import CPU
from leanlstm.adapters.pytorch.factored import product
from leanlstm.adapters.pytorch.patching.fast_modules import Front, fronts_with, temporary_fronts
from leanlstm.adapters.pytorch.stock import LAYERS
from leanlstm.adapters.pytorch.weights import to_array, to_tensor
from leanlstm.compress.quantise import quantise_like
from leanlstm.core import (
    Affine,
    Cell,
    Dense,
    Diagonal,
    Factor,
    LinearMap,
    Network,
    Part,
    maps_of,
    with_maps,
)
from leanlstm.nn.backends.operators import CellTensors
from leanlstm.nn.layers.forward import call_as_cell, call_as_layer
from leanlstm.nn.train.quantisation import as_rounded

STUDENT = "_leanlstm_student"


def _values(factor: Factor) -> Any:
    return factor.matrix() if isinstance(factor, Dense) else factor.values


class TrainedMap:
    """`known` holds the part's tensors by their first values, so that a factor which two maps share stays shared."""

    def __init__(self, linear_map: LinearMap, known: dict[bytes, Tensor], device: torch.device) -> None:
        self.source = linear_map
        self.tensors = [to_tensor(_values(factor), device).requires_grad_() for factor in linear_map.factors]
        if len(self.tensors) > 1:
            first = _values(linear_map.factors[0])
            self.tensors[0] = known.setdefault(f"{first.shape}".encode() + first.tobytes(), self.tensors[0])
        self._mask = None if linear_map.banded is None else to_tensor(linear_map.banded.mask, device).float()

    def rounded(self) -> list[Tensor]:
        *earlier, last = self.tensors
        tensors = [*earlier, last if self._mask is None else last * self._mask]
        return [as_rounded(tensor, f) for tensor, f in zip(tensors, self.source.factors, strict=True)]

    def pair(self) -> tuple[Tensor, Tensor | None]:
        """The last matrix and, if there are several, the product of those before it."""
        *earlier, last = self.rounded()
        if self.source.by_gate:
            last = (last * earlier.pop()[:, None]).flatten(0, 1)
        return last, reduce(lambda down, up: up @ down, earlier) if earlier else None

    def finished(self) -> LinearMap:
        factors = [
            quantise_like(factor, to_array(tensor)) if isinstance(factor, Dense) else Diagonal(to_array(tensor))
            for tensor, factor in zip(self.tensors, self.source.factors, strict=True)
        ]
        return replace(self.source, factors=tuple(factors))


class AffineStudent:
    """Behind a preview the exact matrix stays as it is, so that `restore` can give it back.

    Attributes:
        outputs: None, or a list that each call adds its result to.
    """

    def __init__(self, affine: Affine, device: torch.device) -> None:
        self._affine = affine
        self.outputs: list[Tensor] | None = None
        self.maps = {"": TrainedMap(affine.map if affine.preview is None else affine.preview.map, {}, device)}
        self._places = None if affine.units is None else to_tensor(affine.places, device).long()
        self._exact = None if affine.preview is None else to_tensor(affine.map.dense(), device)
        self._bias = (
            None if affine.bias is None else to_tensor(affine.bias, device).requires_grad_(affine.preview is None)
        )
        self.biases = [] if self._bias is None or affine.preview is not None else [self._bias]

    def __call__(self, input: Tensor) -> Tensor:
        *earlier, last = self.maps[""].rounded()
        if self._places is not None and input.shape[-1] != len(self._places):  # or else it came without padding
            input = input.index_select(-1, self._places)
        y = input
        for factor in earlier:
            y = functional.linear(y, factor)
        y = functional.linear(y, last, self._bias)
        if self.outputs is not None:
            self.outputs.append(y)
        if self._exact is None or self._affine.preview is None:
            return y
        best = y.topk(self._affine.preview.exact, sorted=False).indices
        exact = (self._exact[best] @ input[..., None])[..., 0]
        return y.scatter(-1, best, exact if self._bias is None else exact + self._bias[best])

    def finished(self) -> Affine:
        if self._affine.preview is not None:
            return replace(self._affine, preview=replace(self._affine.preview, map=self.maps[""].finished()))
        bias = None if self._bias is None else to_array(self._bias)
        return replace(self._affine, map=self.maps[""].finished(), bias=bias)


class NetworkStudent:
    """Unless it `pads`, its outputs lack the units that were removed, which spares most of a narrow layer's time."""

    def __init__(self, network: Network, module: Any, device: torch.device) -> None:
        self._network, self._module, self.pads = network, module, True
        self.is_narrowed = network.layers[-1][0].units is not None
        known: dict[bytes, Tensor] = {}
        self.maps = {name: TrainedMap(linear_map, known, device) for name, linear_map in maps_of(network).items()}
        self._biases_of = {
            name: {key: to_tensor(bias, device).requires_grad_() for key, bias in _biases(cell).items() if module.bias}
            for name, cell in network.cells()
        }
        self.biases = [bias for biases in self._biases_of.values() for bias in biases.values()]

    def begin(self) -> None:
        """A cell is called once a step, and its weights must be rounded only once a pass."""
        cells = (self._tensors(name, cell) for name, cell in self._network.cells())
        self._layers = [[next(cells) for _ in layer] for layer in self._network.layers]

    def __call__(self, input: Any, hx: Any = None) -> Any:
        if isinstance(self._module, LAYERS):
            return call_as_layer(self._module, self._layers, input, hx, pads=self.pads)
        return call_as_cell(self._module, self._layers[0][0], input, hx)

    def finished(self) -> Network:
        network = with_maps(self._network, {name: trained.finished() for name, trained in self.maps.items()})
        biases: Iterator[dict[str, Any]] = (
            {key: to_array(bias) for key, bias in own.items()} for own in self._biases_of.values()
        )
        return replace(
            network, layers=tuple(tuple(replace(cell, **next(biases)) for cell in layer) for layer in network.layers)
        )

    def _tensors(self, name: str, cell: Cell) -> CellTensors:
        pairs, own = {role: self.maps[f"{name}.{role}"].pair() for role in cell.maps()}, self._biases_of[name]
        biases: tuple[Tensor, ...] = ()
        if own:
            last = own.get("recurrent_bias", own["bias"][:0].detach())
            biases = own["bias"], functional.pad(last, (len(own["bias"]) - len(last), 0))
        projection, gate = (product(*pairs[role]) if role in pairs else None for role in ("projection", "gate"))
        if gate is not None:
            gates = cell.kind.gate_count
            gate = torch.cat([rows.chunk(gates, 1)[index] for index, rows in enumerate(gate.chunk(gates))])
        (input, input_down), (recurrent, recurrent_down) = pairs["input"], pairs["recurrent"]
        places = None if cell.units is None else to_tensor(cell.places, input.device).long()
        tensors = CellTensors(
            input,
            recurrent,
            biases,
            projection,
            gate,
            own.get("gate_bias"),
            input_down,
            recurrent_down,
            places,
            cell.kind,
        )
        return tensors if isinstance(self._module, LAYERS) else tensors.multiplied_out()


def _biases(cell: Cell) -> dict[str, Any]:
    return {key: bias for key in ("bias", "recurrent_bias", "gate_bias") if (bias := getattr(cell, key)) is not None}


Student = AffineStudent | NetworkStudent


def student_of(part: Part, module: nn.Module, device: torch.device = CPU) -> Student:
    return AffineStudent(part, device) if isinstance(part, Affine) else NetworkStudent(part, module, device)


class Taught(Front):
    def forward(self, *inputs: Any, **named: Any) -> Any:
        return vars(self)[STUDENT](*inputs, **named)


TAUGHT = fronts_with(Taught, Taught, Taught)


@contextmanager
def standing_in(students: Mapping[nn.Module, Student]) -> Iterator[None]:
    """Inside, each module computes with its student's weights as they are now, and its own are not touched."""
    for student in students.values():
        if isinstance(student, NetworkStudent):
            student.begin()
    with temporary_fronts(TAUGHT, STUDENT, students):
        yield
