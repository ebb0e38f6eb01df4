"""The standard recurrent nodes: as networks, and in the one layout that ONNX Runtime runs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from leanlstm.core import Cell, Kind, LinearMap, Network
from leanlstm.core.arrays import Array
from leanlstm.core.cells import GRU, GRU_RESET_FIRST, LSTM, RNN_RELU, RNN_TANH
from leanlstm.core.variant import ACTIVATIONS, Activation, Variant
from leanlstm.formats.onnx.builder import Builder
from leanlstm.formats.onnx.graphs import attributes, is_standard

INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
SCALES = ("W_scale", "W_zero_point", "R_scale", "R_zero_point")  # the further inputs of a quantised node
WEIGHTS = ("W", "R", "B", "P", *SCALES)
DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
KNOWN = {"activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size"}
FROM_ONNX_PEEPHOLES = [0, 2, 1]


class Operator(NamedTuple):
    """One of the standard's. The attribute `switch` picks among its `kinds`, or else their activations do.

    `gates` are in the standard's order, and `attributes` are those that only this operator has.
    """

    kinds: tuple[Kind, ...]
    gates: tuple[str, ...]
    attributes: frozenset[str] = frozenset()
    switch: str = ""


# The standard names each as we name its family.
OPERATORS = {
    "LSTM": Operator((LSTM,), ("input", "output", "forget", "candidate"), frozenset({"input_forget"})),
    "GRU": Operator((GRU_RESET_FIRST, GRU), ("update", "reset", "candidate"), switch="linear_before_reset"),
    "RNN": Operator((RNN_TANH, RNN_RELU), ("candidate",)),
}

# The defaults of alpha and beta. None where the standard and ONNX Runtime disagree, so that the node must give it.
PARAMETERS: dict[str, tuple[float | None, ...]] = {
    "affine": (None, None),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (None,),
    "scaledtanh": (None, None),
    "hardsigmoid": (0.2, 0.5),
    "elu": (1.0,),
}


def is_recurrent(node: ir.Node) -> bool:
    return is_standard(node, *OPERATORS) or is_quantised(node)


def is_quantised(node: ir.Node) -> bool:
    """Whether it is the LSTM that ONNX Runtime's `quantize_dynamic` writes."""
    return (node.domain, node.op_type) == ("com.microsoft", "DynamicQuantizeLSTM")


def inputs_of(node: ir.Node) -> dict[str, ir.Value]:
    """The values that it is given, by their role."""
    return {role: value for role, value in zip(INPUTS + SCALES, node.inputs, strict=False) if value}


def network_of(node: ir.Node, weights: dict[str, Array]) -> Network:
    """Raises ValueError, with the reason, for a node that the engine cannot run."""
    family, inputs = node.op_type, node.inputs
    if is_quantised(node):
        family, inputs, weights = "LSTM", inputs[: len(INPUTS)], _dequantised(weights)
    given, operator = attributes(node), OPERATORS[family]
    kind = operator.kinds[bool(operator.switch and given.pop(operator.switch, 0))]
    if any(inputs[len(INPUTS) if kind is LSTM else INPUTS.index("initial_c") :]):
        raise ValueError(f"it has more inputs than the standard's {family}")
    # ONNX Runtime leaves the names that begin with two underscores to tools.
    if unknown := {name for name in given.keys() - KNOWN - operator.attributes if not str(name).startswith("__")}:
        raise ValueError(f"it has the attribute {min(map(str, unknown))}, which leanlstm does not know")
    if (ways := DIRECTIONS.get(given.get("direction", "forward"))) is None:
        raise ValueError(f"its direction is {given['direction']!r}, which the standard lacks")
    hidden = _checked_units(kind, weights, len(ways), given.get("hidden_size"))
    if family == "RNN":  # its schema's default is two activations, and to ONNX Runtime a negative clip is none
        if len(given.get("activations", ())) == len(DIRECTIONS["bidirectional"]):
            given["activations"] = given["activations"][: len(ways)]
        if given.get("clip", 0) < 0:
            del given["clip"]
    activations = _activations(kind, given, len(ways))
    if not operator.switch:
        kind = next((each for each in operator.kinds if each.activations * len(ways) == tuple(activations)), kind)
    cells = []
    for way, reverse in enumerate(ways):
        own = {role: values[way] for role, values in weights.items()}
        peepholes = own["P"].reshape(3, hidden)[FROM_ONNX_PEEPHOLES] if "P" in own and own["P"].any() else None
        clip = given.get("clip", np.inf)
        options = None if clip == np.inf else clip, peepholes, bool(given.get("input_forget"))
        count = len(kind.activations)
        variant = Variant(tuple(activations[count * way : count * (way + 1)]), *options)
        biases = own.get("B", np.zeros(2 * kind.gate_count * hidden, np.float32)).reshape(2, -1)
        input, recurrent, *pair = (kind.reordered(each, operator.gates) for each in (own["W"], own["R"], *biases))
        maps, (bias, own_bias) = (LinearMap.of(input), LinearMap.of(recurrent)), kind.merged_biases(*pair)
        cells.append(Cell(*maps, bias, reverse=reverse, variant=variant, kind=kind, recurrent_bias=own_bias))
    return Network((tuple(cells),))


