"""Describes a part as JSON that refers to named arrays, and builds it again. See docs/file-format.md."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any, TypeAlias

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.core.blocks import BLOCK_INPUTS, BLOCK_OUTPUTS, as_blocks, from_blocks, grid_shape
from leanlstm.core.detector import Detector
from leanlstm.core.factors import (
    INT4_GROUP,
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
from leanlstm.core.linear_map import Affine, LinearMap, Preview, Units
from leanlstm.core.network import OUTPUT_OPTIONS, Cell, Network, Part, cell_name
from leanlstm.core.variant import Activation, Variant

Entry: TypeAlias = dict[str, Any]

UPGRADE = "a newer leanlstm may read it"


class Describer:
    """Describes parts, and collects in `arrays` what the descriptions refer to."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}

    def part(self, part: Part, prefix: str) -> Entry:
        return self.affine(part, prefix) if isinstance(part, Affine) else self.network(part, prefix)

    def affine(self, affine: Affine, prefix: str) -> Entry:
        entry = {"kind": "affine", "map": self.chain(affine.map.factors, f"{prefix}/map")}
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
        return {"kind": "network", "layers": layers} | {key: True for key in OUTPUT_OPTIONS if getattr(network, key)}

    def cell(self, cell: Cell, prefix: str, shared: list[Entry]) -> Entry:
        """`shared` describes the first factors of the input map, as far as they are stored already."""
        maps = {}
        for role, linear_map in cell.maps().items():
            known = shared if role == "input" else []
            maps[role] = known + self.chain(linear_map.factors[len(known) :], f"{prefix}/{role}")
        entry: Entry = {**maps, **self.store(prefix, bias=cell.bias, table=cell.input.table, gate_bias=cell.gate_bias)}
        entry |= {} if cell.variant is None else {"variant": self.variant(cell.variant, prefix)}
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
        if isinstance(factor, Dynamic):
            arrays = self.store(prefix, values=factor.values, scales=factor.scales)
            return {"kind": "dynamic", **arrays, "detector": asdict(factor.detector)}
        if factor.steps is not None:
            levels = np.pad(factor.levels(), ((0, 0), (0, factor.inputs % 2)))
            values = to_nibbles(levels[:, ::2], levels[:, 1::2])
            arrays = self.store(prefix, values=values, steps=factor.steps, scales=factor.scales)
            return {"kind": "int4", "inputs": factor.inputs, **arrays}
        kind = "each_gate" if factor.each_gate else "dense"
        return {"kind": kind, **self.store(prefix, values=factor.values, scales=factor.scales)}

    def store(self, prefix: str, **fields: Array | None) -> dict[str, str]:
        """Keeps the arrays that are present, and returns the name of each by field."""
        present = {field: array for field, array in fields.items() if array is not None}
        self.arrays |= {f"{prefix}/{field}": array for field, array in present.items()}
        return {field: f"{prefix}/{field}" for field in present}


