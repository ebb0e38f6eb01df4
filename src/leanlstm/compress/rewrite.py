"""Applies a recipe to maps, one rewrite after another in the fixed order."""

from collections.abc import Iterable
from dataclasses import replace

from leanlstm.compress.cp import fit_cp
from leanlstm.compress.quantise import quantise
from leanlstm.compress.svd import Spectrum
from leanlstm.core import GATES, Affine, Dense, Factor, LinearMap, Part, Recipe, maps_of, with_maps
from leanlstm.core.arrays import Array
from leanlstm.core.network import PartT


def has_gates(part: Part, name: str) -> bool:
    """Whether the map `name` of `part` puts out the four gates."""
    return not isinstance(part, Affine) and not name.endswith("projection")


def shrinks(linear_map: LinearMap, recipe: Recipe, gates: bool) -> bool:
    """Whether the recipe's rank leaves the map with fewer weights."""
    if recipe.rank is None:
        return False
    outputs = GATES + linear_map.outputs // GATES if gates and recipe.decomposition == "cp" else linear_map.outputs
    return recipe.rank * (outputs + linear_map.inputs) < sum(factor.values.size for factor in linear_map.factors)


def check_rank(parts: Iterable[Part], recipe: Recipe) -> None:
    """Refuses a rank that would do nothing at all. Maps that already have it count as having taken it."""
    maps = [(found, has_gates(part, name)) for part in parts for name, found in maps_of(part).items()]
    if recipe.rank is None or any(shrinks(found, recipe, gates) or found.rank == recipe.rank for found, gates in maps):
        return
    ranks = range(recipe.rank - 1 if recipe.rank < 2**16 else 2**16, 0, -1)
    most = next((r for r in ranks if any(shrinks(m, replace(recipe, rank=r), gates) for m, gates in maps)), None)
    remedy = "they are too small to factorise" if most is None else f"the highest rank that does is {most}"
    raise ValueError(f"rank {recipe.rank} makes no map of this model smaller; {remedy}")


def rewrite_map(linear_map: LinearMap, recipe: Recipe, gram: Array | None = None, *, gates: bool = False) -> LinearMap:
    """`gram` is the mean of x xᵀ over sample inputs; with it, the rewrite minimises the error on such inputs."""
    if recipe.rank is not None and shrinks(linear_map, recipe, gates):
        if gates and recipe.decomposition == "cp":
            factored = fit_cp(linear_map.dense(), recipe.rank, gram)
        else:
            factored = Spectrum(linear_map.dense(), gram).truncated(recipe.rank)
        linear_map = replace(factored, table=linear_map.table)
    return quantise_map(linear_map, recipe.precision, gram)


def quantise_map(linear_map: LinearMap, precision: str, gram: Array | None = None) -> LinearMap:
    factors: list[Factor] = []
    for factor in linear_map.factors:
        factors.append(quantise(factor, precision, gram) if isinstance(factor, Dense) else factor)
        if gram is not None and len(factors) < len(linear_map.factors):
            gram = factor.after(factor.after(gram).T)
    return replace(linear_map, factors=tuple(factors))


def rewrite_part(part: PartT, recipe: Recipe, prefix: str = "") -> PartT:
    """`part` with every map rewritten. `prefix` is the part's name, for errors."""
    if not isinstance(recipe, Recipe):
        raise TypeError(f"the recipe must be a Recipe, such as Recipe(precision='int8'), not {recipe!r}")
    if isinstance(part, Affine):
        part = replace(part, preview=None)  # the recipe is for the exact map
    rewritten = {}
    for name, linear_map in maps_of(part, prefix).items():
        try:
            rewritten[name] = rewrite_map(linear_map, recipe, gates=has_gates(part, name))
        except ValueError as error:
            raise ValueError(f"{name or 'the map'}: {error}") from None
    return with_maps(part, rewritten, prefix)
