"""The arrays inside a model's inputs and outputs, however they are nested."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from leanlstm.calls.outputs import Outputs, named_arrays
from leanlstm.core.arrays import Array
from leanlstm.pytorch.copying import detached_copy
from leanlstm.pytorch.obstacles import dtype_name
from leanlstm.pytorch.traversal import is_open, slots_of

NESTING_DEPTH = 16  # only a structure that refers back to itself goes deeper


def leaves(value: Any, path: str = "", depth: int = NESTING_DEPTH) -> Iterator[tuple[str, Any]]:
    """Each tensor, array, number and string in `value`, with the way to it, such as "[0]['mel']"."""
    inside: list[tuple[str, Any]] = []
    if isinstance(value, Tensor | np.ndarray | np.generic | int | float | complex | str | bytes):
        yield path, value
    elif isinstance(value, Mapping):
        inside = [(f"[{key!r}]", inner) for key, inner in value.items()]
    elif isinstance(value, list | tuple):
        inside = [(f"[{index}]", inner) for index, inner in enumerate(value)]
    elif isinstance(value, torch.distributions.Distribution):
        inside = [(f".{name}", inner) for name, inner in vars(value).items()]
    elif is_open(value) and not isinstance(value, torch.nn.Module):
        inside = [(f".{name}", inner) for name, inner in (getattr(value, "__dict__", {}) | slots_of(value)).items()]
    if depth:
        for step, inner in inside:
            yield from leaves(inner, path + step, depth - 1)


def arrays_in(value: Any) -> Outputs:
    return named_arrays((path, _as_numpy(leaf) if isinstance(leaf, Tensor) else leaf) for path, leaf in leaves(value))


def _as_numpy(tensor: Tensor) -> Array:
    """NumPy lacks some of the narrow floating-point types."""
    inexact = tensor.is_floating_point() or tensor.is_complex()
    wide = torch.promote_types(tensor.dtype, torch.float32) if inexact else tensor.dtype
    return tensor.detach().to_dense().to("cpu", wide, copy=True).numpy()


class _Loan:
    """Shows a tensor's memory to NumPy, and keeps it alive meanwhile."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, size = tensor, tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "typestr": _typestr(dtype_name(tensor)),
            "data": (tensor.data_ptr(), False),
            "shape": tensor.shape,
            "strides": tuple([each * size for each in tensor.stride()]),
        }


@cache
def _typestr(name: str) -> str:
    return np.dtype(name).str


def lent(tensor: Tensor) -> Array:
    """A view of a tensor on the CPU.

    `numpy()` would fix the size of the caller's storage for good, and DLPack is read-only in older releases.
    """
    tensor = tensor.detach().resolve_neg()
    return np.asarray(_Loan(tensor)) if tensor.is_cpu and tensor.data_ptr() else tensor.clone().numpy()


def floating_tensors(output: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def count_elements(sample: Any) -> int:
    return sum(leaf.numel() if isinstance(leaf, Tensor) else int(np.size(leaf)) for _, leaf in leaves(sample))


def private_copy(sample: Any) -> Any:
    """A copy that the model may change as it likes."""
    if type(sample) is Tensor:
        return sample.detach().clone()  # deepcopy would copy all of the data set that this may be a slice of
    if type(sample) in (tuple, list):
        return type(sample)(map(private_copy, sample))
    if type(sample) is dict:
        return {key: private_copy(inner) for key, inner in sample.items()}
    try:
        return detached_copy(sample)
    except Exception as error:
        raise TypeError(
            f"a sample holds a {type(sample).__name__} that cannot be copied ({error}); "
            "every trial needs its own copy, so give data only, and bring the rest in through call="
        ) from error


def moved(value: Any, device: torch.device, *, but_lengths: bool = False) -> Any:
    """`value` with its tensors on `device`. It shares those that are there already. Lengths are vectors of integers."""

    def is_on_another_device(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and leaf.device != device

    if isinstance(value, PackedSequence):
        return value.to(device)  # type: ignore[call-overload,arg-type,unused-ignore]
    if isinstance(value, Tensor):
        return value.to("cpu" if but_lengths and value.ndim == 1 and not value.is_floating_point() else device)
    if type(value) in (tuple, list):
        return type(value)(moved(each, device, but_lengths=but_lengths) for each in value)
    if type(value) is dict:
        return {key: moved(each, device, but_lengths=but_lengths) for key, each in value.items()}
    memo = {
        id(leaf): moved(leaf, device, but_lengths=but_lengths)
        for _, leaf in leaves(value)
        if is_on_another_device(leaf)
    }
    return detached_copy(value, memo) if memo else value


def bind(model: Any, sample: Any) -> Callable[[], Any]:
    """The call of `model` that a sample or the input of a batch stands for."""
    positional, named = arguments_of(model, sample)
    return partial(model, *positional, **named)


def arguments_of(model: Any, sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(sample, Mapping) and not _wants_the_dict(model, sample):
        return (), dict(sample)
    if isinstance(sample, tuple) and not isinstance(sample, PackedSequence):
        return tuple(sample), {}
    if isinstance(sample, list) and len(_required(model)) > 1:  # a DataLoader turns tuples into lists
        return tuple(sample), {}
    return (sample,), {}


def parameters_of(model: Any) -> Mapping[str, inspect.Parameter]:
    """None, where they cannot be told."""
    try:
        return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model).parameters
    except (TypeError, ValueError):
        return {}


def _required(model: Any) -> list[str]:
    found = parameters_of(model).values()
    return [each.name for each in found if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD]


def _wants_the_dict(model: Any, sample: Mapping[Any, Any]) -> bool:
    """As `forward(self, batch)` does, which the keys could not fill."""
    required = _required(model)
    return len(required) == 1 and required[0] not in sample
