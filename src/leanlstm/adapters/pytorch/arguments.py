"""The way into the engine for arguments that its quick entry turned down: checked, made dense, or through NumPy."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from leanlstm.adapters.pytorch.obstacles import dtype_name
from leanlstm.core.arrays import Array
from leanlstm.runtime import PackedAffine, PackedNetwork


class ArgumentError(ValueError, RuntimeError):
    """PyTorch raises either base for a bad argument, so code written for the stock module may catch either."""


def check_input(module: nn.LSTM | nn.LSTMCell, x: Tensor, dimensions: tuple[int, ...]) -> None:
    if x.ndim not in dimensions or x.shape[-1] != module.input_size:
        raise ArgumentError(
            f"expected an input of {' or '.join(map(str, dimensions))} dimensions whose last is "
            f"input_size={module.input_size}, got shape {tuple(x.shape)}"
        )


def checked_state(hx: Any, *shapes: tuple[int, ...]) -> tuple[Any, Any]:
    """`hx` as (h, c) with these two shapes, or as (None, None)."""
    if hx is None:
        return None, None
    if not isinstance(hx, tuple | list) or len(hx) != 2 or not all(isinstance(half, Tensor) for half in hx):
        found = ", ".join(map(_describe, hx)) if isinstance(hx, tuple | list) else _describe(hx)
        raise ArgumentError(f"expected the state as two tensors of shapes {shapes[0]} and {shapes[1]}, got {found}")
    for name, half, shape in zip("hc", hx, shapes, strict=True):
        if half.shape != shape or half.dtype is not torch.float32 or not half.is_cpu:
            raise ArgumentError(f"expected the state's {name} as float32 of shape {shape}, got {_describe(half)}")
    return hx[0], hx[1]


def lstm_state(module: nn.LSTM, input: Tensor | PackedSequence, hx: Any) -> tuple[Any, Any]:
    """Checks the arguments of an nn.LSTM, and returns its state."""
    if isinstance(input, PackedSequence):
        check_input(module, input.data, (2,))
        rows: tuple[int, ...] = (int(input.batch_sizes[0]),)
    else:
        check_input(module, input, (2, 3))
        rows = () if input.ndim == 2 else (input.shape[0 if module.batch_first else 1],)
    leading = (module.num_layers * (1 + module.bidirectional), *rows)
    return checked_state(hx, (*leading, module.proj_size or module.hidden_size), (*leading, module.hidden_size))


def cell_state(module: nn.LSTMCell, x: Tensor, hx: Any) -> tuple[Any, Any]:
    """Checks the arguments of an nn.LSTMCell, and returns its state."""
    check_input(module, x, (1, 2))
    shape = (*x.shape[:-1], module.hidden_size)
    return checked_state(hx, shape, shape)


def run_sequence(packed: PackedNetwork, x: Tensor, h: Any, c: Any, batch_first: bool) -> tuple[Tensor, ...]:
    x, h, c = _dense(x), _dense(h), _dense(c)
    if (outputs := packed.run_tensors(x, h, c, batch_first)) is not None:
        return outputs
    if x.ndim == 2:
        state = None if h is None else (h.numpy()[:, None], c.numpy()[:, None])
        y, state = packed.run(x.numpy()[:, None], state)
        return _tensors(y[:, 0], *(half[:, 0] for half in state))
    state = None if h is None else (h.numpy(), c.numpy())
    y, state = packed.run(x.numpy().swapaxes(0, 1) if batch_first else x.numpy(), state)
    return _tensors(y.swapaxes(0, 1) if batch_first else y, *state)


def run_packed(packed: PackedNetwork, data: Tensor, batch_sizes: Tensor, h: Any, c: Any) -> tuple[Tensor, ...]:
    """The state's rows go in and come out in the packed order, longest first."""
    start = None if h is None else (_dense(h).numpy(), _dense(c).numpy())
    y, state = packed.run_packed(_dense(data).numpy(), batch_sizes.numpy(), start)
    return _tensors(y, *state)


def run_step(packed: PackedNetwork, x: Tensor, h: Any, c: Any) -> tuple[Tensor, ...]:
    x, h, c = _dense(x), _dense(h), _dense(c)
    if (outputs := packed.step_tensors(x, h, c)) is not None:
        return outputs
    rows = len(x) if x.ndim == 2 else 1
    start = None if h is None else (h.numpy().reshape(1, rows, -1), c.numpy().reshape(1, rows, -1))
    _, state = packed.run(x.numpy().reshape(1, rows, -1), start)
    return _tensors(*(half.reshape(*x.shape[:-1], -1) for half in state))


def run_affine(packed: PackedAffine, x: Tensor) -> Tensor:
    x = _dense(x)
    y = packed.run_tensor(x)
    return torch.from_numpy(packed.run(x.numpy())) if y is None else y


def _dense(tensor: Any) -> Any:
    return None if tensor is None else tensor.detach().resolve_neg().contiguous()


def _tensors(*arrays: Array) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, arrays))


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        shape = getattr(value, "shape", None)
        return type(value).__name__ + ("" if shape is None else f" of shape {tuple(shape)}")
    return f"{dtype_name(value)} of shape {tuple(value.shape)}" + ("" if value.is_cpu else f" on {value.device}")
