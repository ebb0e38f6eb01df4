"""Gives each argument of a call its meaning, as the release of Keras does, and refuses one that has none."""

from dataclasses import replace
from typing import Any

from leanlstm.formats.keras import models
from leanlstm.formats.keras.calls import Call, Constant, leaves
from leanlstm.formats.keras.config import Entry
from leanlstm.formats.keras.flows import Flow, Use
from leanlstm.formats.keras.settings import UnsupportedError, compute_type

USUAL = ("inputs", "training")
RECURRENT = ("inputs", "initial_state", "mask", "training")
OPERANDS, SWITCHES = ("query", "value", "key"), ("return_attention_scores", "use_causal_mask")
PARAMETERS = {
    **dict.fromkeys([*models.MODELS, "TimeDistributed", "BatchNormalization"], (*USUAL, "mask")),
    **dict.fromkeys(["Softmax", "GlobalAveragePooling1D"], ("inputs", "mask", "training")),
    **dict.fromkeys(["Attention", "AdditiveAttention"], ("inputs", "mask", "training", *SWITCHES)),
    "MultiHeadAttention": OPERANDS,
}
NEVER_CAST = ("Functional", "Embedding", "LayerNormalization", "BatchNormalization")


def named(use: Use, entry: Entry, call: Call) -> dict[str, Any]:
    """The arguments by the names of the layer's parameters."""
    parameters = RECURRENT if entry.is_recurrent else PARAMETERS.get(entry.kind, USUAL)
    given = dict(zip(parameters, call.args, strict=False))
    given |= {"inputs" if key == "sequences" else key: value for key, value in call.kwargs.items()}
    if len(call.args) > len(parameters):
        use.obstacles.append(f"it is called with {len(call.args)} positional arguments")
    if given.get("training"):
        use.obstacles.append("it is called with training=True")
    if entry.kind.endswith("Attention"):
        use.switches = {key: given.pop(key) for key in ("training", *SWITCHES) if key in given}
        use.require("return_attention_scores", use.switches.get("return_attention_scores"), False, None)
    if parameters is OPERANDS:
        parameters, given["inputs"] = ("inputs",), [each for key in OPERANDS if (each := given.pop(key, None))]
    unknown = [key for key, value in given.items() if key not in parameters and _is_given(value)]
    use.obstacles += [f"it is called with {key!r}" for key in unknown]
    return {key: value for key, value in given.items() if key in parameters}


def bind(use: Use, entry: Entry, given: dict[str, Any]) -> None:
    """Sets the inputs, the state and the mask of a layer's `use`."""
    g, release = use.g, use.version.release
    use.inputs = [g.flow(each) for each in leaves(given.get("inputs"))]
    if _is_given(state := given.get("initial_state")):
        use.state = [g.flow(each) for each in leaves(_with_matrices(state))]
    elif entry.is_recurrent and release < (3, 0):  # Keras 2 writes the state among the inputs
        use.inputs, use.state = use.inputs[:1], use.inputs[1:]
    use.inputs = [replace(x, mask=None) if _loses_mask(use, entry, x.dtype) else x for x in use.inputs]
    if not entry.is_recurrent and "mask" not in PARAMETERS.get(entry.kind, USUAL):
        return
    if entry.kind.endswith("Attention"):  # it takes a mask for the query and one for the value
        for at, each in enumerate(leaves(given["mask"])[:2] if given.get("mask") else ()):
            use.inputs[at] = replace(use.inputs[at], mask=None if each is None else g.flow(each))
        return
    mask = leaves(_with_matrices(given.get("mask")))[0]
    if mask is not None or ("mask" in given and release < (3, 0)):
        use.mask = None if mask is None else g.flow(mask)
        if not (3, 0) <= release < (3, 11):  # those hand on the input's own mask
            use.inputs = [replace(use.x, mask=use.mask)]
    elif not use.state or release < (3, 0):  # Keras 3 looks for a mask only if the call has one tensor argument
        use.mask = use.x.mask


def bind_model(use: Use, model: Entry, given: dict[str, Any]) -> list[int]:
    """Sets the inputs of a nested model's `use`, and returns those that it is given another mask for."""
    g, declared, tree = use.g, models.inputs_of(model), given.get("inputs")
    if isinstance(tree, dict) and model.kind != "Sequential" and not (3, 4) <= use.version.release < (3, 7):
        ends = model.options["input_layers"]
        keys = sorted(ends) if isinstance(ends, dict) else [each.options["name"] for each in declared]
        tree = [tree.get(key) for key in keys]
    use.inputs, remasked = [g.flow(each) for each in leaves(tree)], []
    masks = [None if each is None else g.flow(each) for each in leaves(given["mask"])] if "mask" in given else []
    for at, x in enumerate(use.inputs):
        if at < len(masks) and (masks[at] or use.version.major == 2):
            remasked += [x.value] * (masks[at] != x.mask)
            use.inputs[at] = replace(x, mask=masks[at])
        elif _loses_mask(use, model, x.dtype):
            use.inputs[at] = replace(x, mask=None)
    if declared and models.declared(declared[0])[0] is not None:
        use.inputs = [_fitted(use, *pair) for pair in zip(use.exactly(len(declared)), declared, strict=True)]
    return remasked


def _fitted(use: Use, x: Flow, entry: Entry) -> Flow:
    """To the type of a model's input, and to its rank by a last axis of one."""
    shape, dtype = models.declared(entry)
    if abs((rank := len(shape or ())) - x.rank) > 1:
        raise UnsupportedError(f"it is given {x.rank} axes in place of {rank}")
    if rank != x.rank:
        x = replace(x, value=use.g("squeeze" if x.rank > rank else "unsqueeze", x.value, [-1]), rank=rank)
    return use.g.cast(x, dtype)


def _loses_mask(use: Use, entry: Entry, dtype: str) -> bool:
    """Until Keras 3.14 a tensor loses its mask when a layer casts it to another floating type."""
    casts = entry.kind not in NEVER_CAST and entry.options.get("autocast", True) and "float" in dtype
    return bool(casts) and (3, 0) <= use.version.release < (3, 14) and dtype != compute_type(entry)


def _is_given(argument: Any) -> bool:
    return any(each is not None for each in leaves(argument))


def _with_matrices(tree: Any) -> Any:
    """Keras 2 writes a constant that is a keyword's value as plain lists."""
    if not isinstance(tree, list) or not tree:
        return tree
    is_matrix = all(isinstance(row, list) and all(isinstance(each, int | float) for each in row) for row in tree)
    return Constant(tree) if is_matrix else list(map(_with_matrices, tree))
