"""The maps of a model, each with what is known of its place."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeAlias

from leanlstm.calls.call import Call
from leanlstm.core import LSTM, Affine, Kind, LinearMap, Part, qualified
from leanlstm.core.arrays import Array
from leanlstm.core.plan import Choice

Selection: TypeAlias = Mapping[str, Choice]
"""A choice for each of some maps, by name."""

EXACT = Choice()


@dataclass(eq=False)
class Site:
    """One map.

    Attributes:
        role: "input", "recurrent", "gate" or "projection" in a cell; "output" for a map that stands alone.
        gates: how many it puts out, or 0.
        kind: of its cell.
        groups: of a map that stands alone. Each group's inputs count as a row.
        partner: the map that reads the same h: the next layer's input map, or the last layer's recurrent one.
        gram: the mean of x xᵀ over the inputs that calibration saw.
        importance: per output, how much the model's result depends on it.
        table: the embedding whose rows were all its inputs.
        watched: for a recurrent map that can be dynamic, a call of its cell's layer, on which to calibrate that.
        at_four_bits: the share of that call's work which then ran at 4 bits, by the choice.
        reached: whether the request or a held-back sample calls its part.
        checked: whether the check is known to notice its loss. If not, a change to it could not be judged.
        exposed: whether its values can show in a call that is not checked.
    """

    name: str
    part: str
    role: str
    original: LinearMap
    gates: int = 0
    kind: Kind = LSTM
    groups: int = 1
    partner: str | None = None
    gram: Array | None = None
    importance: Array | None = None
    table: Array | None = None
    watched: Call | None = None
    at_four_bits: dict[Choice, float] = field(default_factory=dict)
    reached: bool = False
    checked: bool = False
    exposed: bool = False


def find_sites(parts: Mapping[str, Part]) -> dict[str, Site]:
    sites = {}
    for name, part in parts.items():
        if isinstance(part, Affine):
            sites[name] = Site(name, name, "output", part.map, groups=part.groups)
            continue
        cells = [qualified(name, cell_name) for cell_name, _ in part.cells()]
        for prefix, (_, cell) in zip(cells, part.cells(), strict=True):
            for role, found in cell.maps().items():
                sites[f"{prefix}.{role}"] = Site(f"{prefix}.{role}", name, role, found, cell.gates_of(role), cell.kind)
        for lower, upper in () if part.looks_ahead else pairwise(cells):
            recurrent, following = sites[f"{lower}.recurrent"], sites[f"{upper}.input"]
            recurrent.partner, following.partner = following.name, recurrent.name
    return sites
