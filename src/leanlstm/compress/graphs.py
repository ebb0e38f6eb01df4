"""Applies a recipe to a whole graph."""

from collections.abc import Mapping
from functools import cache, partial

from leanlstm.compress.rewrite import check_rank, rewrite_part
from leanlstm.core import Affine, Part, Recipe
from leanlstm.core.recipe import WIDE_LINEAR
from leanlstm.graph import Graph
from leanlstm.graph.values import Value, values_of


def rewrite_parts(parts: Mapping[str, Part], recipe: Recipe) -> dict[str, Part]:
    """A part that has several names is rewritten once."""
    check_rank(parts.values(), recipe)
    rewritten = cache(partial(rewrite_part, recipe=recipe))
    return {name: rewritten(part) for name, part in parts.items()}


def recipe_targets(graph: Graph) -> dict[str, Part]:
    """The parts that a recipe is for, as in a module: the recurrent layers and the wide linear ones.

    A convolution often reads a waveform or a spectrum, which must not be rounded unless a search has checked that.
    """
    convolutions = {node.part for node in graph.body.walk() if node.op == "convolve"} | _spelled_out_convolutions(graph)
    return {
        name: part
        for name, part in graph.parts.items()
        if not isinstance(part, Affine)
        or (part.map.inputs * part.map.outputs >= WIDE_LINEAR and name not in convolutions)
    }


def _spelled_out_convolutions(graph: Graph) -> set[str | None]:
    """Files of the second release have each as a linear layer on the windows of its padded input."""
    values = values_of(graph)
    return {node.part for node in graph.body.walk() if node.op == "linear" and _holds_windows(values, node.inputs[0])}


def _holds_windows(values: Mapping[int, Value], x: int | None) -> bool:
    for operators in ("reshape", "concatenate"), ("windows", "slice"), ("pad",):
        if x is None or (node := values[x].producer) is None or node.op not in operators:
            return False
        x = node.inputs[node.op == "concatenate"]
    return True
