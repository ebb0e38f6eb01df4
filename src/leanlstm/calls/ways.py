"""The ways to call a model that a search does not check, in a form that needs no framework."""

from dataclasses import dataclass, field


@dataclass
class OtherWays:
    """A model that is a graph has none, as its outputs are all that it can show.

    Attributes:
        exposed: by part, what else can show its values. Such a part is only rounded, which keeps all of them close.
        unknown: what else may show or give the units of any layer, so that none can be narrowed.
        readers: by network, the parts that the search found to read its units.
    """

    exposed: dict[str, str] = field(default_factory=dict)
    unknown: str | None = None
    readers: dict[str, set[str]] = field(default_factory=dict)
