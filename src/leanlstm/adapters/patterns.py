"""The values of include= and exclude=."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from leanlstm.core import LSTM, Kind

Patterns = str | Iterable[str] | None


def listed(patterns: Patterns) -> list[Any]:
    """Whatever is no collection counts as one pattern, so that the adapter can refuse it by name."""
    return list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]


def lossy_choice(kinds: Mapping[str, Kind], include: Patterns, named_by: Callable[[str], Set[str]]) -> list[str]:
    """Those of a model's recurrent layers that a change which nothing checks applies to.

    Programs that were written when only LSTMs were converted must keep their answers. So beside an LSTM, another kind
    of layer has to be asked for: by a pattern of `include` that names it, and names no LSTM.
    """
    lstms = {name for name, kind in kinds.items() if kind is LSTM}
    matches = [] if include is None else [named_by(pattern) for pattern in listed(include)]
    asked = {name for names in matches if not names & lstms for name in names}
    return [name for name in kinds if not lstms or name in lstms or name in asked]
