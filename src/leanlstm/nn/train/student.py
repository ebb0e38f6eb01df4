"""Parts as trainable tensors, and a way to run the user's own model on them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from leanlstm.core import (
    Affine,
    Cell,
    Network,
    Part,
    maps_of,
    with_maps,
)
from leanlstm.core.arrays import Array
from leanlstm.core.cells import GRU_RESET_FIRST
from leanlstm.core.embedded import EmbeddedNetwork
from leanlstm.nn.backends.operators import CellTensors
from leanlstm.nn.layers.forward import call_as_cell, call_as_layer, call_as_node
from leanlstm.nn.train.trained_maps import TrainedBands, TrainedMap
from leanlstm.pytorch.convolutions import windows_of
from leanlstm.pytorch.copying import CPU
from leanlstm.pytorch.embeddings import holding
from leanlstm.pytorch.factored import product
from leanlstm.pytorch.graphs.module import GraphLayer
from leanlstm.pytorch.patching.fast_modules import FastModule, mixins_with, temporary_mixins
from leanlstm.pytorch.stock import LAYERS
from leanlstm.pytorch.weights import to_array, to_tensor

STUDENT = "_leanlstm_student"


class AffineStudent:
    """Behind a preview the exact matrix stays as it is, so that `restore` can give it back.

    Attributes:
        outputs: None, or a list that each call adds its result to.
    """

    def __init__(self, affine: Affine, device: torch.device) -> None:
        self._affine = affine
        self.outputs: list[Tensor] | None = None
        self._selected: Tensor | None = None
        self.can_select = affine.preview is None and affine.groups == 1
        own = affine.map if affine.preview is None else affine.preview.map
        self.maps = {"": TrainedBands(own, device) if own.banded else TrainedMap(own, {}, device)}
        self._places = None if affine.units is None else to_tensor(affine.places, device).long()
        self._exact = None if affine.preview is None else to_tensor(affine.map.dense(), device)
        self._bias = (
            None if affine.bias is None else to_tensor(affine.bias, device).requires_grad_(affine.preview is None)
        )
        self.biases = [] if self._bias is None or affine.preview is not None else [self._bias]

    def __call__(self, input: Tensor) -> Tensor:
        if self._places is not None and input.shape[-1] != len(self._places):  # or else it came without padding
            input = input.index_select(-1, self._places)
        if (groups := self._affine.groups) > 1:  # each has its own share of the outputs
            every = self.maps[""].applied(input.unflatten(-1, (groups, -1)), self._bias).unflatten(-1, (groups, -1))
            y = every.diagonal(0, -3, -2).mT.flatten(-2)
        else:
            y = self.maps[""].applied(input, self._bias, self._selected)
        if self.outputs is not None:
            self.outputs.append(y)
        if self._exact is None or self._affine.preview is None:
            return y
        best = y.topk(self._affine.preview.exact, sorted=False).indices
        exact = (self._exact[best] @ input[..., None])[..., 0]
        return y.scatter(-1, best, exact if self._bias is None else exact + self._bias[best])

    @contextmanager
    def selecting(self, outputs: Tensor) -> Iterator[None]:
        """Inside, it computes only those, if it `can_select`."""
        self._selected = outputs
        try:
            yield
        finally:
            self._selected = None

    def finished(self) -> Affine:
        if self._affine.preview is not None:
            return replace(self._affine, preview=replace(self._affine.preview, map=self.maps[""].finished()))
        bias = None if self._bias is None else to_array(self._bias)
        return replace(self._affine, map=self.maps[""].finished(), bias=bias)


class NetworkStudent:
    """Unless it `pads`, its outputs lack the units that were removed, which spares most of a narrow layer's time.

    Attributes:
        rows: those of the `embedding` that it brings along, if any. They have no gradient until that is asked for.
        dropout: None, or what is done to its inputs and to its outputs that are no state.
    """

    def __init__(self, network: Network, module: Any, device: torch.device, embedding: nn.Module | None = None) -> None:
        self._network, self._module, self.pads, self.embedding = network, module, True, embedding
        self.rows = to_tensor(network.rows, device) if isinstance(network, EmbeddedNetwork) else None
        self.dropout: Callable[[Tensor], Tensor] | None = None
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

    def __call__(self, input: Any, hx: Any = None, live: Array | None = None) -> Any:
        input = self._dropped(input)
        if isinstance(self._module, GraphLayer):
            y, *last = self._as_node(input, hx, live)
        elif isinstance(self._module, LAYERS):
            y, *last = call_as_layer(self._module, self._layers, input, hx, pads=self.pads)
        else:
            return call_as_cell(self._module, self._layers[0][0], input, hx)
        return self._dropped(y), *last

    def finished(self) -> Network:
        network = with_maps(self._network, {name: trained.finished() for name, trained in self.maps.items()})
        if isinstance(network, EmbeddedNetwork) and self.rows is not None and self.rows.requires_grad:
            network = replace(network, rows=(rows := to_array(self.rows))).with_tables_of(rows)
        biases: Iterator[dict[str, Any]] = (
            {key: to_array(bias) for key, bias in own.items()} for own in self._biases_of.values()
        )
        return replace(
            network, layers=tuple(tuple(replace(cell, **next(biases)) for cell in layer) for layer in network.layers)
        )

    def _dropped(self, rows: Any) -> Any:
        if self.dropout is None:
            return rows
        return rows._replace(data=self.dropout(rows.data)) if isinstance(rows, PackedSequence) else self.dropout(rows)

    def _as_node(self, x: Tensor, first: Sequence[Tensor | None], live: Array | None) -> Sequence[Tensor]:
        ways = {tuple(cell.reverse for cell in layer) for layer in self._network.layers}
        if len(ways) > 1:
            raise ValueError("a network whose layers differ in direction cannot be trained")
        pairs = zip(self._network.state_shapes(x.shape[1]), first, strict=False)
        states = [x.new_zeros(shape) if given is None else given for shape, given in pairs]
        return call_as_node(self._layers, x, states, live, reverse=ways == {(True,)}, pads=self.pads)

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
            cell.effective_variant if cell.kind is GRU_RESET_FIRST else cell.variant,
        )
        return tensors if isinstance(self._module, (*LAYERS, GraphLayer)) else tensors.multiplied_out()


def _biases(cell: Cell) -> dict[str, Any]:
    return {key: bias for key in ("bias", "recurrent_bias", "gate_bias") if (bias := getattr(cell, key)) is not None}


Student = AffineStudent | NetworkStudent


def student_of(part: Part, name: str, modules: Mapping[str, nn.Module], device: torch.device = CPU) -> Student:
    if isinstance(part, Affine):
        return AffineStudent(part, device)
    embedding = modules[part.embedding] if isinstance(part, EmbeddedNetwork) else None
    return NetworkStudent(part, modules[name], device, embedding)


class Taught(FastModule):
    def forward(self, *inputs: Any, **named: Any) -> Any:
        return vars(self)[STUDENT](*inputs, **named)


class TaughtConvolution(FastModule):
    def forward(self: Any, input: Tensor) -> Any:
        return vars(self)[STUDENT](windows_of(self, input)).movedim(-1, -len(self.kernel_size) - 1).contiguous()


TAUGHT = mixins_with(Taught, Taught, Taught, TaughtConvolution)


@contextmanager
def standing_in(students: Mapping[nn.Module, Student]) -> Iterator[None]:
    """Inside, each module computes with its student's weights as they are now, and its own are not touched."""
    with ExitStack() as stack:
        for student in students.values():
            if isinstance(student, NetworkStudent):
                student.begin()
                if student.embedding is not None and student.rows is not None:
                    stack.enter_context(holding(student.embedding, student.rows))
        stock = {module: each for module, each in students.items() if not isinstance(module, GraphLayer)}
        stack.enter_context(temporary_mixins(TAUGHT, STUDENT, stock))
        for layer, student in students.items():
            if isinstance(layer, GraphLayer):
                stack.callback(setattr, layer, "compute", layer.compute)
                layer.compute = student
        yield
