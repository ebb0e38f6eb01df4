"""The way into the engine for arguments that its quick entry turned down: checked, made dense, or through NumPy."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from leanlstm.core.arrays import Array
from leanlstm.pytorch.obstacles import dtype_name
from leanlstm.pytorch.samples import lent
from leanlstm.pytorch.stock import kind_of, state_shapes
from leanlstm.runtime import PackedAffine, PackedNetwork


class ArgumentError(ValueError, RuntimeError):
    """PyTorch raises either base for a bad argument, so code written for the stock module may catch either."""


def check_input(module: nn.RNNBase | nn.RNNCellBase, x: Tensor, dimensions: tuple[int, ...]) -> None:
    if x.ndim not in dimensions or x.shape[-1] != module.input_size:
        raise ArgumentError(
            f"expected an input of {' or '.join(map(str, dimensions))} dimensions whose last is "
            f"input_size={module.input_size}, got shape {tuple(x.shape)}"
        )


def checked_state(hx: Any, shapes: list[tuple[int, ...]]) -> tuple[Any, Any]:
    """`hx` as (h, c) with these shapes. What it or the kind of cell lacks is None."""
    if hx is None:
        return None, None
    given = hx if shapes[1:] else [hx]
    if not isinstance(given, tuple | list) or [isinstance(half, Tensor) for half in given] != [True] * len(shapes):
        found = ", ".join(map(_describe, hx)) if isinstance(hx, tuple | list) else _describe(hx)
        wanted = "two tensors of shapes" if shapes[1:] else "one tensor of shape"
        raise ArgumentError(f"expected the state as {wanted} {' and '.join(map(str, shapes))}, got {found}")
    for name, half, shape in zip("hc", given, shapes, strict=False):
        if half.shape != shape or half.dtype is not torch.float32 or not half.is_cpu:
            raise ArgumentError(f"expected the state's {name} as float32 of shape {shape}, got {_describe(half)}")
    return given[0], given[1] if shapes[1:] else None


def layer_state(module: nn.RNNBase, input: Tensor | PackedSequence, hx: Any) -> tuple[Any, Any]:
    """Checks the arguments of a layer, and returns its state."""
    if isinstance(input, PackedSequence):
        check_input(module, input.data, (2,))
        rows: tuple[int, ...] = (int(input.batch_sizes[0]),)
    else:
        check_input(module, input, (2, 3))
        rows = () if input.ndim == 2 else (input.shape[0 if module.batch_first else 1],)
    return checked_state(hx, state_shapes(module, *rows))


def cell_state(module: nn.RNNCellBase, x: Tensor, hx: Any) -> tuple[Any, Any]:
    """Checks the arguments of a cell, and returns its state."""
    check_input(module, x, (1, 2))
    return checked_state(hx, [(*x.shape[:-1], module.hidden_size)] * len(kind_of(module).state))


def run_sequence(packed: PackedNetwork, x: Tensor, h: Any, c: Any, batch_first: bool) -> tuple[Tensor, ...]:
    x, h, c = _dense(x), _dense(h), _dense(c)
    if (outputs := packed.run_tensors(x, h, c, batch_first)) is not None:
        return outputs
    if x.ndim == 2:
        y, state = packed.run(lent(x)[:, None], [each[:, None] for each in _arrays(h, c)] or None)
        return _tensors(y[:, 0], *(half[:, 0] for half in state.arrays))
    y, state = packed.run(lent(x).swapaxes(0, 1) if batch_first else lent(x), _arrays(h, c) or None)
    return _tensors(y.swapaxes(0, 1) if batch_first else y, *state.arrays)


def run_packed(packed: PackedNetwork, data: Tensor, batch_sizes: Tensor, h: Any, c: Any) -> tuple[Tensor, ...]:
    """The state's rows go in and come out in the packed order, longest first."""
    y, state = packed.run_packed(lent(_dense(data)), lent(batch_sizes), _arrays(h, c) or None)
    return _tensors(y, *state.arrays)


def run_step(packed: PackedNetwork, x: Tensor, h: Any, c: Any) -> tuple[Tensor, ...]:
    x, h, c = _dense(x), _dense(h), _dense(c)
    if (outputs := packed.step_tensors(x, h, c)) is not None:
        return outputs
    rows = len(x) if x.ndim == 2 else 1
    start = [each.reshape(1, rows, -1) for each in _arrays(h, c)] or None
    _, state = packed.run(lent(x).reshape(1, rows, -1), start)
    return _tensors(*(half.reshape(*x.shape[:-1], -1) for half in state.arrays))


def run_affine(packed: PackedAffine, x: Tensor) -> Tensor:
    x = _dense(x)
    y = packed.run_tensor(x)
    return torch.from_numpy(packed.run(lent(x))) if y is None else y


def _dense(tensor: Any) -> Any:
    return None if tensor is None else tensor.detach().resolve_neg().contiguous()


def _arrays(*states: Any) -> list[Array]:
    return [lent(_dense(each)) for each in states if each is not None]


def _tensors(*arrays: Array) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, arrays))


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        shape = getattr(value, "shape", None)
        return type(value).__name__ + ("" if shape is None else f" of shape {tuple(shape)}")
    return f"{dtype_name(value)} of shape {tuple(value.shape)}" + ("" if value.is_cpu else f" on {value.device}")
