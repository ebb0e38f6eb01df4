"""A report of what is or would be replaced in a model, and of what is left."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from leanlstm.calls.sessions import Runnable
from leanlstm.core import Affine, Dense, LinearMap, Network, Part, maps_of
from leanlstm.core.format.container import FormatError
from leanlstm.core.network import fast_maps
from leanlstm.core.provenance import Provenance, Record
from leanlstm.core.text import escaped
from leanlstm.inspection.verdict import Verdict
from leanlstm.runtime import PackedNetwork


@dataclass(frozen=True)
class Entry:
    """One module or node that is accelerated, or that `accelerate` would convert."""

    name: str
    kind: str
    form: str | None  # of its maps, such as "int8"; None while it is not accelerated
    fast: bool  # whether an ordinary call would run in the engine now
    weight_bytes: int
    engine_bytes: int
    notes: tuple[str, ...]

    @property
    def status(self) -> str:
        if self.form is None:
            return "would be replaced"
        return f"accelerated, {self.form}" + ("" if self.fast else ", not fast now")


@dataclass(frozen=True, repr=False)
class Inspection:
    """Print it. `skipped` gives the reason and the remedy by module name."""

    modules: tuple[Entry, ...]
    skipped: dict[str, str]
    tensor_bytes: int  # all parameters and buffers, shared memory counted once
    holder: str = "PyTorch tensors"
    notes: tuple[str, ...] = ()
    verdict: Verdict | None = None  # given a sample
    provenance: Provenance | None = None  # of the result of a search

    @property
    def fast(self) -> bool:
        """Whether something is accelerated, and all that is would run in the engine now."""
        accelerated = [entry for entry in self.modules if entry.form is not None]
        return bool(accelerated) and all(entry.fast for entry in accelerated)

    @property
    def engine_bytes(self) -> int:
        return sum(entry.engine_bytes for entry in self.modules)

    def __repr__(self) -> str:
        rows = [("module", "class", "status", "weight bytes", "engine bytes")] + [
            (_shown(entry.name), entry.kind, entry.status, f"{entry.weight_bytes:,}", f"{entry.engine_bytes:,}")
            for entry in self.modules
        ]
        columns = [f"{{:{side}{max(len(row[index]) for row in rows)}}}" for index, side in enumerate("<<<>>")]
        lines = (
            ["  ".join(columns).format(*row) for row in rows]
            if self.modules
            else ["No LSTM, GRU or RNN can be converted."]
        )
        lines += [f"{_shown(entry.name)}: {note}" for entry in self.modules for note in entry.notes]
        lines += [f"skipped {_shown(name)}: {reason}" for name, reason in self.skipped.items()]
        memory = f"Memory: {self.tensor_bytes:,} bytes of {self.holder}"
        lines += [*self.notes, memory + (f", and {self.engine_bytes:,} in the engine" if self.engine_bytes else "")]
        lines += [] if self.provenance is None else ["", *self.provenance.sentences()]
        return "\n".join(map(escaped, lines if self.verdict is None else [*lines, "", *str(self.verdict).split("\n")]))


def with_provenance(found: Inspection, record: Record) -> Inspection:
    try:
        return found if record is None else replace(found, provenance=Provenance.of(record))
    except FormatError as error:
        return replace(found, notes=(*found.notes, f"{str(error)[0].upper()}{str(error)[1:]}."))


def inspect_packed(session: Runnable, other_bytes: int, holder: str) -> Inspection:
    """Linear layers that are as they were given are only counted."""
    entries, plain = list[Entry](), list[Entry]()
    for name, packed in session.packed.items():
        part = packed._unpack()
        entry = Entry(name, kind_of(part), describe(part), True, dense_bytes(part), packed.nbytes, ())
        (plain if isinstance(part, Affine) and entry.form == "float32" else entries).append(entry)
    inside = "The whole graph runs" if session.engine else f"{len(session.region_slots)} region(s) of the graph run"
    further = (
        f", with {len(plain)} more linear layer(s) of {sum(each.engine_bytes for each in plain):,} bytes in float32"
    )
    notes = (f"{inside} in the engine{further * bool(plain)}.",) if session.engine or session.region_slots else ()
    return Inspection(tuple(entries), dict(session.skipped), other_bytes, holder, notes)


def inspect_parts(parts: Mapping[str, Part], skipped: dict[str, str], size: int, *, converted: bool) -> Inspection:
    """Of the layers in a file of that size."""
    entries = []
    for name, part in parts.items():
        kind = f"{part.kind.family}({part.inputs} to {part.outputs})" if isinstance(part, Network) else "Linear"
        packed = PackedNetwork(part).nbytes if converted and isinstance(part, Network) else 0
        entries.append(
            Entry(name, kind, describe(part) if converted else None, converted, dense_bytes(part), packed, ())
        )
    return Inspection(tuple(entries), skipped, size, "the file")


def kind_of(part: Part) -> str:
    if not isinstance(part, Network):
        return f"Linear({part.inputs}, {part.map.outputs})"
    first, *rest = part.layers[0]
    return f"{first.kind.family}({part.inputs}, {first.hidden}{', bidirectional' if rest else ''})"


def dense_bytes(part: Part) -> int:
    """In float32."""
    return sum(4 * each.inputs * each.outputs for each in maps_of(part).values())


def describe(part: Part) -> str:
    """The forms of a part's maps, each once: "int8", or "float16 with a table, int8 of rank 32"."""

    def form(linear_map: LinearMap) -> str:
        text = "/".join(dict.fromkeys(factor.precision for factor in linear_map.factors if isinstance(factor, Dense)))
        if linear_map.banded is not None:
            text += f" in bands of rank {', '.join(str(rank) for rank, _ in linear_map.banded.bands)}"
        elif linear_map.rank is not None:
            text += f" of {'CP ' if linear_map.by_gate else ''}rank {linear_map.rank}"
        if linear_map.density is not None:
            text += f" at density {linear_map.density:.2g}"
        return text if linear_map.table is None else f"{text} with a table"

    if isinstance(part, Affine) and part.preview is not None:
        return f"estimated in {form(part.preview.map)}, top {part.preview.exact} exact"
    forms = [form(linear_map) for linear_map in maps_of(part).values()]
    cells = () if isinstance(part, Affine) else part.cells()
    forms += [f"{cell.hidden} of {cell.width} units" for _, cell in cells if cell.units is not None]
    forms += ["fast activations"] if fast_maps(part) else []
    if not isinstance(part, Affine) and part.spare_layers:
        forms.append(f"{len(part.layers)} of {len(part.layers) + part.spare_layers} layers")
    if isinstance(part, Affine) and part.units is not None:
        forms.append(f"{part.map.inputs} of {part.inputs} inputs")
    return ", ".join(dict.fromkeys(forms))


def _shown(name: str) -> str:
    return escaped(name) or "(model)"
