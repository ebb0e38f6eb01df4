"""Runs a whole graph in one native call."""

import json
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from typing import Any, Self

from leanlstm import _native
from leanlstm.core import Affine, Part
from leanlstm.core.arrays import Array
from leanlstm.core.format.container import from_buffers, to_buffers
from leanlstm.graph import Graph
from leanlstm.graph.structure import ports_of
from leanlstm.runtime.affine import PackedAffine
from leanlstm.runtime.isa import active_instruction_set
from leanlstm.runtime.network import PackedNetwork

PackedPart = PackedNetwork | PackedAffine


def pack(part: Part, *, threads: int = 1) -> PackedPart:
    return PackedAffine(part, threads=threads) if isinstance(part, Affine) else PackedNetwork(part, threads=threads)


class PackedGraph:
    """Immutable, so threads may share it. Making one raises ValueError for a graph that breaks a rule.

    Args:
        entry, arrays: a graph's description.
        parts: its parts, by name.

    Attributes:
        run: gives the outputs for a dict of feeds, or None unless those are just the inputs, each a C-contiguous array
            of its very type. It raises ValueError for shapes or values that the graph cannot take.
    """

    run: Callable[[object], list[Array] | None]

    def __init__(self, entry: Mapping[str, Any], arrays: Mapping[str, Array], parts: Mapping[str, PackedPart]) -> None:
        self._json = json.dumps(entry)
        self._native = _native.Graph(self._json, to_buffers(arrays))
        self.inputs, self.outputs = ports_of(entry["inputs"]), ports_of(entry["outputs"])
        if len({port.name for port in self.inputs}) < len(self.inputs):
            raise ValueError("two of the graph's inputs have one name")
        if missing := [name for name in entry["parts"] if name not in parts]:
            raise ValueError(f"the graph lacks its part {missing[0]!r}")
        self._order = list(entry["parts"])
        self._bind(parts)

    @classmethod
    def of(cls, graph: Graph, packed: Mapping[str, PackedPart] | None = None, *, threads: int = 1) -> Self:
        """`packed` are those of its parts that need no packing. Nodes that share a part share its packed form."""
        done = {graph.parts[name]: each for name, each in (packed or {}).items() if name in graph.parts}
        for part in graph.parts.values():
            done[part] = done.get(part) or pack(part, threads=threads)
        return cls(*graph.describe(), {name: done[part] for name, part in graph.parts.items()})

    @property
    def graph(self) -> Graph:
        """Unpacked anew."""
        unpacked = {each: each._unpack() for each in set(self.parts.values())}
        return replace(self.outline(), parts={name: unpacked[each] for name, each in self.parts.items()})

    def outline(self) -> Graph:
        """The graph without its parts."""
        entry = json.loads(self._json)
        names = [each["array"] for each in entry["constants"]]
        return Graph.described(entry, from_buffers(dict(zip(names, self._native.constants(), strict=True))))

    def with_parts(self, parts: Mapping[str, PackedPart]) -> Self:
        """Those of `parts` that it has, in place of its own."""
        if all(parts.get(name, part) is part for name, part in self.parts.items()):
            return self
        other = copy(self)
        other._bind(self.parts | dict(parts))
        return other

    def _bind(self, parts: Mapping[str, PackedPart]) -> None:
        self.parts: dict[str, PackedPart] = {name: parts[name] for name in self._order}
        for each in self.parts.values():
            if isinstance(each, PackedNetwork) and (each._repeats_output or each._processing_order):
                raise ValueError("a network in a graph must have zeros on masked steps, and its outputs in order")
        runners, names = tuple(parts[name]._native for name in self._order), tuple(each.name for each in self.inputs)
        self._model = _native.Model(self._native, runners, names, active_instruction_set().name)
        self.run = self._model.run
