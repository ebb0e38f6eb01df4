"""A network together with the embedding that feeds it, for a search that trains the two as one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from leanlstm.core.arrays import Array
from leanlstm.core.network import Network, Part


@dataclass(frozen=True, eq=False)
class EmbeddedNetwork(Network):
    """It is right only while the embedding of that name holds `rows`, so they go along through every rewrite."""

    embedding: str = field(kw_only=True)
    rows: Array = field(kw_only=True)

    @classmethod
    def of(cls, network: Network, embedding: str, rows: Array) -> "EmbeddedNetwork":
        return cls(**_own_fields(network), embedding=embedding, rows=rows)

    def with_tables_of(self, rows: Array) -> "EmbeddedNetwork":
        """Its first layer looks up those rows, if it looks any up."""
        first = tuple(
            cell if cell.input.table is None else replace(cell, input=replace(cell.input, table=rows))
            for cell in self.layers[0]
        )
        return replace(self, layers=(first, *self.layers[1:]))


def without_embedding(part: Part) -> Part:
    return Network(**_own_fields(part)) if isinstance(part, EmbeddedNetwork) else part


def rows_of(parts: Mapping[str, Part]) -> dict[str, Array]:
    """Those that the networks bring along, by embedding."""
    return {part.embedding: part.rows for part in parts.values() if isinstance(part, EmbeddedNetwork)}


def _own_fields(network: Network) -> dict[str, Any]:
    return {each.name: getattr(network, each.name) for each in fields(Network)}
