"""Tells, in a microsecond or two, that a module's weights are still the ones that were packed.

Version counters miss `weight.data.mul_()`, and inference tensors have none. So each weight's storage is armed:
it is made copy-on-write with no second owner. That costs no memory and moves nothing, and PyTorch clears the
flag whenever anything takes a writable pointer. A cleared flag is only a suspicion, settled by reading the values.
"""

import hashlib
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from leanlstm.adapters.pytorch.weights import to_array, weight_names
from leanlstm.core.arrays import Array

FALSE_ALARMS_BEFORE_COPY = 3  # a weight that keeps coming under suspicion is compared with a copy: faster than hashing
STORAGE_OWNERS = 2  # the weight itself, and the Python object through which its storage is asked

_internals: Any = torch._C
_is_armed: Callable[[Tensor], bool] = getattr(_internals, "_is_cow_tensor", lambda tensor: False)
_storage_address: Callable[[Tensor], int] = getattr(_internals, "_data_address", Tensor.data_ptr)
_address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _storage_address)
CAN_ARM = hasattr(torch, "_lazy_clone") and all(
    hasattr(_internals, name) for name in ("_is_cow_tensor", "_data_address", "_storage_Use_Count")
)

LOCK = threading.RLock()  # one for all watches, since modules can share a storage
_watches: "weakref.WeakSet[Watch]" = weakref.WeakSet()


def digest(tensor: Tensor) -> bytes:
    """Stands for the shape and the float32 values."""
    array = to_array(tensor)
    return hashlib.sha1(array.data, usedforsecurity=False).digest() + repr(array.shape).encode()


class Place(NamedTuple):
    """Where a weight's values lay when it was armed."""

    storage: int
    address: int
    shape: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "Place":
        return cls(_storage_address(tensor), _address(tensor), tensor.shape, tensor.stride())


@dataclass(frozen=True, slots=True)
class Armed:
    """All that `Watch.quiet` reads, in one value so that another thread never sees half of an update."""

    weights: tuple[Tensor, ...]
    entries: tuple[tuple[int, str, Tensor, int], ...]  # position, name, weight, address
    flat: bool  # nn.LSTM computes with a list of its own, which some hosts edit directly
    layouts: tuple[tuple[Tensor, torch.Size, tuple[int, ...]], ...]
    absent: tuple[str, ...]


class Watch:
    """Knows one set of weights by their digests. A copy of a watch knows the same, and arms itself on first use."""

    def __init__(self, digests: Mapping[str, bytes]) -> None:
        self.digests = dict(digests)
        self._armed: Armed | None = None
        self._places: dict[str, Place] = {}
        self._copies: dict[str, Array] = {}
        self._false_alarms = dict.fromkeys(digests, 0)
        self._unarmable: set[int] = set()
        with LOCK:
            _watches.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self.digests,)

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self._copies.values())

    @property
    def unarmed(self) -> list[str]:
        """The weights that have to be read in full at each call."""
        return [name for name in self.digests if name not in self._places]

    def quiet(self, module: Any) -> tuple[Tensor, ...] | None:
        """The module's weights if nothing can have touched them; otherwise None, and `confirm` must decide."""
        if (armed := self._armed) is None:
            return None
        parameters = module._parameters
        listed = module._flat_weights if armed.flat else armed.weights
        try:
            for index, name, tensor, address in armed.entries:
                if not (parameters[name] is tensor is listed[index] and _is_armed(tensor)):
                    return None
                if _address(tensor) != address:
                    return None
            for tensor, shape, stride in armed.layouts:
                if tensor.shape != shape or tensor.stride() != stride:
                    return None
            for name in armed.absent:
                if parameters[name] is not None:
                    return None
        except LookupError:
            return None
        return armed.weights

    def confirm(self, module: nn.Module, weights: Mapping[str, Tensor]) -> bool:
        """Whether `weights` hold the known values. If so, they are armed again."""
        with LOCK:
            self._armed = None
            if weights.keys() != self.digests.keys() or not all(self._holds(*item) for item in weights.items()):
                return False
            self.arm(module, weights)
            return True

    def arm(self, module: nn.Module, weights: Mapping[str, Tensor]) -> None:
        """Starts to watch `weights`, which the caller knows to hold the known values."""
        with LOCK:
            self._places = {name: Place.of(tensor) for name, tensor in weights.items() if self._arm(tensor)}
            if all(name in self._places and module._parameters.get(name) is weights[name] for name in weights):
                self._armed = self._summary(module, weights)

    def _holds(self, name: str, tensor: Tensor) -> bool:
        if name in self._places and _is_armed(tensor) and Place.of(tensor) == self._places[name]:
            return True
        if name in self._copies:
            return np.array_equal(to_array(tensor), self._copies[name])
        if digest(tensor) != self.digests[name]:
            return False
        self._false_alarms[name] += 1
        if self._false_alarms[name] >= FALSE_ALARMS_BEFORE_COPY:
            self._copies[name] = to_array(tensor)
        return True

    def _arm(self, tensor: Tensor) -> bool:
        if not CAN_ARM or tensor.dtype is not torch.float32 or not tensor.is_cpu:
            return False
        if _is_armed(tensor):
            return True
        address, storage = _storage_address(tensor), tensor.untyped_storage()
        # `numpy()` fixes a storage's size. While such an array may be alive, it can write without PyTorch knowing.
        lent = not storage.resizable() and _internals._storage_Use_Count(storage._cdata) > STORAGE_OWNERS
        if lent or address in self._unarmable:
            return False
        # The cleared flag is also the evidence that other watches of this memory rely on.
        for other in _watches:
            if other is not self and any(place.storage == address for place in other._places.values()):
                other._armed = None
                other._places = {name: place for name, place in other._places.items() if place.storage != address}
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:  # memory that is not PyTorch's alone: shared, mapped from a file, or NumPy's
            self._unarmable = {*list(self._unarmable)[-len(self.digests) :], address}
            return False
        return True

    def _summary(self, module: nn.Module, weights: Mapping[str, Tensor]) -> Armed:
        # A view from the same address can be a valid new weight: a square one transposed, or a head cut short.
        reshapable = [
            tensor
            for tensor in weights.values()
            if isinstance(module, nn.Linear) or (tensor.ndim == 2 and tensor.shape[0] == tensor.shape[1])
        ]
        return Armed(
            weights=tuple(weights.values()),
            entries=tuple((i, name, weights[name], self._places[name].address) for i, name in enumerate(weights)),
            layouts=tuple((tensor, tensor.shape, tensor.stride()) for tensor in reshapable),
            absent=tuple(name for name in weight_names(module) if name not in weights),
            flat=isinstance(module, nn.LSTM),
        )
