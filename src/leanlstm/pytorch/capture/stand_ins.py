"""What a model's code finds during a capture, in place of things that would fix a size or hide a state."""

import builtins
import dis
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from types import CodeType
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from leanlstm.pytorch import compat
from leanlstm.pytorch.capture import operators
from leanlstm.pytorch.capture.assumptions import expression, is_the_models, user_line
from leanlstm.pytorch.capture.loops import Loops, scan, while_loop

SYMBOLIC: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
CLASSES = frozenset({"int", "float", "range", "zip", "enumerate"})
READING = "getattr getitem iter next len contains bool index float array eq ne lt le gt ge neg abs"
ARITHMETIC = "add sub mul truediv floordiv mod pow matmul"


class WriteOnly:
    """Stands for something that the graph cannot hold. As long as it is only a log, it can be left out.

    `reads` gathers the lines that have tried to read one, since the model might catch the error.
    """

    reads: ClassVar[list[str]] = []

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def append(self, *_: Any) -> None:
        pass

    def __iadd__(self, _: Any) -> Self:
        return self

    def _read(self, *_: Any, **__: Any) -> NoReturn:
        if is_the_models(sys._getframe(1)):
            self.reads.append(user_line())
        raise TypeError(self._reason)

    add = extend = appendleft = update = __setitem__ = append


for _name in (*READING.split(), *(side + name for name in ARITHMETIC.split() for side in ("", "r"))):
    setattr(WriteOnly, f"__{_name}__", WriteOnly._read)


@contextmanager
def standing_in(code: Mapping[CodeType, dict[str, Any]], loops: Loops) -> Iterator[None]:
    """For what a mode of PyTorch's cannot intercept. `code` is the model's own, each with its globals."""
    with ExitStack() as stack:
        WriteOnly.reads.clear()
        stack.enter_context(compat.overridden(torch, cond=_cond))
        stack.enter_context(compat.overridden(math, sqrt=partial(_square_root, math.sqrt)))
        stack.enter_context(compat.overridden(Tensor, contiguous=_contiguous, __iter__=_iterator(loops)))
        control = {"scan": partial(scan, loops), "while_loop": while_loop}
        for name, holder in compat.holders_of(control, code.values()):
            stack.callback(holder.__setitem__, name, holder[name])
            holder[name] = control[holder[name].__name__]
        own = {"len": partial(_length, loops), "isinstance": _is_instance, "int": _Int, "float": _Float}
        own |= loops.builtins()
        stack.enter_context(compat.overridden(torch.SymInt, __hash__=_hash(torch.SymInt.__hash__)))
        for_numpy = {name: partialmethod(_fixed_for, getattr(np, name)) for name in ("sqrt", "log", "log2", "log10")}
        for symbolic in SYMBOLIC:
            stack.enter_context(compat.overridden(symbolic, __format__=lambda number, _: str(number), **for_numpy))
        as_types = {(id(names), name) for each, names in code.items() for name in _not_only_called(each)}
        for names in code.values():
            for name, function in own.items():
                if name not in names and (id(names), name) not in as_types:
                    names[name] = function
                    stack.callback(names.pop, name)
        yield


def _not_only_called(code: CodeType) -> Iterator[str]:
    """Which of those classes it passes on, such as for a dtype, where only the real one would do."""
    for each in dis.get_instructions(code) if CLASSES & {*code.co_names} else ():
        if each.opname == "LOAD_GLOBAL" and each.argval in CLASSES and not (each.arg or 0) & 1:
            yield each.argval


class _Builtin(type):
    """Other threads may run the same code meanwhile, so its classes also pass for their bases."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.__bases__)


class _Int(int, metaclass=_Builtin):
    def __new__(cls, value: Any = 0, *more: Any, **named: Any) -> Any:
        if not (isinstance(value, Tensor) and compat.is_fake(value)):
            return int(value, *more, **named)
        return value.long().item()


class _Float(float, metaclass=_Builtin):
    def __new__(cls, value: Any = 0.0) -> Any:
        if isinstance(value, Tensor) and compat.is_fake(value):
            return value.float().item()
        return torch.sym_float(value) if isinstance(value, torch.SymInt | torch.SymFloat) else float(value)


def _contiguous(x: Tensor, **options: Any) -> Tensor:
    """As an operator, whose questions about strides are not kept. PyTorch's own functions call the method too."""
    return torch.ops.aten.contiguous(x, **options)


