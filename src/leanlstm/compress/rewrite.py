"""Applies a recipe to maps, one rewrite after another in the fixed order."""

from leanlstm.compress.quantise import quantise
from leanlstm.core import LinearMap, Recipe, maps_of, with_maps
from leanlstm.core.arrays import Array
from leanlstm.core.network import PartT


def rewrite_map(linear_map: LinearMap, recipe: Recipe, gram: Array | None = None) -> LinearMap:
    """`gram` is the mean of x xᵀ over sample inputs; with it, the rewrite minimises the error on such inputs."""
    factors = []
    for factor in linear_map.factors:
        factors.append(quantise(factor, recipe.precision, gram))
        if gram is not None and len(factors) < len(linear_map.factors):
            gram = factor.dense() @ gram @ factor.dense().T
    return LinearMap(tuple(factors))


def rewrite_part(part: PartT, recipe: Recipe, prefix: str = "") -> PartT:
    """`part` with every map rewritten. `prefix` is the part's name, for errors."""
    if not isinstance(recipe, Recipe):
        raise TypeError(f"the recipe must be a Recipe, such as Recipe(precision='int8'), not {recipe!r}")
    rewritten = {}
    for name, linear_map in maps_of(part, prefix).items():
        try:
            rewritten[name] = rewrite_map(linear_map, recipe)
        except ValueError as error:
            raise ValueError(f"{name or 'the map'}: {error}") from None
    return with_maps(part, rewritten, prefix)
