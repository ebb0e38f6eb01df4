"""A recurrent network as plain values: layers of cells, each made of linear maps."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from leanlstm.core.arrays import Array, frozen
from leanlstm.core.cells import LSTM, Kind
from leanlstm.core.maps.factors import Dynamic
from leanlstm.core.maps.linear_map import Affine, LinearMap, Units, shares_projection
from leanlstm.core.variant import Variant

MOST_SPARE_LAYERS = 64
OUTPUT_OPTIONS = {
    "repeats_output": "outputs repeated on masked steps",
    "processing_order": "outputs in processing order",
}


@dataclass(frozen=True, eq=False)
class Cell:
    """One direction of one layer. Its `kind` makes the next state from `input(x) + bias` and `recurrent(h)`.

    `recurrent_bias` is added to the last gate's recurrent sum, if the kind has one. A `variant` that differs in nothing
    from the plain cell becomes None. A plain cell may have `fast_activations`, which err by about 1e-4.

    Only an LSTM has a `projection`, which maps h, or a `gate` map. With that it is an H-LSTM: the sum of the two
    products is a hidden layer, and the gates are `gate(relu(sum)) + gate_bias`.
    """

    input: LinearMap
    recurrent: LinearMap
    bias: Array
    projection: LinearMap | None = None
    reverse: bool = False
    gate: LinearMap | None = None
    gate_bias: Array | None = None
    units: Units | None = None
    variant: Variant | None = None
    kind: Kind = LSTM
    recurrent_bias: Array | None = None
    fast_activations: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "bias", frozen(self.bias, "a bias", ("float32",), 1))
        sizes = (self.input.outputs, self.recurrent.outputs, len(self.bias))
        if len(set(sizes)) > 1 or sizes[0] % self.kind.gate_count:
            gates = f"{self.kind.gate_count} gate(s) of one width"
            raise ValueError(f"input map, recurrent map and bias must give {gates}, not {sizes} values")
        self._check_gate()
        self._check_variant()
        self._check_kind()
        if self.projection is not None and self.projection.inputs != self.hidden:
            raise ValueError(f"the projection reads {self.projection.inputs} values of a cell with {self.hidden} units")
        if self.projection is not None and (self.projection.by_gate or self.projection.table is not None):
            raise ValueError("a projection has neither gates nor a table")
        for role, linear_map in self.maps().items():
            linear_map.check_outputs(f"the {role} map", gates=self.gates_of(role))
            if linear_map.banded:
                raise ValueError("only a map that stands alone can have bands")
            if role != "input" and linear_map.table is not None:
                raise ValueError("only an input map can have a table")
            if role != "recurrent" and isinstance(linear_map.factors[-1], Dynamic):
                raise ValueError("only a recurrent map can be dynamic")
        if self.recurrent.inputs != self.outputs:
            raise ValueError(f"the recurrent map reads {self.recurrent.inputs} values of a cell with {self.outputs}")
        if self.units is not None and (self.projection is not None or len(self.units.places) != self.hidden):
            raise ValueError(f"a narrowed cell has no projection, and a place for each of its {self.hidden} units")

    def _check_gate(self) -> None:
        if (self.gate is None) != (self.gate_bias is None):
            raise ValueError("a gate map and its bias come together")
        if self.gate is None or self.gate_bias is None:
            return
        object.__setattr__(self, "gate_bias", frozen(self.gate_bias, "a bias", ("float32",), 1))
        shape = len(self.bias), len(self.gate_bias)
        if (self.gate.inputs, self.gate.outputs) != shape or self.gate.outputs % self.kind.gate_count:
            raise ValueError(f"the gate map must turn {len(self.bias)} values into four gates, each with its bias")

    def _check_variant(self) -> None:
        if self.variant is None:
            return
        if not isinstance(self.variant, Variant):
            raise TypeError(f"a cell's variant must be a Variant, not {type(self.variant).__name__}")
        if (peepholes := self.variant.peepholes) is not None and peepholes.shape[1] != self.hidden:
            raise ValueError(f"a cell with {self.hidden} units cannot have peepholes for {peepholes.shape[1]}")
        if len(self.variant.activations) != len(self.kind.activations):
            raise ValueError(f"a variant of this {self.kind.family} needs {len(self.kind.activations)} activation(s)")
        if not self.variant.differences(self.kind.activations):
            object.__setattr__(self, "variant", None)
        elif self.fast_activations:
            raise ValueError("a variant of a cell has no fast activations")

    def _check_kind(self) -> None:
        kind, variant = self.kind, self.effective_variant
        only_for_lstms = {
            "projection": self.projection,
            "gate map": self.gate,
            "dynamic precision": self.dynamic,
            "peepholes": variant.peepholes is not None,
            "coupled gates": variant.coupled,
        }
        if kind is not LSTM and (found := [name for name, present in only_for_lstms.items() if present]):
            raise ValueError(f"{kind.with_article} has no {found[0]}; only an LSTM does")
        if self.recurrent_bias is not None:
            object.__setattr__(self, "recurrent_bias", frozen(self.recurrent_bias, "a bias", ("float32",), 1))
        if (0 if self.recurrent_bias is None else len(self.recurrent_bias)) != self.hidden * kind.has_recurrent_bias:
            has = "a" if kind.has_recurrent_bias else "no"
            raise ValueError(f"a cell of kind {kind.name!r} has {has} recurrent bias for each unit")

    @property
    def effective_variant(self) -> Variant:
        """Its variant, or one that describes the plain cell."""
        return self.variant or Variant(self.kind.activations)

    @property
    def bias_pair(self) -> tuple[Array, Array]:
        """A bias for each of its two products, as frameworks hold them. The first takes all that it can."""
        second = np.zeros_like(self.bias)
        if self.recurrent_bias is not None:
            second[-self.hidden :] = self.recurrent_bias
        return self.bias, second

    @property
    def hidden(self) -> int:
        """The units that it computes."""
        return (self.gate or self.recurrent).outputs // self.kind.gate_count

    @property
    def outputs(self) -> int:
        """The values that its own recurrent map and the next layer read."""
        return self.hidden if self.projection is None else self.projection.outputs

    @property
    def width(self) -> int:
        """The units that its host sees."""
        return self.hidden if self.units is None else self.units.width

    @property
    def places(self) -> Array:
        """Where its units stand among those."""
        return np.arange(self.hidden) if self.units is None else self.units.places

    @property
    def state_widths(self) -> tuple[int, ...]:
        """Of h and of any c, as its host sees them."""
        return (self.width if self.projection is None else self.outputs, self.width)[: len(self.kind.state)]

    @property
    def dynamic(self) -> Dynamic | None:
        last = self.recurrent.factors[-1]
        return last if isinstance(last, Dynamic) else None

    def maps(self) -> dict[str, LinearMap]:
        """The maps by role, which is also the name of the field that holds each."""
        roles = {"input": self.input, "recurrent": self.recurrent, "gate": self.gate, "projection": self.projection}
        return {role: linear_map for role, linear_map in roles.items() if linear_map is not None}

    def gates_of(self, role: str) -> int:
        """How many gates that map puts out; 0 if its outputs are something else."""
        return self.kind.gate_count * (role in (("input", "recurrent") if self.gate is None else ("gate",)))


@dataclass(frozen=True, eq=False)
class Network:
    """Stacked layers. Each is one cell, or a forward and a reverse cell whose outputs are concatenated.

    Two options give the outputs as Keras does. Both need a last layer of one cell, and neither changes the state.

    Args:
        repeats_output: a masked step repeats the row's last output of the call, in place of zeros.
        processing_order: the outputs of a reverse cell come in the order computed, the last step's first.
        spare_layers: how many further layers its host has, which were dropped. Their rows of the state are zeros.
    """

    layers: tuple[tuple[Cell, ...], ...]
    repeats_output: bool = False
    processing_order: bool = False
    spare_layers: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(tuple(layer) for layer in self.layers))
        if not self.layers or not all(self.layers):
            raise ValueError("a network needs at least one layer, and a cell in each")
        first = self.layers[0][0]
        width = first.input.inputs
        for index, layer in enumerate(self.layers):
            if len(layer) > 1 and [cell.reverse for cell in layer] != [False, True]:
                raise ValueError(f"layer {index} must be one cell, or a forward cell and then a reverse one")
            for cell in layer:
                if cell.input.inputs != width:
                    raise ValueError(f"layer {index} reads {cell.input.inputs} values, but is given {width}")
                if cell.kind.family != first.kind.family:
                    raise ValueError(f"layer {index} has another kind of cell than layer 0")
                if cell.state_widths != first.state_widths:
                    raise ValueError(f"layer {index} differs in width from layer 0, so they cannot share a state")
                if cell.hidden != layer[0].hidden:
                    raise ValueError(f"the two directions of layer {index} must have as many units")
            width = sum(cell.outputs for cell in layer)
        self._check_options()

    def _check_options(self) -> None:
        if type(self.spare_layers) is not int or not 0 <= self.spare_layers <= MOST_SPARE_LAYERS:
            raise ValueError(f"spare_layers must be from 0 to {MOST_SPARE_LAYERS}, not {self.spare_layers!r}")
        for option in OUTPUT_OPTIONS:
            if not isinstance(value := getattr(self, option), bool):
                raise TypeError(f"{option} must be true or false, not {value!r}")
            if value and len(self.layers[-1]) > 1:
                raise ValueError(f"{option} needs a last layer of one direction")
        if self.processing_order and not self.layers[-1][0].reverse:
            raise ValueError("processing_order needs a last layer that runs in reverse")

    @property
    def kind(self) -> Kind:
        """That of its first cell. The others are of the same family."""
        return self.layers[0][0].kind

    @property
    def inputs(self) -> int:
        return self.layers[0][0].input.inputs

    @property
    def outputs(self) -> int:
        return sum(cell.state_widths[0] for cell in self.layers[-1])

    @property
    def looks_ahead(self) -> bool:
        """Whether some cell runs in reverse, so that an output depends on later input."""
        return any(cell.reverse for _, cell in self.cells())

    @property
    def peculiarities(self) -> list[str]:
        """What sets it apart from the plain network of its kind, as messages name it."""
        found = [each for _, cell in self.cells() for each in cell.effective_variant.differences(cell.kind.activations)]
        return [*dict.fromkeys(found), *(name for option, name in OUTPUT_OPTIONS.items() if getattr(self, option))]

    def cells(self) -> Iterator[tuple[str, Cell]]:
        """Every cell with its name ("l0", "l0_reverse", "l1", ...), in the order of the state's first axis."""
        for index, layer in enumerate(self.layers):
            for cell in layer:
                yield cell_name(index, cell), cell

    def takes_projection(self, layer: int) -> bool:
        """Whether the first factor of this layer's input map is that of the recurrent map of the layer before."""
        if not 0 < layer < len(self.layers):
            return False
        before, this = self.layers[layer - 1 : layer + 1]
        return len(before) == len(this) == 1 and shares_projection(before[0].recurrent, this[0].input)

    def state_shapes(self, batch: int) -> tuple[tuple[int, int, int], ...]:
        """The shapes of h and of any c: (cells, batch, width), as in PyTorch."""
        cells = sum(map(len, self.layers)) + self.spare_layers * len(self.layers[-1])
        return tuple((cells, batch, width) for width in self.layers[0][0].state_widths)