def put_steps_first(node: ir.Node) -> None:
    """Turns a node of layout 1 into one of layout 0 between transposes."""
    if attributes(node).get("layout") not in (0, 1) or not node.attributes.pop("layout").value:
        return
    b = Builder(f"leanlstm/{node.name}/layout")
    for role, value in inputs_of(node).items():
        if role in ("X", "initial_h", "initial_c"):
            node.replace_input_with(INPUTS.index(role), b.add("Transpose", value, perm=[1, 0, 2]))
            node.prepend(b.nodes.pop())
    for index, value in enumerate(node.outputs):
        if value.name:
            turned = b.add("Transpose", value, perm=[1, 0, 2] if index else [2, 0, 1, 3])
            transpose = b.nodes[-1]
            b.replace(node, [value], [turned])
            transpose.replace_input_with(0, value)  # the one user that keeps it
            value.shape = None


def _dequantised(weights: dict[str, Array]) -> dict[str, Array]:
    """Such a node has its matrices transposed, with a scale and a zero point for each direction or each output."""
    if any(role not in weights for role in ("W", "R", *SCALES)) or any(weights[role].ndim != 3 for role in "WR"):
        raise ValueError("it is quantised, but lacks a W or an R of three dimensions, or their scales")
    found = {role: values for role, values in weights.items() if role not in SCALES}
    for role in "WR":
        scale, zero = (weights[f"{role}_{key}"].reshape(len(weights[role]), 1, -1) for key in ("scale", "zero_point"))
        found[role] = ((weights[role].astype(np.float32) - zero) * scale).swapaxes(1, 2)
    return found


def _checked_units(kind: Kind, weights: dict[str, Array], ways: int, declared: int | None) -> int:
    if not {"W", "R"} <= weights.keys() or any(np.ndim(weights[role]) != 3 or not weights[role].size for role in "WR"):
        raise ValueError("it lacks a W or an R of three dimensions")
    hidden = weights["R"].shape[2] if declared is None else declared
    rows = kind.gate_count * hidden
    shapes = {"W": (rows, weights["W"].shape[2]), "R": (rows, hidden), "B": (2 * rows,), "P": (3 * hidden,)}
    for role, values in weights.items():
        if values.dtype != np.float32:
            raise ValueError(f"it computes in {values.dtype}, and the engine in float32; export the model in that")
        if values.shape != (ways, *shapes[role]):
            raise ValueError(f"its {role} has shape {values.shape}, and not {(ways, *shapes[role])}")
        if not np.isfinite(values).all():
            raise ValueError(f"its {role} holds NaN or infinity")
    return hidden


def _activations(kind: Kind, given: dict[str, Any], ways: int) -> Sequence[Activation]:
    names = [each.lower() for each in given.get("activations", ())]
    if not names:
        return kind.activations * ways
    if len(names) != len(kind.activations) * ways:
        raise ValueError(f"it names {len(names)} activations, and needs {len(kind.activations) * ways}")
    if unknown := [name for name in names if name not in ACTIVATIONS]:
        raise ValueError(f"it has the activation {unknown[0]!r}, which the standard lacks")
    # Each list has values only for the activations that take one.
    sources: dict[str, Iterator[float]] = {
        key: iter(given.get(key, ())) for key in ("activation_alpha", "activation_beta")
    }
    found = []
    for name in names:
        values = {key: next(sources[key], usual) for key, usual in zip(sources, PARAMETERS.get(name, ()), strict=False)}
        if missing := [key for key, value in values.items() if value is None]:
            raise ValueError(f"its activation {name} has no {missing[0]}, on whose default runtimes disagree")
        found.append(Activation(name, *(value for value in values.values() if value is not None)))
    return found
