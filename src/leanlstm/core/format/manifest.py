"""Describes a part as JSON that refers to named arrays, and builds it again. See docs/file-format.md."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, TypeAlias

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.core.cells import KINDS, LSTM, Kind
from leanlstm.core.maps.blocks import BLOCK_INPUTS, BLOCK_OUTPUTS, as_blocks, from_blocks, grid_shape
from leanlstm.core.maps.detector import Detector
from leanlstm.core.maps.factors import (
    Banded,
    Dense,
    Diagonal,
    Dynamic,
    Factor,
    Sparse,
    from_nibbles,
    per_input,
    steps_shape,
    to_nibbles,
)
from leanlstm.core.maps.linear_map import Affine, LinearMap, Preview, Units
from leanlstm.core.network import OUTPUT_OPTIONS, Cell, Network, Part, cell_name
from leanlstm.core.variant import Activation, Variant

Entry: TypeAlias = dict[str, Any]

NETWORK_OPTIONS = (*OUTPUT_OPTIONS, "spare_layers")


class Describer:
    """Describes parts, and collects in `arrays` what the descriptions refer to."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}

    def part(self, part: Part, prefix: str) -> Entry:
        return self.affine(part, prefix) if isinstance(part, Affine) else self.network(part, prefix)

    def affine(self, affine: Affine, prefix: str) -> Entry:
        entry: Entry = {"kind": "affine", "map": self.chain(affine.map.factors, f"{prefix}/map")}
        entry |= {"groups": affine.groups} if affine.groups > 1 else {}
        preview: Entry = {}
        if affine.preview is not None:
            chain = self.chain(affine.preview.map.factors, f"{prefix}/preview")
            preview["preview"] = {"map": chain, "exact": affine.preview.exact}
        return entry | self.store(prefix, bias=affine.bias) | preview | self.units(affine.units, prefix)

    def network(self, network: Network, prefix: str) -> Entry:
        layers: list[list[Entry]] = []
        for index, layer in enumerate(network.layers):
            shared = layers[-1][0]["recurrent"][:1] if network.takes_projection(index) else []
            layers.append([self.cell(cell, f"{prefix}/{cell_name(index, cell)}", shared) for cell in layer])
        options = {key: value for key in NETWORK_OPTIONS if (value := getattr(network, key))}
        return {"kind": "network", "layers": layers} | options

    def cell(self, cell: Cell, prefix: str, shared: list[Entry]) -> Entry:
        """`shared` describes the first factors of the input map, as far as they are stored already."""
        maps = {}
        for role, linear_map in cell.maps().items():
            known = shared if role == "input" else []
            maps[role] = known + self.chain(linear_map.factors[len(known) :], f"{prefix}/{role}")
        entry: Entry = {"kind": cell.kind.name, **maps}
        entry |= self.store(prefix, bias=cell.bias, recurrent_bias=cell.recurrent_bias)
        entry |= self.store(prefix, table=cell.input.table, gate_bias=cell.gate_bias)
        entry |= {} if cell.variant is None else {"variant": self.variant(cell.variant, prefix)}
        entry |= {"fast_activations": True} if cell.fast_activations else {}
        return entry | self.units(cell.units, prefix) | {"reverse": bool(cell.reverse)}

    def variant(self, variant: Variant, prefix: str) -> Entry:
        entry: Entry = {"activations": [asdict(each) for each in variant.activations], "coupled": variant.coupled}
        entry |= {} if variant.clip is None else {"clip": variant.clip}
        return entry | self.store(prefix, peepholes=variant.peepholes)

    def units(self, units: Units | None, prefix: str) -> Entry:
        return {} if units is None else {"units": {**self.store(prefix, places=units.places), "width": units.width}}

    def chain(self, factors: tuple[Factor, ...], prefix: str) -> list[Entry]:
        return [self.factor(factor, f"{prefix}/{index}") for index, factor in enumerate(factors)]

    def factor(self, factor: Factor, prefix: str) -> Entry:
        if isinstance(factor, Diagonal):
            return {"kind": "diagonal", **self.store(prefix, values=factor.values)}
        if isinstance(factor, Sparse):
            values = as_blocks(factor.values, factor.gates)[factor.kept]
            if factor.steps is not None:
                values = to_nibbles(values[..., ::2], values[..., 1::2])
            arrays = self.store(prefix, values=values, kept=np.packbits(factor.kept), scales=factor.scales)
            return {"kind": "sparse", "shape": list(factor.values.shape), "gates": bool(factor.gates), **arrays}
        if isinstance(factor, Banded):
            return {"kind": "banded", "bands": [self.band(factor, at, prefix) for at in range(len(factor.bands))]}
        if isinstance(factor, Dynamic) and factor.residual is not None:
            base, residual = (self.factor(plane, f"{prefix}/{at}") for at, plane in enumerate(factor.planes()))
            return {"kind": "two_planes", "base": base, "residual": residual, "detector": _detector(factor.detector)}
        if isinstance(factor, Dynamic):
            arrays = self.store(prefix, values=factor.values, scales=factor.scales)
            return {"kind": "dynamic", **arrays, "detector": _detector(factor.detector)}
        if factor.steps is not None:
            levels = np.pad(factor.levels(), ((0, 0), (0, factor.inputs % 2)))
            values = to_nibbles(levels[:, ::2], levels[:, 1::2])
            arrays = self.store(prefix, values=values, steps=factor.steps, scales=factor.scales)
            return {"kind": "int4", "inputs": factor.inputs, **arrays}
        kind = "each_gate" if factor.each_gate else "dense"
        return {"kind": kind, **self.store(prefix, values=factor.values, scales=factor.scales)}

    def band(self, factor: Banded, index: int, prefix: str) -> Entry:
        """The first has a row for every output, of zeros where a later band has that."""
        rank, outputs = factor.bands[index]
        rows = outputs if index else slice(None)
        values = np.where((factor.ranks == rank)[rows, None], factor.values[rows, :rank], 0)
        scales = None if factor.scales is None else factor.scales[rows]
        return self.store(f"{prefix}/{index}", values=values, scales=scales, outputs=outputs if index else None)

    def store(self, prefix: str, **fields: Array | None) -> dict[str, str]:
        """Keeps the arrays that are present, and returns the name of each by field."""
        present = {field: array for field, array in fields.items() if array is not None}
        self.arrays |= {f"{prefix}/{field}": array for field, array in present.items()}
        return {field: f"{prefix}/{field}" for field in present}


