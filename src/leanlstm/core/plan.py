"""What each map of a model becomes, as JSON that people can read and edit. See docs/optimize.md."""

import difflib
import json
import os
from dataclasses import asdict, dataclass, field, fields
from itertools import pairwise
from numbers import Integral
from pathlib import Path
from typing import Any

from leanlstm.core.format.atomic import PathLike, check_path, write_atomically
from leanlstm.core.format.container import FormatError
from leanlstm.core.maps.factors import MOST_BANDS
from leanlstm.core.recipe import Recipe

FORMAT = "leanlstm-plan"
VERSION = 1
MOST_BYTES = 16 << 20  # room for tens of thousands of maps


@dataclass(frozen=True)
class Choice(Recipe):
    """A recipe, and the rewrites that depend on where a map stands in its model.

    Args:
        table: look the map's results up, for inputs that are rows of an embedding.
        shared: a layer's recurrent map and the next layer's input map have one first factor. Both must say so.
        exact: the recipe makes only a preview of an output layer, and this many of its largest outputs are exact.
        bands: pairs of a count and a rank. So many of a linear layer's most used outputs get that rank, the next ones
            that of the next pair, and all others `rank`. The ranks must fall.
    """

    table: bool = False
    shared: bool = False
    exact: int | None = None
    bands: tuple[tuple[int, int], ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_bands()
        for name in ("table", "shared"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be true or false, not {getattr(self, name)!r}")
        if self.shared and (
            self.rank is None or self.decomposition != "svd" or self.prunes or self.precision == "dynamic"
        ):
            raise ValueError("shared needs a rank, and the decomposition 'svd', and is neither sparse nor dynamic")
        if self.exact is not None and (type(self.exact) is not int or self.exact < 1):
            raise ValueError(f"exact must be a whole number of at least 1, not {self.exact!r}")

    def _check_bands(self) -> None:
        given: Any = self.bands
        pairs = isinstance(given, tuple | list) and all(
            isinstance(each, tuple | list) and len(each) == 2 for each in given
        )
        if not pairs or not all(type(number) is int and number > 0 for each in given for number in each):
            raise ValueError(f"bands must be pairs of a count and a rank, such as [[1000, 200]], not {given!r}")
        object.__setattr__(self, "bands", tuple(map(tuple, given)))
        if not self.bands:
            return
        if len(self.bands) >= MOST_BANDS:
            raise ValueError(f"a matrix can have at most {MOST_BANDS} bands, the one of its own rank included")
        if self.rank is None or any(a <= b for a, b in pairwise([*(rank for _, rank in self.bands), self.rank])):
            raise ValueError("with bands, each rank must be above the next, and the last above the matrix's own rank")
        if (
            self.precision in ("int16", "int4", "dynamic")
            or self.decomposition != "svd"
            or self.prunes
            or self.exact
            or self.shared
        ):
            raise ValueError("bands combine with float32, float16 and int8, and with nothing else")

    @classmethod
    def of(cls, recipe: Recipe) -> "Choice":
        if not isinstance(recipe, Recipe):
            raise TypeError(f"a plan gives each matrix a Recipe, not {recipe!r}")
        return cls(**asdict(recipe))

    @property
    def is_lossless(self) -> bool:
        return self.precision == "float32" and self.rank is None and not self.prunes and self.activations == "exact"

    def __str__(self) -> str:
        extras = {"table": self.table, "shared": self.shared, f"top {self.exact} exact": self.exact}
        extras |= {f"{count} outputs at rank {rank}": True for count, rank in self.bands}
        return ", ".join([super().__str__(), *(word for word, present in extras.items() if present)])


@dataclass
class Plan:
    """The recipe of each map, by name. Edit it, and give it to `optimize` as `plan=`.

    >>> plan = Plan({"lstm.l0.recurrent": Recipe(precision="int8", rank=32)})

    Args:
        maps: a module stays as it is if none of its maps is named; otherwise its other maps stay float32.
        measured: what the search found, with each map's regime and reason under "maps". It is only for reading.
        widths: the units that a layer keeps in each direction, by its name, such as "lstm.l0".
        depths: how many layers a module keeps, by its name. Its last ones are dropped, and the rest trained afresh.
    """

    maps: dict[str, Recipe]
    measured: dict[str, Any] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)
    depths: dict[str, int] = field(default_factory=dict, kw_only=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"depths": {}} | state)  # the first release had none

    def to_json(self) -> str:
        maps = {name: _entry(Choice.of(recipe)) for name, recipe in self.maps.items()}
        content: dict[str, Any] = {
            "format": FORMAT,
            "version": VERSION,
            "widths": checked_widths(self.widths),
            **({"depths": checked_depths(self.depths)} if self.depths else {}),
            "maps": maps,
        }
        content["measured"] = self.measured
        return json.dumps(content, indent=2, allow_nan=False) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        """Raises `FormatError`, with the reason, for anything that it would have to guess or ignore."""
        try:
            text = text.removeprefix("\ufeff") if isinstance(text, str) else text
            content = json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_refuse_constant)
            return cls(*_parse(content), depths=checked_depths(content.get("depths", {})))
        except (ValueError, RecursionError) as error:
            raise FormatError(f"not a valid plan: {error}") from None

    def save(self, path: PathLike) -> None:
        write_atomically(path, self.to_json().encode())

    @classmethod
    def load(cls, path: PathLike) -> "Plan":
        check_path(path)
        with Path(path).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        try:
            if len(content) > MOST_BYTES:
                raise FormatError(f"it is larger than a plan can be, {MOST_BYTES >> 20} MiB")
            return cls.from_json(content)
        except FormatError as error:
            raise FormatError(f"cannot load {os.fspath(path)}: {error}") from None


