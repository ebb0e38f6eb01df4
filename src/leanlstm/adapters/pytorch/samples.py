"""The arrays inside a model's inputs and outputs, however they are nested."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from leanlstm.adapters.outputs import Outputs, named_arrays
from leanlstm.adapters.pytorch.traversal import detached_copy, is_open, slots_of
from leanlstm.core.arrays import Array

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


def floating_tensors(output: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def check_finite(sample: Any, label: str) -> None:
    for path, array in arrays_in(sample).items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"{label} holds NaN or infinity{f' at {path}' if path else ''}; samples must be finite")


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


def bind(model: Any, sample: Any) -> Callable[[], Any]:
    """The call of `model` that a sample or the input of a batch stands for."""
    if isinstance(sample, Mapping):
        return partial(model, **sample)
    if isinstance(sample, tuple) and not isinstance(sample, PackedSequence):
        return partial(model, *sample)
    if isinstance(sample, list) and _required_arguments(model) > 1:  # a DataLoader turns tuples into lists
        return partial(model, *sample)
    return partial(model, sample)


def _required_arguments(model: Any) -> int:
    found = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model).parameters.values()
    return sum(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in found)
