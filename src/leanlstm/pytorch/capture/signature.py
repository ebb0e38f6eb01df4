"""A model as a function of plain tensors, with a name for each input and each output."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from leanlstm.pytorch.capture.nesting import Path, dotted, flattened, members, replaced
from leanlstm.pytorch.samples import arguments_of, leaves, parameters_of


class Signature:
    """The tensors of a sample are the inputs, in order. All else in it is constant.

    Attributes:
        inputs: the sample's tensors, by name.
    """

    def __init__(self, model: Any, sample: Any) -> None:
        self.model, self._arguments = model, arguments_of(model, sample)
        found = flattened(self._arguments)
        _refuse_packed(found.values(), "take padded inputs and lengths, and pack them in forward")
        self._paths = [path for path, value in found.items() if isinstance(value, Tensor)]
        self._empty = {path: each for path, each in found.items() if isinstance(each, list | dict) and not each}
        if not self._paths:
            raise ValueError("the sample holds no tensor; give a tensor, a tuple (positional) or a dict (keywords)")
        names = distinct(dotted((self._parameter(path) or "input", *path[2:])) for path in self._paths)
        self.inputs = {name: found[path].detach() for name, path in zip(names, self._paths, strict=True)}

    def __call__(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        """The tensors in the model's output, by name."""
        fresh = {path: copy.copy(each) for path, each in self._empty.items()}  # the model may fill them
        positional, named = replaced(self._arguments, dict(zip(self._paths, tensors, strict=True)) | fresh)
        output = self.model(*positional, **named)
        _refuse_packed(flattened(output).values(), "pad the one that the model returns")
        found = {f"output{path}": leaf for path, leaf in leaves(output) if isinstance(leaf, Tensor)}
        if not found:
            raise ValueError("the model returns no tensor")
        return dict(zip(distinct(found, self.inputs), found.values(), strict=True))

    def open_axes(self, dynamic_shapes: Any) -> list[Any]:
        """What `dynamic_shapes`, which has the form of the arguments, says of each input. By default all is open."""
        if dynamic_shapes is None:
            return [[torch.export.Dim.AUTO] * each.ndim for each in self.inputs.values()]
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
            dynamic_shapes = dynamic_shapes.dynamic_shapes(self.model, *self._arguments)
        positional, named = self._arguments
        given = {self._parameter((0, place)) or place: each for place, each in enumerate(positional)} | named
        return [_part_for(dynamic_shapes, given, (self._parameter(path) or path[1], *path[2:])) for path in self._paths]

    def _parameter(self, path: Path) -> str | None:
        is_named, key = path[:2]
        found = parameters_of(self.model).values()
        names = [each.name for each in found if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        return key if is_named else names[key] if key < len(names) else None


def distinct(paths: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """An identifier for each path, unlike the others and those that are taken."""
    names, taken = [], set(taken)
    for path in paths:
        name = re.sub(r"\W+", "_", path).strip("_")
        name = name if name.isidentifier() else f"input_{name}"
        while name in taken:
            name += "_"
        names.append(name)
        taken.add(name)
    return names


def _part_for(shapes: Any, value: Any, path: Path) -> Any:
    if shapes is None or not path:
        return shapes
    inside = members(value) or {}
    if isinstance(shapes, tuple | list) and len(shapes) == len(inside):
        shapes = dict(zip(inside, shapes, strict=True))
    if not isinstance(shapes, Mapping) or not shapes.keys() <= inside.keys():
        raise ValueError(f"dynamic_shapes= has {shapes!r} where the sample has {list(inside)}; give an entry for each")
    return _part_for(shapes.get(path[0]), inside[path[0]], path[1:])


def _refuse_packed(values: Iterable[Any], remedy: str) -> None:
    if any(isinstance(each, PackedSequence) for each in values):
        raise ValueError(f"a graph has no packed sequences among its inputs and outputs; {remedy}")