def _iterator(loops: Loops) -> Callable[[Tensor], Iterator[Tensor]]:
    return lambda x: loops.iterate(x, sys._getframe(1))


def _length(loops: Loops, value: Any) -> Any:
    if (count := loops.length(value)) is not None:
        return count
    return value.shape[0] if isinstance(value, Tensor) and value.ndim else builtins.len(value)


def _is_instance(value: Any, classes: Any) -> bool:
    return builtins.isinstance(SYMBOLIC[type(value)]() if type(value) in SYMBOLIC else value, classes)


def _square_root(plain: Callable[[Any], float], number: Any) -> Any:
    return torch.sym_sqrt(number) if type(number) in SYMBOLIC else plain(number)


def _fixed_for(size: Any, function: Callable[[int], Any]) -> Any:
    return function(SYMBOLIC[type(size)](size))


def _hash(usual: Callable[[Any], int]) -> Callable[[Any], int]:
    """A size that is a key is fixed. PyTorch's own code counts on the error."""
    return lambda size: hash(int(size)) if is_the_models(sys._getframe(1)) else usual(size)


def _cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Sequence[Any] = ()) -> Any:
    return (true_fn if pred else false_fn)(*operands)


def _new(x: Tensor, *given: Any, **options: Any) -> Tensor:
    """The older constructor would fix its sizes."""
    are_sizes = given and all(isinstance(each, int | torch.SymInt) for each in given)
    return (x.new_empty if are_sizes else x.new)(*given, **options)


def _pool(pool: Callable[..., Any], reduce: Callable[..., Tensor], x: Tensor, *given: Any, **options: Any) -> Any:
    """A window as long as the input is the usual way to pool over time, and would fix that length."""
    named = dict(zip(("kernel_size", "stride", "padding", "dilation"), given, strict=False)) | options
    size = named.get("kernel_size")
    size = size[0] if isinstance(size, tuple | list) else size
    is_plain = len(given) < 4 and not named.get("padding") and named.get("dilation", 1) == 1
    if is_plain and expression(size) == expression(x.shape[-1]):
        return reduce(x, -1, True)
    return pool(x, *given, **options)


def _selected(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x[mask]


def _inverse_stft(x: Tensor, n_fft: int, *given: Any, **options: Any) -> Tensor:
    """PyTorch's operator would fix its length."""
    names = ("hop_length", "win_length", "window", "center", "normalized", "onesided", "length", "return_complex")
    named = dict(zip(names, given, strict=False)) | options
    if not isinstance(length := named.get("length"), torch.SymInt):
        return torch.istft(x, n_fft, **named)
    first = n_fft // 2 * named.get("center", True)
    named.update(center=False, length=None)
    whole = torch.istft(x, n_fft, **named)
    return _functional.pad(whole, (-first, length + first - whole.shape[-1]))


_functional: Any = torch.nn.functional
_data: Any = Tensor.data
FUNCTIONS: dict[Any, Any] = {
    compat.pack_padded: operators.pack_padded,
    compat.pad_packed: operators.pad_packed,
    _data.__get__: Tensor.detach,
    _data.__set__: Tensor.copy_,
    Tensor.new: _new,
    torch.istft: _inverse_stft,
    Tensor.__format__: lambda *_: "tensor",
    **dict.fromkeys([torch.masked_select, Tensor.masked_select], _selected),
    _functional.max_pool1d: partial(_pool, _functional.max_pool1d, torch.amax),
    _functional.avg_pool1d: partial(_pool, _functional.avg_pool1d, torch.mean),
}
"""For PyTorch's functions."""
