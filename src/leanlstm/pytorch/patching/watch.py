"""Tells, in a microsecond or two, that a module's weights are still the ones that were packed.

Version counters miss `weight.data.mul_()`, and inference tensors have none. So each weight's storage is marked:
it is made copy-on-write with no second owner. That costs no memory and moves nothing, and PyTorch clears the
mark whenever anything takes a writable pointer. A cleared mark is only a suspicion, settled by reading the values.

Another thread may write while they are read. So the mark is always set first, and shows any write that begins later.
A write that had begun already raises the version counter when it ends. Some writes never do, so after any sign of
writing the values are read at every call until they have been left alone for `SETTLING_SECONDS`.
"""

import hashlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from leanlstm.core.arrays import Array
from leanlstm.pytorch import compat
from leanlstm.pytorch.compat import is_copy_on_write
from leanlstm.pytorch.weights import AFFINE, to_array, weight_names

FALSE_ALARMS_BEFORE_COPY = 3  # a weight that keeps coming under suspicion is compared with a copy: faster than hashing
STORAGE_OWNERS = 2  # the weight itself, and the Python object through which its storage is asked
SETTLING_SECONDS = 1.0

_address: Callable[[Tensor], int] = getattr(
    Tensor, "const_data_ptr", lambda tensor: compat.storage_address(tensor) + 4 * int(tensor.storage_offset())
)

LOCK = threading.RLock()  # one for all watches, since modules can share a storage
if hasattr(os, "register_at_fork"):  # a child has only the forking thread, so no other may hold the lock
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
_watchers: "weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakSet[Watch]]" = weakref.WeakKeyDictionary()


def digest(tensor: Tensor) -> bytes:
    """Stands for the shape and the float32 values."""
    array = to_array(tensor)
    return hashlib.sha1(array.data, usedforsecurity=False).digest() + repr(array.shape).encode()


def _has_aliases(tensor: Tensor) -> bool:
    return compat.HAS_COPY_ON_WRITE and compat.storage_owners(tensor) > STORAGE_OWNERS


class Place(NamedTuple):
    """Where a weight's values lie, and how often PyTorch has counted a write to them."""

    storage: int
    address: int
    shape: torch.Size
    stride: tuple[int, ...]
    version: int | None

    @classmethod
    def of(cls, tensor: Tensor) -> "Place":
        version = None if tensor.is_inference() else compat.version(tensor)
        return cls(compat.storage_address(tensor), _address(tensor), tensor.shape, tensor.stride(), version)


@dataclass(slots=True)
class Mark:
    """It vouches for the values once it is `settled`: they were read at or after `safe_from`, and found right."""

    place: Place | None  # None once another watch has found the mark cleared
    safe_from: float
    settled: bool = False

    def stands(self, tensor: Tensor) -> bool:
        return is_copy_on_write(tensor) and Place.of(tensor) == self.place


@dataclass(frozen=True, slots=True)
class Armed:
    """All that `Watch.quiet` reads, in one value so that another thread never sees half of an update."""

    weights: tuple[Tensor, ...]
    entries: tuple[tuple[int, str, Tensor, int, int | None, tuple[int, ...]], ...]  # see the loop in `quiet`
    flat: bool  # a layer computes with a list of its own, which some hosts edit directly
    shapes: tuple[tuple[Tensor, torch.Size], ...]
    absent: tuple[str, ...]