Part: TypeAlias = Network | Affine
"""What one module of a model becomes."""

PartT = TypeVar("PartT", bound=Part)


def cell_name(layer: int, cell: Cell) -> str:
    return f"l{layer}_reverse" if cell.reverse else f"l{layer}"


def qualified(*names: str) -> str:
    """Joins names with dots. A model that is itself an LSTM has the empty name, which adds nothing."""
    return ".".join(name for name in names if name)


def maps_of(part: Part, prefix: str = "") -> dict[str, LinearMap]:
    """A part's maps by name: "lstm.l0.input" and so on for the network "lstm"; "head" for the affine "head"."""
    if isinstance(part, Affine):
        return {prefix: part.map}
    return {qualified(prefix, name, role): found for name, cell in part.cells() for role, found in cell.maps().items()}


def input_maps(part: Part, prefix: str = "") -> dict[str, LinearMap]:
    """Those of `maps_of` that read what the part is given."""
    if isinstance(part, Affine):
        return {prefix: part.map}
    return {qualified(prefix, cell_name(0, cell), "input"): cell.input for cell in part.layers[0]}


def networks_in(parts: Mapping[str, Part]) -> dict[str, Network]:
    return {name: part for name, part in parts.items() if isinstance(part, Network)}


def gates_of(part: Part, prefix: str = "") -> dict[str, int]:
    """How many gates each of `maps_of` puts out; 0 for one whose outputs are something else."""
    if isinstance(part, Affine):
        return {prefix: 0}
    return {qualified(prefix, name, role): cell.gates_of(role) for name, cell in part.cells() for role in cell.maps()}


