"""Runs a graph in PyTorch's operators. What its parts compute is left to the caller."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leanlstm.core import Affine
from leanlstm.core.arrays import Array
from leanlstm.graph import Block, Graph, Node, reference
from leanlstm.graph.embeddings import embeddings_of
from leanlstm.graph.passes.skip_round_trips import skip_round_trips
from leanlstm.pytorch.graphs import operators
from leanlstm.pytorch.graphs.operators import Value
from leanlstm.pytorch.weights import to_tensor


class GraphLayer(nn.Module):
    """The place of a part. `compute` takes an affine map's rows, or a network's x, first state and live steps."""

    compute: Callable[..., Any]
    bias = True


class GraphModule(nn.Module):
    """
    Attributes:
        layers: one for each part and each embedding, by name.
    """

    def __init__(self, graph: Graph, device: torch.device) -> None:
        super().__init__()
        self._graph, self._device = (graph := skip_round_trips(graph)), device
        self._constants: dict[int, Any] = {key: operators.held(each, device) for key, each in graph.constants.items()}
        self._tables = embeddings_of(graph)
        self.layers: dict[str, Any] = {name: GraphLayer() for name in graph.parts}
        self.layers |= {name: nn.Embedding.from_pretrained(self._constants[key]) for name, key in self._tables.items()}

    def forward(self, feeds: Mapping[str, Value]) -> list[Tensor]:
        values = self._constants | {key: self.layers[name].weight for name, key in self._tables.items()}
        values |= {key: self._held(feeds[port.name]) for key, port in enumerate(self._graph.inputs)}
        pairs = zip(self._follow(values, self._graph.body), self._graph.outputs, strict=True)
        return [y if isinstance(y, Tensor) else to_tensor(y.astype(port.dtype), self._device) for y, port in pairs]

    def _held(self, value: Value) -> Value:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.to(self._device, torch.float32)
        return operators.held(value.numpy(force=True) if isinstance(value, Tensor) else value, self._device)

    def _follow(self, values: dict[int, Any], block: Block, *arguments: Value) -> list[Value]:
        values.update(zip(block.arguments, arguments, strict=True))
        for node in block.nodes:
            inputs = [None if each is None else values[each] for each in node.inputs]
            values.update(zip(node.outputs, self._outputs(values, node, inputs), strict=True))
        return [values[each] for each in block.results]

    def _outputs(self, values: dict[int, Any], node: Node, inputs: list[Any]) -> Sequence[Any]:
        if node.op == "if":
            return self._follow(values, node.branches[0 if inputs[0].item() else 1])
        if node.branches:
            body = partial(self._follow, values, node.branches[0])
            return _scan(body, *inputs) if node.op == "scan" else reference.repeat_while(body, *inputs)
        if node.part is None:
            return operators.apply(node.op, inputs, len(node.outputs), self._device)
        compute, part = self.layers[node.part].compute, self._graph.parts[node.part]
        if not isinstance(part, Affine):
            return _recurrent(compute, *inputs)
        taps: Any = operators.taps(0, *inputs) if node.op == "convolve" else None
        return [compute(inputs[0] if taps is None else reference.rows_of(taps, part.groups))]


def _recurrent(compute: Callable[..., Any], x: Tensor, lengths: Any, h: Any, c: Any, mask: Any) -> list[Tensor]:
    """A row of length 0 ends in a state of zeros."""
    y, *last = compute(x, (h, c), reference.live_steps(len(x), lengths, mask))
    if lengths is not None and not lengths.all():
        last = [each * to_tensor(lengths[:, None] > 0, x.device) for each in last]
    return [y, last[0], last[1] if last[1:] else last[0][..., :0]]


def _scan(body: Callable[..., list[Value]], steps: Array, count: Array, *given: Any) -> list[Value]:
    if not steps.item():
        raise ValueError("a loop of no steps cannot be trained")
    carried, rows = [*given[: count.item()]], []
    # All rows are taken at once, or each step would send back a gradient as large as the sequence.
    sequences = [x.unbind() if isinstance(x, Tensor) else list(map(np.asarray, x)) for x in given[count.item() :]]
    for step in range(steps.item()):
        results = body(*carried, *(each[step] for each in sequences))
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return carried + [torch.stack(x) if isinstance(x[0], Tensor) else np.stack(x) for x in zip(*rows, strict=True)]
