"""Lets every trial of a model start alike: with all that it remembers put back, and with the same random draws."""

import random
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from leanlstm.pytorch import compat
from leanlstm.pytorch.obstacles import PLAIN_TENSORS
from leanlstm.pytorch.patching.convert import can_rebind
from leanlstm.pytorch.traversal import ATOMS, contents, is_open, slots_of

MEMORY_DEPTH = 8  # plain objects and containers below a module that are still taken to be its memory
LARGE_PARAMETER = 65_536  # elements; a trainable tensor this large is no state, and too slow to compare at every call
CONVERSION_KEYS = frozenset({"_leanlstm", "_leanlstm_calls", *compat.FLAT_WEIGHTS, compat.FLAT_NAMES})

_legacy_numpy: Any = np.random  # the global generator, which is what the host's own code draws from


class Record(NamedTuple):
    """One mutable thing as it was."""

    changed: Callable[[], bool]
    put_back: Callable[[], object]


class Memory:
    """All that can change inside `root`: attributes, containers, tensors, arrays and random generators.

    The parameters of the modules in `managed` are left to whoever installs parts in them.
    """

    def __init__(self, root: object, managed: Collection[nn.Module] = ()) -> None:
        self._records: list[Record] = []
        self._large: list[Record] = []
        self._seen: dict[int, object] = {}
        for module in managed:
            self._seen |= {id(each): each for each in (compat.parameters(module), *compat.parameters(module).values())}
        queue = deque([(root, 0)])
        while queue:
            value, depth = queue.popleft()
            if (
                type(value) not in (*ATOMS, *weakref.ProxyTypes)
                and id(value) not in self._seen
                and depth <= MEMORY_DEPTH
            ):
                self._seen[id(value)] = value
                queue += [(inner, 0 if isinstance(inner, nn.Module) else depth + 1) for inner in self._note(value)]

    def changes(self, *, thorough: bool = False) -> list[Record]:
        return [record for record in self._records + (self._large if thorough else []) if record.changed()]

    def recall(self, *, thorough: bool = False) -> None:
        """Puts back what has changed; in large trainable tensors, only if `thorough`."""
        for record in self.changes(thorough=thorough):
            record.put_back()

    def _note(self, value: Any) -> list[Any]:
        """Records `value` itself, and returns what it holds."""
        if isinstance(value, Tensor):
            if type(value) in PLAIN_TENSORS and value.layout is torch.strided and not value.is_meta:
                large = isinstance(value, nn.Parameter) and value.requires_grad and value.numel() >= LARGE_PARAMETER
                (self._large if large else self._records).append(_tensor_record(value))
            return []
        if record := _value_record(value):
            self._records.append(record)
        if is_open(value) and hasattr(value, "__dict__"):
            self._records.append(_dict_record(vars(value), CONVERSION_KEYS))
        if is_open(value) and slots_of(value):
            self._records.append(_slots_record(value))
        inside = [inner for _, inner in contents(value)]
        if isinstance(value, torch.jit.ScriptModule):
            return [*value.parameters(), *value.buffers()]
        if isinstance(value, nn.Module):
            inside += [compat.parameters(value), compat.buffers(value), compat.children(value)]
        return inside


def _same(now: Collection[Any], then: Collection[Any]) -> bool:
    return len(now) == len(then) and all(map(is_, now, then))


def _dict_record(mapping: dict[Any, Any], ignored: frozenset[str] = frozenset()) -> Record:
    def current() -> dict[Any, Any]:
        return {key: value for key, value in mapping.items() if key not in ignored}

    def changed() -> bool:
        now = current()
        return now.keys() != saved.keys() or any(now[key] is not value for key, value in saved.items())

    def put_back() -> None:
        for key in mapping.keys() - saved.keys() - ignored:
            del mapping[key]
        mapping.update(saved)

    saved = current()
    return Record(changed, put_back)


def _slots_record(owner: object) -> Record:
    def put_back() -> None:
        for name in slots_of(owner).keys() - saved.keys():
            object.__delattr__(owner, name)
        for name, value in saved.items():
            object.__setattr__(owner, name, value)

    saved = slots_of(owner)
    return Record(lambda: not _same(slots_of(owner).values(), saved.values()), put_back)


def _tensor_record(tensor: Tensor) -> Record:
    data, saved = tensor.data, tensor.detach().clone()
    has_nan = saved.dtype in (torch.float32, torch.float64) and bool(saved.isnan().any())

    def changed() -> bool:
        if tensor.shape != saved.shape or tensor.dtype != saved.dtype:
            return True
        return not (torch.equal(tensor, saved) or (has_nan and torch.allclose(tensor, saved, 0, 0, equal_nan=True)))

    def put_back() -> None:
        if can_rebind(tensor):
            tensor.data = data
        with torch.inference_mode(tensor.is_inference()):
            # An expanded tensor cannot be written to, and so cannot have been; NaN makes one look changed.
            if 0 not in data.stride() or not data.numel():
                data.copy_(saved)

    return Record(changed, put_back)


def _value_record(value: Any) -> Record | None:
    if isinstance(value, dict):
        return _dict_record(value)
    if isinstance(value, list | deque | set):
        items = list(value)
        fill = value.update if isinstance(value, set) else value.extend

        def refill() -> None:
            value.clear()
            fill(items)

        return Record(lambda: not _same(value, items), refill)
    if isinstance(value, np.ndarray) and value.flags.writeable:
        array = value.copy()
        return Record(lambda: value.tobytes() != array.tobytes(), lambda: np.copyto(value, array))
    if isinstance(value, torch.Generator):
        tensor = value.get_state()
        return Record(lambda: not torch.equal(value.get_state(), tensor), lambda: value.set_state(tensor))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        state = value.getstate()
        return Record(lambda: value.getstate() != state, lambda: value.setstate(state))
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator.state
        return Record(
            lambda: _plain(value.bit_generator.state) != _plain(bits),
            lambda: setattr(value.bit_generator, "state", bits),
        )
    if isinstance(value, np.random.RandomState):
        legacy = value.get_state(legacy=False)
        return Record(lambda: _plain(value.get_state(legacy=False)) != _plain(legacy), lambda: value.set_state(legacy))
    return None


def _plain(state: Any) -> Any:
    """A NumPy generator's state in a form that `==` can compare."""
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tobytes() if isinstance(state, np.ndarray) else state


def global_generators() -> list[Record]:
    """The generators of torch, NumPy and `random` as they are now."""
    generators = (torch.default_generator, _legacy_numpy.mtrand._rand, vars(random)["_inst"])
    return [record for generator in generators if (record := _value_record(generator)) is not None]


@contextmanager
def seeded(seed: int = 0, device: torch.device | None = None) -> Iterator[None]:
    """Equal draws inside, on a CUDA `device` too; outside, the caller's sequence goes on as if there had been none."""
    own = [torch.cuda.default_generators[device.index]] if device is not None and device.type == "cuda" else []
    callers = global_generators() + [record for each in own if (record := _value_record(each)) is not None]
    try:
        for generator in (torch.default_generator, *own):
            generator.manual_seed(seed)
        _legacy_numpy.seed(seed)
        random.seed(seed)
        yield
    finally:
        for record in callers:
            record.put_back()
