"""How to rewrite a map."""

from dataclasses import dataclass

from leanlstm.core.factors import PRECISIONS


@dataclass(frozen=True)
class Recipe:
    """The rewrites to apply to a map. The default changes nothing.

    Args:
        precision: "float32", "float16" (storage only) or "int8".
    """

    precision: str = "float32"

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, not {self.precision!r}")

    def __str__(self) -> str:
        return self.precision
