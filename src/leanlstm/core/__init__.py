"""Framework-neutral types, the file format and the reference arithmetic. They need NumPy and no framework."""

from leanlstm.core.cells import GRU, LSTM, Kind
from leanlstm.core.maps.factors import PRECISIONS, Banded, Dense, Diagonal, Dynamic, Factor, Sparse
from leanlstm.core.maps.linear_map import Affine, LinearMap, Preview, Units, shares_projection
from leanlstm.core.network import Cell, Network, Part, maps_of, qualified, with_maps
from leanlstm.core.plan import Plan
from leanlstm.core.recipe import Recipe
from leanlstm.core.state import State
from leanlstm.core.variant import Activation, Variant

__all__ = [
    "GRU",
    "LSTM",
    "PRECISIONS",
    "Activation",
    "Affine",
    "Banded",
    "Cell",
    "Dense",
    "Diagonal",
    "Dynamic",
    "Factor",
    "Kind",
    "LinearMap",
    "Network",
    "Part",
    "Plan",
    "Preview",
    "Recipe",
    "Sparse",
    "State",
    "Units",
    "Variant",
    "maps_of",
    "qualified",
    "shares_projection",
    "with_maps",
]
