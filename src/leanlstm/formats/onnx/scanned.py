"""An LSTM cell that the LSTM operator cannot express, spelled out inside a Scan, which runs at any length."""

from onnx_ir import DataType, Value, val

from leanlstm.core import Cell
from leanlstm.core.variant import Activation
from leanlstm.formats.onnx.builder import Builder, Input, float_value
from leanlstm.formats.onnx.nodes import PARAMETERS
from leanlstm.formats.onnx.products import matrices_of, multiply

# As the standard spells them, both in the LSTM's attribute and as operators.
SPELLINGS = {
    name.lower(): name
    for name in (
        *("Sigmoid", "Tanh", "Relu", "Affine", "LeakyRelu", "ThresholdedRelu"),
        *("ScaledTanh", "HardSigmoid", "Elu", "Softsign", "Softplus"),
    )
}


def write_scan(graph: Builder, cell: Cell, x: Value, lengths: Input, h: Input, c: Input) -> list[Value]:
    """Takes and gives what an LSTM node of one direction does."""
    shape = graph.add("Shape", x)
    states = []
    for given, width in ((h, cell.outputs), (c, cell.hidden)):
        if given:
            states.append(graph.pick(given, 0, 0))
        else:
            states.append(
                graph.add("ConstantOfShape", graph.join([graph.pick(shape, [1], 0), graph.integers([width])], 0))
            )
    scanned = [multiply(graph, x, matrices_of(cell.input), cell.bias)]
    if lengths:
        steps = graph.add("Range", graph.integers(0), graph.pick(shape, 0, 0), graph.integers(1))
        ends = graph.add("Unsqueeze", graph.cast(lengths, "int64"), graph.integers([1]))
        scanned.append(graph.add("Less", graph.add("Unsqueeze", steps, graph.integers([1, 2])), ends))

    body = Builder(graph.name("step"))
    inputs = [float_value(body.name(stem)) for stem in ("h", "c", "sum")]
    old_h, old_c, total = inputs
    new_h, new_c = _step(body, cell, total, old_h, old_c)
    outputs = [new_h, new_c, body.add("Identity", new_h)]
    if lengths:
        inputs.append(live := val(body.name("live"), DataType.BOOL))
        idle = old_h, old_c, body.floats(0)
        outputs = [body.add("Where", live, new, old) for new, old in zip(outputs, idle, strict=True)]
    for each in outputs:
        each.dtype = DataType.FLOAT
    h, c, y = graph.add_several(
        "Scan",
        3,
        *states,
        *scanned,
        body=body.graph("step", inputs, outputs),
        num_scan_inputs=len(scanned),
        scan_input_directions=[int(cell.reverse)] * len(scanned),
        scan_output_directions=[int(cell.reverse)],
    )
    return [graph.add("Unsqueeze", value, graph.integers([axis])) for value, axis in ((y, 1), (h, 0), (c, 0))]


def _step(body: Builder, cell: Cell, total: Value, h: Value, c: Value) -> tuple[Value, Value]:
    variant = cell.effective_variant
    gate, candidate, out = variant.activations

    def clipped(value: Value) -> Value:
        limit = variant.clip
        return value if limit is None else body.add("Clip", value, body.floats(-limit), body.floats(limit))

    def opened(value: Value, peephole: int, seen: Value) -> Value:
        if variant.peepholes is not None:
            value = body.add("Add", value, body.add("Mul", seen, body.floats(variant.peepholes[peephole])))
        return _activate(body, gate, clipped(value))

    total = body.add("Add", total, multiply(body, h, matrices_of(cell.recurrent)))
    if cell.gate is not None:
        total = multiply(body, body.add("Relu", total), matrices_of(cell.gate), cell.gate_bias)
    i, f, g, o = body.add_several("Split", 4, total, body.integers([cell.hidden] * 4), axis=1)
    admitted = opened(i, 0, c)
    kept = body.add("Sub", body.floats(1), admitted) if variant.coupled else opened(f, 1, c)
    c = body.add("Add", body.add("Mul", kept, c), body.add("Mul", admitted, _activate(body, candidate, clipped(g))))
    h = body.add("Mul", opened(o, 2, c), _activate(body, out, c))
    return h if cell.projection is None else multiply(body, h, matrices_of(cell.projection)), c


def _activate(body: Builder, activation: Activation, x: Value) -> Value:
    name, alpha, beta = activation.name, activation.alpha, activation.beta
    if name == "affine":  # this and the next are no operators
        return body.add("Add", body.add("Mul", x, body.floats(alpha)), body.floats(beta))
    if name == "scaledtanh":
        return body.add("Mul", body.add("Tanh", body.add("Mul", x, body.floats(beta))), body.floats(alpha))
    return body.add(SPELLINGS[name], x, **parameters_of(activation))


def parameters_of(activation: Activation) -> dict[str, float]:
    """Those of alpha and beta that it takes."""
    taken = len(PARAMETERS.get(activation.name, ()))
    return dict([("alpha", activation.alpha), ("beta", activation.beta)][:taken])
