"""How to rewrite a map."""

import reprlib
from dataclasses import dataclass, field
from numbers import Integral, Real

from leanlstm.core.maps.factors import ALL_PRECISIONS

DECOMPOSITIONS = ("svd", "cp")
ACTIVATIONS = ("exact", "fast")
WIDE_LINEAR = 16_384  # weights; below this, the engine saves a linear layer too little to be worth rounding it


@dataclass(frozen=True)
class Recipe:
    """The rewrites to apply to a map. They combine freely, and the default changes nothing.

    Args:
        precision: "float32", "float16" (storage only), "int16", "int8", "int4", or "dynamic": recurrent maps in 4 or
            8 bits, step by step, and the others in int8.
        rank: factorise, at this rank, every map that then has fewer weights.
        decomposition: "svd", or "cp" over the four gates. A map without gates takes SVD either way.
        density: keep this share of each factor's blocks of weights, the largest.
        activations: "exact", or "fast" for a sigmoid and a tanh that err by about 1e-4. In a plan, a cell follows the
            recipe of its recurrent map. A cell with other activations, clipping or peepholes keeps exact ones.
    """

    precision: str = "float32"
    rank: int | None = None
    decomposition: str = "svd"
    density: float | None = None
    activations: str = field(default="exact", kw_only=True)

    def __post_init__(self) -> None:
        if self.activations not in ACTIVATIONS:
            raise ValueError(f"activations must be one of {', '.join(ACTIVATIONS)}, not {self.activations!r}")
        if self.precision not in ALL_PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(ALL_PRECISIONS)}, not {self.precision!r}")
        if self.decomposition not in DECOMPOSITIONS:
            raise ValueError(f"decomposition must be one of {', '.join(DECOMPOSITIONS)}, not {self.decomposition!r}")
        if self.density is not None:
            if isinstance(self.density, bool) or not isinstance(self.density, Real) or not 0 < self.density <= 1:
                raise ValueError(f"density is the share kept: above 0 and at most 1, or None, not {self.density!r}")
            object.__setattr__(self, "density", float(self.density))
        if self.precision in ("dynamic", "int16") and (self.prunes or self.decomposition == "cp"):
            raise ValueError(f"{self.precision} precision combines with SVD, but not with CP or a density; int4 does")
        if self.rank is None:
            if self.decomposition != "svd":
                raise ValueError(f"decomposition={self.decomposition!r} needs a rank")
            return
        if isinstance(self.rank, bool) or not isinstance(self.rank, Integral) or self.rank < 1:
            raise ValueError(f"rank must be a whole number of at least 1, or None, not {self.rank!r}")
        object.__setattr__(self, "rank", int(self.rank))

    @property
    def prunes(self) -> bool:
        return self.density not in (None, 1)

    def __str__(self) -> str:
        text = self.precision if self.rank is None else f"{self.precision} {self.decomposition} {self.rank}"
        text += "" if self.density is None else f" density {self.density:g}"
        return text if self.activations == "exact" else f"{text}, fast activations"


def check_recipe(recipe: object) -> None:
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"the recipe must be a Recipe, such as Recipe(precision='int8'), not {reprlib.repr(recipe)}")
