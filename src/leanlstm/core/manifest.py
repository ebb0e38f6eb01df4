"""Describes a part as JSON that refers to named arrays, and builds it again. See docs/file-format.md."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from leanlstm.core.arrays import Array
from leanlstm.core.factors import Dense, Factor
from leanlstm.core.linear_map import Affine, LinearMap
from leanlstm.core.network import Cell, Network, Part, cell_name

Entry: TypeAlias = dict[str, Any]

UPGRADE = "a newer leanlstm may read it"


class Describer:
    """Describes parts, and collects in `arrays` what the descriptions refer to."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}

    def part(self, part: Part, prefix: str) -> Entry:
        if isinstance(part, Affine):
            return {"kind": "affine", "map": self.map(part.map, f"{prefix}/map"), **self.store(prefix, bias=part.bias)}
        layers = [
            [self.cell(cell, f"{prefix}/{cell_name(index, cell)}") for cell in layer]
            for index, layer in enumerate(part.layers)
        ]
        return {"kind": "network", "layers": layers}

    def cell(self, cell: Cell, prefix: str) -> Entry:
        maps = {role: self.map(linear_map, f"{prefix}/{role}") for role, linear_map in cell.maps().items()}
        return {**maps, **self.store(prefix, bias=cell.bias), "reverse": bool(cell.reverse)}

    def map(self, linear_map: LinearMap, prefix: str) -> list[Entry]:
        return [self.factor(factor, f"{prefix}/{index}") for index, factor in enumerate(linear_map.factors)]

    def factor(self, factor: Factor, prefix: str) -> Entry:
        return {"kind": "dense", **self.store(prefix, values=factor.values, scales=factor.scales)}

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
            check_fields(entry, "an affine part", required=("kind", "map"), optional=("bias",))
            return Affine(self.map(entry["map"]), self.array(entry["bias"]) if "bias" in entry else None)
        check_fields(entry, "a network", required=("kind", "layers"))
        return Network(tuple(tuple(self.cell(cell) for cell in layer) for layer in entry["layers"]))

    def cell(self, entry: Entry) -> Cell:
        check_fields(entry, "a cell", required=("input", "recurrent", "bias", "reverse"), optional=("projection",))
        if not isinstance(entry["reverse"], bool):
            raise ValueError(f"a cell's field 'reverse' must be true or false, not {entry['reverse']!r}")
        return Cell(
            input=self.map(entry["input"]),
            recurrent=self.map(entry["recurrent"]),
            bias=self.array(entry["bias"]),
            projection=self.map(entry["projection"]) if "projection" in entry else None,
            reverse=entry["reverse"],
        )

    def map(self, entries: list[Entry]) -> LinearMap:
        return LinearMap(tuple(self.factor(entry) for entry in entries))

    def factor(self, entry: Entry) -> Factor:
        kind_of(entry, "factor", known=("dense",))
        check_fields(entry, "a dense factor", required=("kind", "values"), optional=("scales",))
        return Dense(self.array(entry["values"]), self.array(entry["scales"]) if "scales" in entry else None)

    def array(self, name: str) -> Array:
        if name not in self.arrays:
            raise ValueError(f"the manifest refers to a tensor {name!r} that the file lacks")
        return self.arrays[name]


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