class Watch:
    """Knows one set of weights by their digests. A copy of a watch knows the same, and arms itself on first use."""

    def __init__(self, digests: Mapping[str, bytes]) -> None:
        self.digests = dict(digests)
        self._armed: Armed | None = None
        self._marks: dict[str, Mark] = {}
        self._copies: dict[str, Array] = {}
        self._false_alarms = dict.fromkeys(digests, 0)
        self._unmarkable: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self.digests,)

    @classmethod
    def of_private(cls, module: nn.Module, weights: Mapping[str, Tensor]) -> "Watch":
        """For weights that no other thread can be writing."""
        watch = cls({name: digest(tensor) for name, tensor in weights.items()})
        with LOCK:
            watch._mark(weights, written=False)
            watch._settle(module, weights, monotonic())
        return watch

    @classmethod
    def of_changed(cls, module: nn.Module, weights: Mapping[str, Tensor]) -> tuple["Watch", dict[str, Tensor]]:
        """For weights that may still be changing. Also returns the very values that it knows."""
        watch = cls(dict.fromkeys(weights, b""))
        with LOCK:
            watch._mark(weights, written=True)
            begun, values = monotonic(), {name: tensor.detach().clone() for name, tensor in weights.items()}
            watch.digests = {name: digest(tensor) for name, tensor in values.items()}
            watch._settle(module, weights, begun)
        return watch, values

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self._copies.values())

    @property
    def unarmed(self) -> list[str]:
        """The weights that have to be read in full at each call."""
        return [name for name in self.digests if name not in self._marks]

    def quiet(self, module: Any) -> tuple[Tensor, ...] | None:
        """The module's weights if nothing can have touched them; otherwise None, and `confirm` must decide."""
        if (armed := self._armed) is None:
            return None
        parameters = compat.parameters(module)
        listed = compat.flat_weights(module) if armed.flat else armed.weights
        try:
            for index, name, tensor, address, version, stride in armed.entries:
                if not (parameters[name] is tensor is listed[index] and is_copy_on_write(tensor)):
                    return None
                if _address(tensor) != address or tensor.stride() != stride:
                    return None
                if version is not None and compat.version(tensor) != version:
                    return None
            for tensor, shape in armed.shapes:
                if tensor.shape != shape:
                    return None
            for name in armed.absent:
                if parameters[name] is not None:
                    return None
        except LookupError:
            return None
        return armed.weights

    def confirm(self, module: nn.Module, weights: Mapping[str, Tensor]) -> bool:
        """Whether `weights` hold the known values. If so, they are watched again."""
        with LOCK:
            self._armed = None
            if weights.keys() != self.digests.keys():
                return False
            # A new copy has no marks to go by, but an uncounted write needs a second tensor on the same memory.
            lost = self._mark(weights, written=bool(self._marks) or any(map(_has_aliases, weights.values())))
            begun = monotonic()
            doubtful = [name for name in weights if name not in self._marks or not self._marks[name].settled]
            if not all(self._holds(name, weights[name], alarm=name in lost) for name in doubtful):
                return False
            self._settle(module, weights, begun)
            return True

    def _holds(self, name: str, tensor: Tensor, *, alarm: bool) -> bool:
        if name in self._copies:
            return np.array_equal(to_array(tensor), self._copies[name])
        values = tensor.detach().clone()
        if digest(values) != self.digests[name]:
            return False
        self._false_alarms[name] += alarm
        if self._false_alarms[name] >= FALSE_ALARMS_BEFORE_COPY:
            self._copies[name] = to_array(values)
        return True

    def _mark(self, weights: Mapping[str, Tensor], *, written: bool) -> list[str]:
        """Renews the marks that no longer stand, and names those. `written` says that a write may be the reason."""
        # All are judged first, since weights can share a storage and one mark then serves them all.
        lost = [name for name, each in weights.items() if not (name in self._marks and self._marks[name].stands(each))]
        for name in lost:
            self._marks.pop(name, None)
        wait = SETTLING_SECONDS if lost and written and len(sys._current_frames()) > 1 else 0.0
        for name in lost:
            if self._mark_storage(weights[name]):
                self._marks[name] = Mark(Place.of(weights[name]), monotonic() + wait)
        return lost

    def _mark_storage(self, tensor: Tensor) -> bool:
        if not compat.HAS_COPY_ON_WRITE or tensor.dtype is not torch.float32 or not tensor.is_cpu:
            return False
        address, storage = compat.storage_address(tensor), tensor.untyped_storage()
        if not is_copy_on_write(tensor):
            # `numpy()` fixes a storage's size. While such an array may be alive, it can write without PyTorch knowing.
            if (not storage.resizable() and _has_aliases(tensor)) or address in self._unmarkable:
                return False
            # The cleared mark is also the evidence that other watches of this memory rely on.
            for watch in _watchers.pop(storage, ()):
                watch._distrust(address)
            try:
                compat.lazy_clone(tensor.detach())
            except RuntimeError:  # memory that is not PyTorch's alone: shared, mapped from a file, or NumPy's
                self._unmarkable = {*list(self._unmarkable)[-len(self.digests) :], address}
                return False
        _watchers.setdefault(storage, weakref.WeakSet()).add(self)
        return True

    def _distrust(self, storage: int) -> None:
        self._armed = None
        for mark in self._marks.values():
            if mark.place is not None and mark.place.storage == storage:
                mark.place, mark.settled = None, False

    def _settle(self, module: nn.Module, weights: Mapping[str, Tensor], read_from: float) -> None:
        for mark in self._marks.values():
            mark.settled |= mark.safe_from <= read_from
        places = {name: mark.place for name, mark in self._marks.items() if mark.settled and mark.place is not None}
        if all(name in places and compat.parameters(module).get(name) is weights[name] for name in weights):
            self._armed = Armed(
                weights=tuple(weights.values()),
                entries=tuple(
                    (index, name, tensor, places[name].address, places[name].version, places[name].stride)
                    for index, (name, tensor) in enumerate(weights.items())
                ),
                flat=isinstance(module, nn.RNNBase),
                # A linear layer that is cut short is still a valid one.
                shapes=tuple((weights[name], places[name].shape) for name in weights if isinstance(module, AFFINE)),
                absent=tuple(name for name in weight_names(module) if name not in weights),
            )
