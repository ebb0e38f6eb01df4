"""Folds a constant gain and offset for each feature, such as a batch norm, into the product before them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.core.maps.linear_map import Affine
from leanlstm.graph.passes.rewriting import rewritten
from leanlstm.graph.reference import OPERATORS
from leanlstm.graph.structure import Graph, Node
from leanlstm.graph.values import Value, values_of

SCALING, SHIFTING = ("multiply", "divide"), ("add", "subtract")


def fold_norms(graph: Graph) -> Graph:
    """A layer that is used twice stays as it is, and so does one that is rounded already."""
    values, parts = values_of(graph), {}
    uses, skipped = Counter(node.part for node in graph.body.walk()), dict[Node, int]()
    for node in graph.body.walk():
        part = graph.parts[node.part] if node.part is not None and uses[node.part] == 1 else None
        if not isinstance(part, Affine) or part.preview is not None or part.map.factors[-1].precision != "float32":
            continue
        *first, last = part.map.factors
        weights, bias = last.values, np.zeros(part.map.outputs, np.float32) if part.bias is None else part.bias
        for step, x, constant in _steps(values, node.outputs[0], part.map.outputs):
            with np.errstate(all="ignore"):
                weights = OPERATORS[step.op](weights, constant[:, None]) if step.op in SCALING else weights
                bias = OPERATORS[step.op](bias, constant)
            if not (np.isfinite(weights).all() and np.isfinite(bias).all()):  # such as a mask of minus infinity
                break
            folded = replace(part.map, factors=(*first, replace(last, values=weights)))
            parts[node.part or ""], skipped[step] = replace(part, map=folded, bias=bias), x
    return rewritten(graph.with_parts(parts), lambda _, node, copy: [copy(skipped[node])] if node in skipped else None)


def _steps(values: Mapping[int, Value], x: int, features: int) -> Iterator[tuple[Node, int, Array]]:
    """Each node that follows, through any transpositions, with its variable input and its constant for each feature."""
    axis = -1
    while (node := values[x].only_user) is not None and node.op in ("transpose", *SCALING, *SHIFTING):
        other = node.inputs[node.inputs[0] == x]
        if other is None or (constant := values[other].constant) is None:
            return
        if node.op == "transpose":
            if sorted(order := constant.tolist()) != list(range(len(order))):
                return
            axis = order.index(len(order) + axis) - len(order)
        else:
            fits = all(
                size == 1 or (at, size) == (axis, features) for at, size in enumerate(constant.shape, -constant.ndim)
            )
            commutes = node.inputs[0] == x or node.op in ("add", "multiply")
            if not (fits and commutes and constant.ndim <= len(values[x].shape or [None])):
                return
            yield node, x, np.broadcast_to(constant.ravel(), features)
        x = node.outputs[0]