class Builder:
    """Builds parts from descriptions. What it does not know it refuses, since to ignore it would change results."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = arrays

    def part(self, entry: Entry) -> Part:
        if kind_of(entry, "part", known=("network", "affine")) == "affine":
            check_fields(entry, "an affine part", required=("kind", "map"), optional=("bias", "preview", "units"))
            preview = self.preview(entry["preview"]) if "preview" in entry else None
            return Affine(self.map(entry["map"]), self.optional(entry, "bias"), preview, self.units(entry))
        check_fields(entry, "a network", required=("kind", "layers"), optional=tuple(OUTPUT_OPTIONS))
        layers = tuple(tuple(self.cell(cell) for cell in layer) for layer in entry["layers"])
        return Network(layers, **{key: entry[key] for key in OUTPUT_OPTIONS if key in entry})

    def cell(self, entry: Entry) -> Cell:
        optional = "projection", "table", "gate", "gate_bias", "units", "variant"
        check_fields(entry, "a cell", required=("input", "recurrent", "bias", "reverse"), optional=optional)
        if not isinstance(entry["reverse"], bool):
            raise ValueError(f"a cell's field 'reverse' must be true or false, not {entry['reverse']!r}")
        return Cell(
            input=self.map(entry["input"], self.optional(entry, "table")),
            recurrent=self.map(entry["recurrent"]),
            bias=self.array(entry["bias"]),
            projection=self.map(entry["projection"]) if "projection" in entry else None,
            reverse=entry["reverse"],
            gate=self.map(entry["gate"]) if "gate" in entry else None,
            gate_bias=self.optional(entry, "gate_bias"),
            units=self.units(entry),
            variant=self.variant(entry["variant"]) if "variant" in entry else None,
        )

    def variant(self, entry: Entry) -> Variant:
        check_fields(entry, "a variant", required=("activations", "coupled"), optional=("clip", "peepholes"))
        for each in entry["activations"]:
            check_fields(each, "an activation", required=("name", "alpha", "beta"))
        activations: Any = tuple(Activation(**each) for each in entry["activations"])
        return Variant(activations, entry.get("clip"), self.optional(entry, "peepholes"), entry["coupled"])

    def units(self, owner: Entry) -> Units | None:
        if "units" not in owner:
            return None
        check_fields(owner["units"], "the field 'units'", required=("places", "width"))
        return Units(self.array(owner["units"]["places"]), owner["units"]["width"])

    def preview(self, entry: Entry) -> Preview:
        check_fields(entry, "a preview", required=("map", "exact"))
        return Preview(self.map(entry["map"]), entry["exact"])

    def map(self, entries: list[Entry], table: Array | None = None) -> LinearMap:
        return LinearMap(tuple(self.factor(entry) for entry in entries), table)

    def factor(self, entry: Entry) -> Factor:
        kind = kind_of(entry, "factor", known=("dense", "diagonal", "each_gate", "sparse", "int4", "dynamic"))
        if kind == "int4":
            return self.int4(entry)
        if kind == "dynamic":
            check_fields(entry, "a dynamic factor", required=("kind", "values", "scales", "detector"))
            check_fields(entry["detector"], "a detector", required=tuple(each.name for each in fields(Detector)))
            return Dynamic(
                self.array(entry["values"]), self.array(entry["scales"]), detector=Detector(**entry["detector"])
            )
        if kind == "sparse":
            return self.sparse(entry)
        if kind == "diagonal":
            check_fields(entry, "a diagonal factor", required=("kind", "values"))
            return Diagonal(self.array(entry["values"]))
        check_fields(entry, "a dense factor", required=("kind", "values"), optional=("scales",))
        return Dense(self.array(entry["values"]), self.optional(entry, "scales"), kind == "each_gate")

    def int4(self, entry: Entry) -> Dense:
        check_fields(entry, "an int4 factor", required=("kind", "inputs", "values", "steps", "scales"))
        inputs, nibbles, steps = entry["inputs"], self.array(entry["values"]), self.array(entry["steps"])
        if type(inputs) is not int or [(array.dtype.name, array.shape[1:]) for array in (nibbles, steps)] != [
            ("uint8", (-(-inputs // 2),)),
            ("int8", (-(-inputs // INT4_GROUP),)),
        ]:
            raise ValueError(
                f"an int4 factor needs a byte for two of its {inputs!r} inputs, and a step for {INT4_GROUP}"
            )
        return Dense(_levels(nibbles)[:, :inputs] * per_input(steps, inputs), self.array(entry["scales"]), steps=steps)

    def sparse(self, entry: Entry) -> Sparse:
        required = "kind", "shape", "gates", "values", "kept"
        check_fields(entry, "a sparse factor", required=required, optional=("scales",))
        shape, gates, values, bits = (
            entry["shape"],
            entry["gates"],
            self.array(entry["values"]),
            self.array(entry["kept"]),
        )
        if (
            not isinstance(shape, list)
            or [type(size) for size in (*shape, gates)] != [int, int, bool]
            or min(shape) < 1
        ):
            raise ValueError("a sparse factor's 'shape' must be two positive numbers, and its 'gates' true or false")
        rows, columns = grid_shape(tuple(shape), gates)
        if (bits.dtype.name, bits.shape) != ("uint8", (-(-rows * columns // 8),)):
            raise ValueError(f"a sparse factor of shape {shape} needs a bit for each of {rows} x {columns} blocks")
        kept = np.unpackbits(bits, count=rows * columns).reshape(rows, columns).astype(bool)
        steps = None
        if values.dtype == np.uint8 and values.ndim:
            values, steps = _levels(values), np.ones(steps_shape(*shape), np.int8)
        if values.shape != (kept.sum(), BLOCK_OUTPUTS, BLOCK_INPUTS):
            raise ValueError(f"a sparse factor that keeps {kept.sum()} blocks cannot have values of {values.shape}")
        blocks = np.zeros((rows, columns, BLOCK_OUTPUTS, BLOCK_INPUTS), values.dtype)
        blocks[kept] = values
        factor = Sparse(
            from_blocks(blocks, tuple(shape), gates), self.optional(entry, "scales"), steps=steps, gates=gates
        )
        if np.count_nonzero(factor.values) != np.count_nonzero(values):
            raise ValueError("a sparse factor has weights outside its shape")
        return factor

    def optional(self, entry: Entry, field: str) -> Array | None:
        return self.array(entry[field]) if field in entry else None

    def array(self, name: str) -> Array:
        if name not in self.arrays:
            raise ValueError(f"the manifest refers to a tensor {name!r} that the file lacks")
        return self.arrays[name]


def _levels(nibbles: Array) -> Array:
    return np.stack(from_nibbles(nibbles), axis=-1).reshape(*nibbles.shape[:-1], 2 * nibbles.shape[-1])


def kind_of(entry: object, what: str, *, known: tuple[str, ...]) -> str:
    if not isinstance(entry, dict) or "kind" not in entry:
        raise ValueError(f"a {what} lacks the field 'kind'")
    if entry["kind"] not in known:
        raise ValueError(f"a {what} is of the unknown kind {entry['kind']!r}; {UPGRADE}")
    return entry["kind"]


def check_fields(entry: object, what: str, *, required: tuple[str, ...], optional: tuple[str, ...] = ()) -> None:
    if not isinstance(entry, dict):
        raise ValueError(f"{what} must be a JSON object, not {type(entry).__name__}")
    if unknown := [field for field in entry if field not in required + optional]:
        raise ValueError(f"{what} has the unknown field {unknown[0]!r}; {UPGRADE}")
    if missing := [field for field in required if field not in entry]:
        raise ValueError(f"{what} lacks the field {missing[0]!r}")