def checked_widths(widths: Any) -> dict[str, int]:
    return _sizes(widths, "width", 'the units of layers by name, such as {"lstm.l0": 64}')


def checked_depths(depths: Any) -> dict[str, int]:
    return _sizes(depths, "depth", 'the layers of modules by name, such as {"lstm": 1}')


def _sizes(given: Any, kind: str, meaning: str) -> dict[str, int]:
    if not isinstance(given, dict):
        raise ValueError(f'"{kind}s" must give {meaning}, not {given!r}')
    for name, size in given.items():
        if isinstance(size, bool) or not isinstance(size, Integral) or size < 1:
            raise ValueError(f"the {kind} of {name} must be a whole number of at least 1, not {size!r}")
    return {name: int(size) for name, size in given.items()}


def _entry(choice: Choice) -> dict[str, Any]:
    """Precision and rank are always written, since they are what people edit."""
    usual = asdict(Choice())
    return {key: value for key, value in asdict(choice).items() if key in ("precision", "rank") or value != usual[key]}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} is given twice")
        found[key] = value
    return found


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number that JSON allows")


def _parse(content: Any) -> tuple[dict[str, Recipe], dict[str, Any], dict[str, int]]:
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f'it must be a JSON object with "format": "{FORMAT}"')
    version = content.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f'its "version" must be a whole number such as {VERSION}, not {version!r}')
    if version > VERSION:
        raise ValueError(f"it has version {version}, newer than version {VERSION}; upgrade leanlstm")
    _check_keys(content, ["format", "version", "widths", "depths", "maps", "measured"], "it")
    maps, measured = content.get("maps"), content.get("measured", {})
    if not isinstance(maps, dict) or not isinstance(measured, dict):
        raise ValueError('its "maps" and "measured" must be JSON objects')
    choices: dict[str, Recipe] = {name: _choice(name, entry) for name, entry in maps.items()}
    return choices, measured, checked_widths(content.get("widths", {}))


def _choice(name: str, entry: Any) -> Choice:
    if not isinstance(entry, dict):
        raise ValueError(f'{name} must be an object such as {{"precision": "int8"}}, not {entry!r}')
    _check_keys(entry, [each.name for each in fields(Choice)], name)
    try:
        return Choice(**entry)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _check_keys(entry: dict[str, Any], known: list[str], owner: str) -> None:
    for key in entry:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the fields are {', '.join(known)}"
            raise ValueError(f"{owner} has the unknown field {key!r}; {hint}")
