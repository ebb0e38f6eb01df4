"""A graph's operators in PyTorch's. `graph/reference.py` defines them.

Real values are tensors. Whole numbers, such as shapes, ids and masks, have no gradient, and stay NumPy arrays.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from leanlstm.core.arrays import Array
from leanlstm.graph import reference
from leanlstm.pytorch.weights import to_tensor

Value = Tensor | Array


def apply(op: str, inputs: Sequence[Any], outputs: int, device: torch.device) -> Sequence[Value]:
    """A plain operator."""
    if op in ("shape", "size"):
        return reference.apply(op, [np.broadcast_to(0, inputs[0].shape)])
    if op in WITHOUT_GRADIENT or not any(isinstance(each, Tensor) for each in inputs):
        return [held(each, device) for each in reference.apply(op, list(map(_plain, inputs)), outputs)]
    found = _split(outputs, *inputs) if op == "split" else OPERATORS[op](*inputs)
    return found if isinstance(found, list) else [found]


def held(array: Array, device: torch.device) -> Value:
    array = reference.held(array)
    return to_tensor(array.copy(), device) if array.dtype.kind == "f" else array  # a tensor has no negative strides


def taps(outside: float, x: Tensor, window: Array, pads: Array) -> Tensor:
    """From (images, *axes, features) to (images, *axes, taps, features)."""
    pairs, features = np.pad(pads.reshape(2, -1), ((0, 0), (1, 1))), x.ndim - 1
    x = _pad(_pad(x, pairs.clip(0), outside), pairs.clip(None, 0), None)
    for axis, (size, stride, dilation) in enumerate(window.reshape(-1, 3).tolist(), 1):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(features, -1).flatten(features, -2)


def _plain(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def _moved(op: str, *inputs: Any) -> Tensor:
    """An operator that only moves values. The reference moves their numbers, of which 0 stands for a zero."""
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    ends = np.cumsum([1, *(each.numel() for each in tensors)])
    numbers = (np.arange(*ends[at : at + 2]).reshape(each.shape) for at, each in enumerate(tensors))
    (places,) = reference.apply(op, [next(numbers) if isinstance(each, Tensor) else each for each in inputs])
    source = torch.cat([tensors[0].new_zeros(1), *(each.flatten() for each in tensors)])
    return source[to_tensor(places.copy(), source.device)]


def _reshaped(op: str, x: Tensor, *settings: Any) -> Tensor:
    return x.reshape(reference.OPERATORS[op](np.broadcast_to(0, x.shape), *settings).shape)


def _slice(x: Tensor, starts: Array, ends: Array, axes: Array | None, steps: Array | None) -> Tensor:
    for at, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis, step = at if axes is None else int(axes[at]) % x.ndim, 1 if steps is None else int(steps[at])
        kept = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        rising = kept if step > 0 else kept[::-1]
        x = x[(*[slice(None)] * axis, slice(rising.start, rising.stop, rising.step) if kept else slice(0))]
        x = x if step > 0 else x.flip(axis)
    return x


def _split(count: int, x: Tensor, axis: Array, sizes: Array | None) -> list[Value]:
    pieces = reference.apply("split", [np.broadcast_to(0, x.shape), axis, sizes], count)
    return list(x.split([each.shape[axis.item()] for each in pieces], axis.item()))


def _pad(x: Tensor, pads: Array, value: Any) -> Tensor:
    amounts = pads.reshape(2, x.ndim).T[::-1].ravel().tolist()
    return functional.pad(x, amounts, value=None if value is None else float(_plain(value))) if any(amounts) else x


def _gather(x: Tensor, ids: Array, axis: Array) -> Tensor:
    at = axis.item() % x.ndim
    if not ids.ndim:
        return x.select(at, ids.item())
    rows = x.index_select(at, to_tensor(np.where(ids < 0, ids + x.shape[at], ids).ravel(), x.device))
    return rows.reshape(*x.shape[:at], *ids.shape, *x.shape[at + 1 :])


def _depthwise(x: Tensor, window: Array, pads: Array, weights: Tensor, bias: Tensor | None) -> Tensor:
    y = (taps(0, x, window, pads)[..., None, :] * weights).sum(-3).flatten(-2)
    return y if bias is None else y + bias


def _reduced(function: Callable[..., Tensor], x: Tensor, axes: Array | None) -> Tensor:
    for axis in range(x.ndim) if axes is None else axes.ravel().tolist():
        x = function(x, axis, keepdim=True)
    return x


def _fourier(x: Tensor) -> Tensor:
    return torch.view_as_real(torch.fft.fft(torch.complex(*x.unbind(-1)) if x.shape[-1] > 1 else x[..., 0]))


def _top_k(x: Tensor, count: Array, axis: Array, largest: Array) -> list[Value]:
    _, places = reference.apply("top_k", [_plain(x), count, axis, largest], 2)
    return [_moved("take_along", x, places, axis), places]


def _steep(function: Callable[..., Tensor], x: Tensor, *others: Tensor) -> Tensor:
    """Its slope is infinite at zero, which the magnitude of a silent frame reaches. No gradient passes there."""
    return function(torch.where(x == 0, x.detach(), x), *others)


WITHOUT_GRADIENT = ("equal", "less", "to_int64", "to_int32")
MOVING = ("pad_reflect", "pad_edge", "windows", "hold", "take_along", "put_along", "take_at", "put_at")
ALIKE = "add subtract multiply divide maximum minimum atan2 sigmoid tanh exp erf sin cos floor matmul"
OPERATORS: dict[str, Callable[..., Any]] = {
    **{op: getattr(torch, op) for op in ALIKE.split()},
    **{op: partial(_moved, op) for op in MOVING},
    **{op: partial(_reshaped, op) for op in ("reshape", "flatten", "squeeze", "unsqueeze")},
    "depthwise": _depthwise,
    "pool_sum": lambda *given: taps(0, *given).sum(-2),
    "pool_largest": lambda *given: taps(-math.inf, *given).amax(-2),
    "transpose": lambda x, order: x.permute([*range(x.ndim)][::-1] if order is None else order.ravel().tolist()),
    "expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape.tolist())),
    "slice": _slice,
    "concatenate": lambda axis, *pieces: torch.cat(pieces, axis.item()),
    "pad": _pad,
    "gather": _gather,
    "elu": torch.nn.functional.elu,
    "leaky_relu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "sqrt": partial(_steep, torch.sqrt),
    "log": partial(_steep, torch.log),
    "power": partial(_steep, torch.pow),
    "where": lambda flags, a, b: torch.where(to_tensor(np.array(flags != 0), a.device), a, b),
    "to_float": lambda x: x,
    "sum": partial(_reduced, torch.sum),
    "mean": partial(_reduced, torch.mean),
    "largest": partial(_reduced, torch.amax),
    "product": partial(_reduced, torch.prod),
    "running_sum": lambda x, axis: x.cumsum(axis.item()),
    "fourier": _fourier,
    "softmax": lambda x, axis: x.softmax(axis.item()),
    "top_k": _top_k,
    "require": lambda x, checked, shown: reference.OPERATORS["require"](x, _plain(checked), shown),
}
