"""Operators of our own, which stand for layers and for packing while a model is captured.

PyTorch's recurrent operators would fix the length, know neither narrowed layers nor factors, and take no packed input.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from leanlstm.pytorch import compat
from leanlstm.pytorch.patching import arguments
from leanlstm.pytorch.patching.accelerator import Accelerator
from leanlstm.pytorch.patching.fast_modules import FastModule, mixins_with
from leanlstm.pytorch.stock import as_hx, kind_of, state_shapes, states_of

# A graph can hold only plain values, so it names a layer by its accelerator's token.
ACCELERATORS: "weakref.WeakValueDictionary[str, Accelerator]" = weakref.WeakValueDictionary()
ROWS = "_leanlstm_rows"  # on the batch sizes of a packed sequence: the first of them, as an open size


def _operator(schema: str) -> Callable[[Callable[..., Any]], Any]:
    return lambda run: torch.library.custom_op(f"leanlstm::{run.__name__}", run, mutates_args=(), schema=schema)


def _shapes_of(operator: Any) -> Callable[[Callable[..., Any]], Any]:
    return operator.register_fake


@_operator("(str token, Tensor x, Tensor? batch_sizes, Tensor[] states, int[] sizes) -> Tensor[]")
def recurrent(token: str, x: Tensor, batch_sizes: Any, states: list[Tensor], sizes: list[int]) -> list[Tensor]:
    """Steps come first. `sizes` are the width of y, the number of cells, and the width of each state."""
    engine, (h, c, *_) = ACCELERATORS[token].packed, (*states, None, None)
    if batch_sizes is None:
        return list(arguments.run_sequence(engine, x, h, c, False))
    return list(arguments.run_packed(engine, x, batch_sizes, h, c))


@_shapes_of(recurrent)
def _(token: str, x: Tensor, batch_sizes: Any, states: list[Tensor], sizes: list[int]) -> list[Tensor]:
    rows = x.shape[1] if batch_sizes is None else getattr(batch_sizes, ROWS)
    return [x.new_empty(*x.shape[:-1], sizes[0]), *(x.new_empty(sizes[1], rows, width) for width in sizes[2:])]


@_operator("(str token, Tensor x, int outputs) -> Tensor")
def affine(token: str, x: Tensor, outputs: int) -> Tensor:
    return arguments.run_affine(ACCELERATORS[token].packed, x)


@_shapes_of(affine)
def _(token: str, x: Tensor, outputs: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


@_operator("(Tensor x, Tensor lengths) -> (Tensor, Tensor)")
def pack(x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    return compat.pack_padded(x, lengths, False)


@_shapes_of(pack)
def _(x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    total, longest = (torch.library.get_ctx().new_dynamic_size(min=1) for _ in range(2))
    return x.new_empty(total, *x.shape[2:]), lengths.new_empty(longest)


@_operator("(Tensor data, Tensor batch_sizes, float value, SymInt steps) -> (Tensor, Tensor)")
def unpack(data: Tensor, batch_sizes: Tensor, value: float, steps: int) -> tuple[Tensor, Tensor]:
    return compat.pad_packed(data, batch_sizes, False, value, steps)


@_shapes_of(unpack)
def _(data: Tensor, batch_sizes: Tensor, value: float, steps: int) -> tuple[Tensor, Tensor]:
    rows = getattr(batch_sizes, ROWS)
    return data.new_empty(steps, rows, *data.shape[1:]), batch_sizes.new_empty(rows)


@_operator("(SymInt count, str where, int run, int shown) -> Tensor")
def step(count: int, where: str, run: int, shown: int) -> Tensor:
    """Marks the start of one of the steps that a loop shows, or its end, and gives that step's index."""
    return torch.tensor(min(shown, count - 1))


@_shapes_of(step)
def _(count: int, where: str, run: int, shown: int) -> Tensor:
    return torch.empty((), dtype=torch.int64)


@_operator("(Tensor[] shown, SymInt count, int run) -> Tensor")
def steps(shown: list[Tensor], count: int, run: int) -> Tensor:
    """The stack of what all steps have in the place of these."""
    return torch.stack([shown[min(at, len(shown) - 1)] for at in range(count)])


