"""What the configuration of a Sequential or functional model says about its layers, its inputs and its outputs."""

from typing import Any

from leanlstm.formats.keras.calls import History, decoded, leaves
from leanlstm.formats.keras.config import Entry
from leanlstm.formats.keras.settings import compute_type

MODELS = ("Sequential", "Functional", "Model")


def is_model(entry: Entry) -> bool:
    return entry.kind in MODELS and not entry.is_custom


def children_of(model: Entry) -> list[Any]:
    return model.options if isinstance(model.options, list) else model.options["layers"]


def name_of(child: Any) -> str:
    return child["config"]["name"]


def ends_of(model: Entry, key: str) -> list[History]:
    return leaves(decoded(model.options[key]))


def inputs_of(model: Entry) -> list[Entry]:
    """In Keras 2 the first layer of a Sequential may declare the input itself."""
    if model.kind == "Sequential":
        return [Entry.of(each) for each in children_of(model)[:1]]
    by_name = {child["name"]: child for child in children_of(model)}
    return [Entry.of(by_name[each.layer]) for each in ends_of(model, "input_layers")]


def declared(entry: Entry) -> tuple[list[int | None] | None, str]:
    options = entry.options if isinstance(entry.options, dict) else {}
    return decoded(options.get("batch_shape") or options.get("batch_input_shape")), compute_type(entry)


def counts_own_call(entry: Entry, major: int) -> bool:
    if entry.kind != "Sequential":
        return entry.kind in MODELS or "input_layers" in entry.options
    return major == 2 and children_of(entry)[0]["class_name"] == "InputLayer"