def with_maps(part: PartT, maps: Mapping[str, LinearMap], prefix: str = "") -> PartT:
    """`part` with those of its maps that `maps` names exchanged. Names are those of `maps_of`."""
    if isinstance(part, Affine):
        return replace(part, map=maps.get(prefix, part.map))

    def exchanged(index: int, cell: Cell) -> Cell:
        name = qualified(prefix, cell_name(index, cell))
        chosen: dict[str, Any] = {role: maps.get(qualified(name, role), old) for role, old in cell.maps().items()}
        return replace(cell, **chosen)

    assert isinstance(part, Network)
    layers = tuple(tuple(exchanged(index, cell) for cell in layer) for index, layer in enumerate(part.layers))
    return replace(part, layers=layers)


def with_fast_activations(part: PartT, maps: Collection[str], prefix: str = "") -> PartT:
    """`part` with fast activations in just the plain cells whose recurrent maps are among those named."""
    if not isinstance(part, Network):
        return part

    def changed(index: int, cell: Cell) -> Cell:
        fast = cell.variant is None and qualified(prefix, cell_name(index, cell), "recurrent") in maps
        return cell if fast == cell.fast_activations else replace(cell, fast_activations=fast)

    layers = tuple(tuple(changed(index, cell) for cell in layer) for index, layer in enumerate(part.layers))
    return part if layers == part.layers else replace(part, layers=layers)


def fast_maps(part: Part) -> list[str]:
    """The recurrent maps of the cells that have fast activations."""
    cells = part.cells() if isinstance(part, Network) else ()
    return [qualified(name, "recurrent") for name, cell in cells if cell.fast_activations]