@_shapes_of(steps)
def _(shown: list[Tensor], count: int, run: int) -> Tensor:
    return shown[-1].new_empty(count, *shown[-1].shape)


def _copies(carried: list[Tensor]) -> list[Tensor]:
    return [each.clone() for each in carried]


begin_while, end_while = (
    torch.library.custom_op(f"leanlstm::{name}", _copies, mutates_args=()) for name in ("begin_while", "end_while")
)
for _marker in begin_while, end_while:
    _marker.register_fake(lambda carried: [each.new_empty(each.shape) for each in carried])


def pack_padded(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    data, batch_sizes = pack(x, lengths)
    setattr(batch_sizes, ROWS, x.shape[1])
    return data, batch_sizes


def pad_packed(data: Tensor, batch_sizes: Tensor, batch_first: bool, value: Any, steps: int) -> tuple[Tensor, Tensor]:
    y, lengths = unpack(data, _from_packing(batch_sizes), float(value), steps)
    return y.transpose(0, 1) if batch_first else y, lengths


def _from_packing(batch_sizes: Tensor) -> Tensor:
    if not hasattr(batch_sizes, ROWS):
        raise ValueError("a packed sequence must have the batch_sizes that pack_padded_sequence gave")
    return batch_sizes


def _token(module: Any, *sizes: tuple[Any, int]) -> str:
    """Each of `sizes` is fixed at what the module needs, so that a Model's inputs show it."""
    for size, needed in sizes:
        if size != needed:
            raise ValueError(f"{module._leanlstm.name!r} needs a size of {needed}, not {size}")
    ACCELERATORS[module._leanlstm.token] = module._leanlstm
    return module._leanlstm.token


def _run(module: Any, x: Tensor, batch_sizes: Any, states: Sequence[Tensor], sizes: list[int]) -> list[Tensor]:
    fixed = [(x.shape[-1], module.input_size)]
    for state, width in zip(states, sizes[2:], strict=False):
        fixed += [(state.shape[0], sizes[1]), (state.shape[2], width)]
    return recurrent(_token(module, *fixed), x, batch_sizes, list(states), sizes)


class CapturedLayer(FastModule):
    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        if not compat.in_export():
            return super().forward(input, hx)
        shapes = state_shapes(self)
        sizes = [shapes[0][1] * (1 + self.bidirectional), shapes[0][0], *(width for _, width in shapes)]
        if isinstance(input, PackedSequence):
            states = [] if hx is None else states_of(kind_of(self), self.permute_hidden(hx, input.sorted_indices))
            y, *last = _run(self, input.data, _from_packing(input.batch_sizes), states, sizes)
            return PackedSequence(y, *input[1:]), self.permute_hidden(as_hx(last), input.unsorted_indices)
        states = states_of(kind_of(self), hx)
        if input.dim() == 2:
            x, *states = (each.unsqueeze(1) for each in (input, *states))
            y, *last = (each.squeeze(1) for each in _run(self, x, None, states, sizes))
            return y, as_hx(last)
        y, *last = _run(self, input.transpose(0, 1) if self.batch_first else input, None, states, sizes)
        return y.transpose(0, 1) if self.batch_first else y, as_hx(last)


class CapturedCell(FastModule):
    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        if not compat.in_export():
            return super().forward(input, hx)
        batched, kind = input.dim() == 2, kind_of(self)
        x, *states = (each[None] if batched else each[None, None] for each in (input, *states_of(kind, hx)))
        _, *last = _run(self, x, None, states, [self.hidden_size, 1, *[self.hidden_size] * len(kind.state)])
        return as_hx([each[0] if batched else each[0, 0] for each in last])


class CapturedLinear(FastModule):
    def forward(self: Any, input: Any) -> Any:
        if not compat.in_export():
            return super().forward(input)
        outputs, inputs = self.weight.shape
        return affine(_token(self, (input.shape[-1], inputs)), input, outputs)


CAPTURED = mixins_with(CapturedLayer, CapturedCell, CapturedLinear)
