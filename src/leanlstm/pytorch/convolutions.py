"""PyTorch's convolutions as affine parts, whose rows are the windows of an input."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from leanlstm.core.arrays import Array
from leanlstm.graph import Port
from leanlstm.graph.builder import GraphBuilder
from leanlstm.pytorch import compat
from leanlstm.runtime import PackedAffine, PackedGraph

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)
LEAST_WEIGHTS = 512  # rounding the inputs of a smaller one costs more than it saves


def is_plain(module: Any) -> bool:
    """Whether it is one matrix of its own parameter's values, on windows that are padded with zeros."""
    weight = compat.parameters(module).get("weight")
    if weight is None or nn.parameter.is_lazy(weight) or not compat.has_stock_convolution(module):
        return False
    return bool(module.groups == 1 and module.padding_mode == "zeros" and weight.numel() >= LEAST_WEIGHTS)


def matrix_of(weight: Array) -> Array:
    """Also of a linear layer's weight."""
    return np.moveaxis(weight, 1, -1).reshape(len(weight), -1)


def weight_of(module: Any, matrix: Array) -> Array:
    return np.ascontiguousarray(np.moveaxis(matrix.reshape(len(matrix), *module.kernel_size, -1), -1, 1))


def geometry_of(module: Any) -> tuple[list[tuple[int, int, int]], list[tuple[int, int]]]:
    """For each axis its size, stride and dilation; and its pads."""
    window = list(zip(module.kernel_size, module.stride, module.dilation, strict=True))
    if not isinstance(module.padding, str):
        return window, [(each, each) for each in module.padding]
    reaches = [(size - 1) * dilation * (module.padding == "same") for size, _, dilation in window]
    return window, [(each // 2, each - each // 2) for each in reaches]


def windows_of(module: Any, x: Tensor) -> Tensor:
    """From (..., channels, *axes) to (..., *axes, inputs)."""
    window, pads = geometry_of(module)
    channels, x = x.ndim - len(window) - 1, functional.pad(x, [each for pair in pads[::-1] for each in pair])
    for axis, (size, stride, dilation) in enumerate(window, channels + 1):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(channels, -1).flatten(-len(window) - 1)


def replay_convolution(module: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    convolve = functional.conv1d if isinstance(module, nn.Conv1d) else functional.conv2d
    return [convolve(x, weight, bias, module.stride, module.padding, module.dilation)]


class Convolver:
    """Runs a module's packed weights, in a graph that is kept while those and the geometry stay. Copies start empty."""

    _latest: tuple[Any, PackedGraph] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Convolver, ()

    def __call__(self, module: Any, packed: PackedAffine, x: Tensor) -> Tensor:
        """Raises ValueError for a shape that does not fit."""
        key = packed, module.stride, module.padding, module.dilation
        if (latest := self._latest) is None or latest[0] != key:
            self._latest = latest = key, _graph(module, packed)
        is_batch = x.ndim != len(module.kernel_size) + 1
        given = np.from_dlpack((x if is_batch else x[None]).detach().resolve_neg().contiguous())
        (y,) = latest[1].run({"x": given}) or []
        return torch.from_numpy(y if is_batch else y[0])


def _graph(module: Any, packed: PackedAffine) -> PackedGraph:
    (window, pads), axes = geometry_of(module), len(module.kernel_size)
    g = GraphBuilder([Port("x", "float32", (None,) * (axes + 2))])
    g.parts["map"] = packed.affine
    inputs = [
        g("transpose", 0, [0, *range(2, axes + 2), 1]),
        g.constant(window),
        g.constant(np.transpose(pads).ravel()),
    ]
    y = g("transpose", g.add_layer("convolve", "map", inputs, 1)[0], [0, axes + 1, *range(1, axes + 1)])
    return PackedGraph.of(g.finish([Port("y", "float32", None)], [y]), {"map": packed})
