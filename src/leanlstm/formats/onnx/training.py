"""Changes a survey's graph as fine-tuning changes its model. Exports and fallbacks read their weights from there."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import onnx_ir as ir

from leanlstm.core import Network, Part
from leanlstm.core.embedded import rows_of
from leanlstm.formats.onnx.graphs import copied, drop_unused, is_standard
from leanlstm.formats.onnx.narrowed import LinearNodes, give_weights, write_linear
from leanlstm.formats.onnx.nodes import INPUTS
from leanlstm.formats.onnx.survey import Survey


def with_stacks(found: Survey, pairs: Iterable[tuple[str, str]]) -> Survey:
    """`pairs` are those of `stack_layers`. The node that is left is right only once it has become our operator."""
    model, targets = copied(found.model), dict(found.targets)
    nodes = {node.name: node for node in model.graph}
    for name, other in pairs:
        lower, upper, below, above = nodes[name], nodes[other], targets[name], targets.pop(other)
        network = Network((*below.network.layers, *above.network.layers))
        targets[name] = below._replace(network=network, sources=below.sources | above.sources)
        upper.replace_input_with(0, lower.inputs[0])
        for at, role in enumerate(INPUTS[: len(upper.inputs)]):
            if role.startswith("initial"):
                upper.replace_input_with(at, None)
        for state in upper.outputs[1:]:  # nothing reads it, and it now has the rows of more layers
            state.type = state.shape = None
        nodes[name], upper.name = upper, name
        drop_unused(model)
    return replace(found, model=model, targets=targets, unfused=found.original)


def lookups(found: Survey) -> dict[str, ir.Node]:
    """Those that could be given other rows, by their labels in the engine's graph."""
    return {str(each.name or each.outputs[0].name): each for each in found.model.graph if is_standard(each, "Gather")}


def with_weights(found: Survey, nodes: LinearNodes, parts: Mapping[str, Part]) -> Survey:
    """With the linear layers among `parts` in float32, and the embeddings that their networks bring along."""
    changed = replace(found, model=copied(found.model), unfused=found.original)
    write_linear(changed.model, nodes, parts)
    for label, rows in rows_of(parts).items():
        give_weights(changed.model, lookups(changed)[label], 0, rows)
    return changed
