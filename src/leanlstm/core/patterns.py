"""The values of include= and exclude=."""

from collections.abc import Iterable
from typing import Any

Patterns = str | Iterable[str] | None


def listed(patterns: Patterns) -> list[Any]:
    """Whatever is no collection counts as one pattern, so that its reader can refuse it by name."""
    return list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
