"""Applies a recipe to maps, one rewrite after another in the fixed order."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from leanlstm.compress.cp import fit_cp
from leanlstm.compress.prune import block_diagonal, prune
from leanlstm.compress.quantise import quantise
from leanlstm.compress.svd import Spectrum
from leanlstm.core import LSTM, Affine, Dense, Factor, LinearMap, Network, Part, Recipe, maps_of, with_maps
from leanlstm.core.arrays import Array
from leanlstm.core.network import PartT, gates_of, with_fast_activations

RecipeT = TypeVar("RecipeT", bound=Recipe)
Rewrite: TypeAlias = Literal["factorise", "prune", "quantise"]


def is_split(part: Part, name: str) -> bool:
    """Whether the map `name` is an H-LSTM's, in which each gate reads its own inputs. Factors would mix them."""
    return not isinstance(part, Affine) and name.endswith(".gate")


def shrinks(linear_map: LinearMap, recipe: Recipe, gates: int) -> bool:
    """Whether the recipe's rank leaves the map with fewer weights."""
    if recipe.rank is None:
        return False
    outputs = gates + linear_map.outputs // gates if gates > 1 and recipe.decomposition == "cp" else linear_map.outputs
    return recipe.rank * (outputs + linear_map.inputs) < sum(factor.weights for factor in linear_map.factors)


def check_rank(parts: Iterable[Part], recipe: Recipe) -> None:
    """Refuses a rank that would do nothing at all. Maps that already have it count as having taken it."""
    maps = [
        (found, gates_of(part)[key])
        for part in parts
        for key, found in maps_of(part).items()
        if not is_split(part, key)
    ]
    if recipe.rank is None or any(shrinks(found, recipe, gates) or found.rank == recipe.rank for found, gates in maps):
        return
    ranks = range(recipe.rank - 1 if recipe.rank < 2**16 else 2**16, 0, -1)
    most = next((r for r in ranks if any(shrinks(m, replace(recipe, rank=r), gates) for m, gates in maps)), None)
    remedy = "they are too small to factorise" if most is None else f"the highest rank that does is {most}"
    raise ValueError(f"rank {recipe.rank} makes no map of this model smaller; {remedy}")


def last_rewrite(recipe: RecipeT) -> tuple[Rewrite, RecipeT]:
    """And the recipe for what comes before it. So a map is factorised, then pruned, and then quantised."""
    if recipe.precision != "float32":
        return "quantise", replace(recipe, precision="float32")
    return ("prune", replace(recipe, density=None)) if recipe.prunes else ("factorise", recipe)


def rewrite_map(linear_map: LinearMap, recipe: Recipe, gram: Array | None = None, *, gates: int = 0) -> LinearMap:
    """`gram` is the mean of x xᵀ over sample inputs; with it, the rewrite minimises the error on such inputs."""

    def made(wanted: Recipe) -> LinearMap:
        rewrite, earlier = last_rewrite(wanted)
        if rewrite == "quantise":
            return quantise_map(made(earlier), wanted.precision, gram)
        if rewrite == "prune":
            return prune_map(made(earlier), wanted.density or 1, gram, gates=gates)
        if wanted.rank is None or not shrinks(linear_map, wanted, gates):
            return linear_map
        if gates > 1 and wanted.decomposition == "cp":
            return replace(fit_cp(linear_map.dense(), wanted.rank, gram, gates=gates), table=linear_map.table)
        return replace(Spectrum(linear_map.dense(), gram).truncated(wanted.rank), table=linear_map.table)

    # A map that was rounded before goes back to float32 too.
    return quantise_map(made(recipe), "float32") if recipe.precision == "float32" else made(recipe)


def prune_map(
    linear_map: LinearMap, density: float, gram: Array | None = None, importance: Array | None = None, *, gates: int
) -> LinearMap:
    """Prunes each factor, but for the two of CP that belong to the gates."""
    factors: list[Factor] = []
    for factor in linear_map.factors:
        last = len(factors) == len(linear_map.factors) - 1
        if isinstance(factor, Dense) and not factor.each_gate:
            factor = prune(factor, density, gates=gates * last, gram=gram, importance=importance if last else None)
        factors.append(factor)
        if gram is not None and not last:
            gram = factor.after(factor.after(gram).T)
    return replace(linear_map, factors=tuple(factors))


def quantise_map(linear_map: LinearMap, precision: str, gram: Array | None = None) -> LinearMap:
    factors: list[Factor] = []
    for factor in linear_map.factors:
        own = "int8" if precision == "dynamic" and len(factors) < len(linear_map.factors) - 1 else precision
        factors.append(quantise(factor, own, gram) if isinstance(factor, Dense) else factor)
        if gram is not None and len(factors) < len(linear_map.factors):
            gram = factor.after(factor.after(gram).T)
    return replace(linear_map, factors=tuple(factors))


def rewrite_part(part: PartT, recipe: Recipe, prefix: str = "") -> PartT:
    """`part` with every map rewritten. `prefix` is the part's name, for errors."""
    if not isinstance(recipe, Recipe):
        raise TypeError(f"the recipe must be a Recipe, such as Recipe(precision='int8'), not {recipe!r}")
    if isinstance(part, Affine):
        part = replace(part, preview=None)  # the recipe is for the exact map
    if isinstance(part, Network) and part.kind is not LSTM and recipe.precision == "dynamic":
        raise ValueError(
            f"{prefix or 'the network'} is {part.kind.with_article}, and dynamic precision watches the cell state "
            "of an LSTM; use int8 or int4"
        )
    rewritten = {}
    for name, linear_map in maps_of(part, prefix).items():
        own = recipe
        if recipe.precision == "dynamic" and is_split(part, name):
            raise ValueError(
                f"{name}: an H-LSTM has no dynamic precision, as no recurrent map feeds its gates directly"
            )
        if recipe.precision == "dynamic" and (isinstance(part, Affine) or not name.endswith("recurrent")):
            own = replace(recipe, precision="int8")
        elif recipe.precision == "dynamic" and linear_map.by_gate:
            linear_map = LinearMap(tuple(map(Dense, linear_map.two_factors())))
        if isinstance(part, Affine) and part.groups > 1:  # all groups share each weight of a first factor
            own = Recipe(own.precision)
        if is_split(part, name):  # about three quarters of it are zero to begin with
            ones = np.ones((linear_map.outputs, linear_map.inputs // LSTM.gate_count), np.float32)
            whole = block_diagonal(ones).density
            own = Recipe(recipe.precision, density=(recipe.density or 1) * whole if recipe.prunes else None)
        try:
            rewritten[name] = rewrite_map(linear_map, own, gates=gates_of(part, prefix)[name])
        except ValueError as error:
            raise ValueError(f"{name or 'the map'}: {error}") from None
    return with_fast_activations(
        with_maps(part, rewritten, prefix), rewritten if recipe.activations == "fast" else (), prefix
    )
