"""Framework-neutral types, the file format and the reference arithmetic. NumPy only."""

from leanlstm.core.factors import PRECISIONS, Dense, Factor
from leanlstm.core.linear_map import Affine, LinearMap
from leanlstm.core.network import Cell, Network, Part, maps_of, qualified, with_maps
from leanlstm.core.recipe import Recipe
from leanlstm.core.state import State

__all__ = [
    "PRECISIONS",
    "Affine",
    "Cell",
    "Dense",
    "Factor",
    "LinearMap",
    "Network",
    "Part",
    "Recipe",
    "State",
    "maps_of",
    "qualified",
    "with_maps",
]
