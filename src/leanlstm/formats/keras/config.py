"""Lists the layers in a model's configuration. It is only ever read as data."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from leanlstm.formats.keras.hdf5 import Place

MOST_NESTING = 32
RECURRENT = re.compile(r"LSTM|GRU|RNN|Bidirectional")


class Entry(NamedTuple):
    """A layer, a cell, an activation or a dtype policy. `title` has the package that a user registered it in."""

    kind: str
    options: Any
    is_custom: bool
    title: str

    @classmethod
    def of(cls, entry: Any) -> "Entry":
        if not isinstance(entry, dict) or not isinstance(entry.get("class_name"), str) or "config" not in entry:
            raise ValueError("it is damaged: a layer in its configuration lacks 'class_name' or 'config'")
        module = str(entry.get("module", "keras")).partition(".")[0]
        registered = str(entry.get("registered_name"))  # an .h5 file has no modules, and this as the class's name
        title = registered if ">" in registered else entry["class_name"]
        is_custom = module not in ("keras", "tf_keras") or ">" in title
        return cls(entry["class_name"].rpartition(">")[2], entry["config"], is_custom, title)

    @property
    def is_recurrent(self) -> bool:
        return bool(RECURRENT.search(self.kind)) or "go_backwards" in self.options


class Described(NamedTuple):
    """`names` go from the outermost model's layer inwards. `place` is where a .keras file keeps the weights.

    `shared_id` is set on the later uses of a layer that several nested models share.
    """

    names: tuple[str, ...]
    place: Place
    entry: Entry
    is_frozen: bool
    shared_id: object = None


def layers_of(config: Any) -> list[Described]:
    return [] if config is None else list(_inside(Entry.of(config), (), (), False))


def first_uses(described: list[Described]) -> dict[tuple[str, ...], Described]:
    """For each later use of a shared layer, the first, which alone has weights in a .keras file.

    Keras may leave the id off the first use, so that goes by its name and class, and must be the only such layer.
    """
    found: dict[tuple[str, ...], Described] = {}
    earlier: dict[tuple[str, str], list[Described]] = defaultdict(list)
    for each in described:
        alike = earlier[each.names[-1], each.entry.kind]
        fitting = [] if each.shared_id is None else [one for one in alike if one.shared_id in (None, each.shared_id)]
        if len(fitting) == 1:
            found[each.names] = fitting[0]
        elif not fitting:
            alike.append(each)
    return found


def snake_case(kind: str) -> str:
    """As Keras names a layer's group after its class."""
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", kind)).lower()


def _children(entry: Entry) -> list[Any] | None:
    found = entry.options if isinstance(entry.options, list) else entry.options.get("layers")  # a list before 2.2.3
    is_model = isinstance(found, list) and all(isinstance(each, dict) and "class_name" in each for each in found)
    return found if is_model and found else None


def _inside(model: Entry, names: tuple[str, ...], place: Place, frozen: bool) -> Iterator[Described]:
    if len(names) > MOST_NESTING:
        raise ValueError(f"its models are nested more than {MOST_NESTING} deep")
    seen: Counter[str] = Counter()
    for child in _children(model) or ():
        entry = Entry.of(child)
        name = child.get("name") or (entry.options.get("name") if isinstance(entry.options, dict) else None)
        group = snake_case(entry.kind)
        inner = (*place, "layers", f"{group}_{seen[group]}" if seen[group] else group)
        seen[group] += 1
        name = str(name or inner[-1])
        if entry.kind == "TimeDistributed" and "layer" in entry.options:  # it only reshapes what its layer is given
            entry, inner = Entry.of(entry.options["layer"]), (*inner, "layer")
        is_frozen = frozen or (isinstance(entry.options, dict) and entry.options.get("trainable") is False)
        if _children(entry):
            yield from _inside(entry, (*names, name), inner, is_frozen)
        elif entry.kind != "InputLayer":
            yield Described((*names, name), inner, entry, is_frozen, child.get("shared_object_id"))