def kind_of(cell: Entry) -> Kind:
    return KINDS[cell.get("kind", LSTM.name)]


class Builder:
    """Builds parts from descriptions that the native loader has checked."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = arrays

    def part(self, entry: Entry) -> Part:
        if entry["kind"] == "affine":
            shown = entry.get("preview")
            preview = None if shown is None else Preview(self.map(shown["map"]), shown["exact"])
            return Affine(
                self.map(entry["map"]), self.optional(entry, "bias"), preview, self.units(entry), entry.get("groups", 1)
            )
        layers = tuple(tuple(self.cell(cell) for cell in layer) for layer in entry["layers"])
        return Network(layers, **{key: entry[key] for key in NETWORK_OPTIONS if key in entry})

    def cell(self, entry: Entry) -> Cell:
        kind = kind_of(entry)
        return Cell(
            input=self.map(entry["input"], kind.gate_count, self.optional(entry, "table")),
            recurrent=self.map(entry["recurrent"], kind.gate_count),
            bias=self.arrays[entry["bias"]],
            projection=self.map(entry["projection"]) if "projection" in entry else None,
            reverse=entry["reverse"],
            gate=self.map(entry["gate"], kind.gate_count) if "gate" in entry else None,
            gate_bias=self.optional(entry, "gate_bias"),
            units=self.units(entry),
            variant=self.variant(entry["variant"]) if "variant" in entry else None,
            kind=kind,
            recurrent_bias=self.optional(entry, "recurrent_bias"),
            fast_activations=entry.get("fast_activations", False),
        )

    def variant(self, entry: Entry) -> Variant:
        activations = tuple(Activation(**each) for each in entry["activations"])
        return Variant(activations, entry.get("clip"), self.optional(entry, "peepholes"), entry["coupled"])

    def units(self, owner: Entry) -> Units | None:
        return Units(self.arrays[owner["units"]["places"]], owner["units"]["width"]) if "units" in owner else None

    def map(self, entries: list[Entry], gates: int = 0, table: Array | None = None) -> LinearMap:
        """`gates` are those of the cell that it is in."""
        return LinearMap(tuple(self.factor(entry, gates) for entry in entries), table)

    def factor(self, entry: Entry, gates: int) -> Factor:
        if entry["kind"] == "banded":
            return self.banded(entry["bands"])
        if entry["kind"] == "two_planes":
            return Dynamic.of_planes(
                self.int4(entry["base"]), self.int4(entry["residual"]), Detector(**entry["detector"])
            )
        values, scales = self.arrays[entry["values"]], self.optional(entry, "scales")
        match entry["kind"]:
            case "diagonal":
                return Diagonal(values)
            case "dynamic":
                return Dynamic(values, scales, detector=Detector(**entry["detector"]))
            case "int4":
                return self.int4(entry)
            case "sparse":
                return self.sparse(entry, gates * entry["gates"])
        return Dense(values, scales, gates * (entry["kind"] == "each_gate"))

    def int4(self, entry: Entry) -> Dense:
        nibbles, scales, steps = (self.arrays[entry[field]] for field in ("values", "scales", "steps"))
        return Dense(_levels(nibbles)[:, : entry["inputs"]] * per_input(steps, entry["inputs"]), scales, steps=steps)

    def banded(self, bands: list[Entry]) -> Banded:
        first, last = (self.arrays[bands[at]["values"]] for at in (0, -1))
        values, ranks = np.zeros((len(first), last.shape[1]), first.dtype), np.zeros(len(first), np.int32)
        scales = np.zeros(len(first), np.float32) if "scales" in bands[0] else None
        for band in bands:
            rows, own = self.arrays[band["outputs"]] if "outputs" in band else slice(None), self.arrays[band["values"]]
            values[rows, : own.shape[1]], ranks[rows] = own, own.shape[1]
            if scales is not None:
                scales[rows] = self.arrays[band["scales"]]
        return Banded(values, scales, ranks=ranks)

    def sparse(self, entry: Entry, gates: int) -> Sparse:
        shape, values, steps = tuple(entry["shape"]), self.arrays[entry["values"]], None
        rows, columns = grid_shape(shape, gates)
        if values.dtype == np.uint8:
            values, steps = _levels(values), np.ones(steps_shape(*shape), np.int8)
        blocks = np.zeros((rows, columns, BLOCK_OUTPUTS, BLOCK_INPUTS), values.dtype)
        kept = np.unpackbits(self.arrays[entry["kept"]], count=rows * columns)
        blocks[kept.reshape(rows, columns).astype(bool)] = values
        return Sparse(from_blocks(blocks, shape, gates), self.optional(entry, "scales"), steps=steps, gates=gates)

    def optional(self, entry: Entry, field: str) -> Array | None:
        return self.arrays[entry[field]] if field in entry else None


def _levels(nibbles: Array) -> Array:
    return np.stack(from_nibbles(nibbles), axis=-1).reshape(*nibbles.shape[:-1], 2 * nibbles.shape[-1])


def _detector(detector: Detector) -> dict[str, Any]:
    """Without a gate it has the entry, and so its model the checksum, that it always had."""
    return {key: value for key, value in asdict(detector).items() if (key, value) != ("gate", None)}
