"""Puts parts into a model's modules, and takes them out again."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from leanlstm.compress import check_rank, rewrite_part
from leanlstm.core import Network, Part, Recipe, qualified
from leanlstm.core.patterns import Patterns
from leanlstm.pytorch import compat
from leanlstm.pytorch.copying import copy_model
from leanlstm.pytorch.factored import Factored, hold, is_deep, ranks_of
from leanlstm.pytorch.obstacles import dtype_name
from leanlstm.pytorch.patching.accelerator import Accelerator, Conversion
from leanlstm.pytorch.patching.classes import Slipped, own_class, retract, slip_in
from leanlstm.pytorch.patching.compiled import enrol
from leanlstm.pytorch.patching.dropped_layers import remove_spare_layers
from leanlstm.pytorch.patching.fast_modules import FAST_CLASSES, accelerator_of, stock_class
from leanlstm.pytorch.patching.guard import unguard
from leanlstm.pytorch.provenance import set_record
from leanlstm.pytorch.stock import RECURRENT
from leanlstm.pytorch.survey import survey
from leanlstm.pytorch.traversal import find_modules
from leanlstm.pytorch.weights import (
    differing_weights,
    effective_weights,
    follow_ranks,
    hooked_weights,
    label,
    read_part,
    to_tensor,
)

T = TypeVar("T")


class Snapshot:
    """A module's class, attributes and tensors, by reference. That is enough: nothing here writes into a tensor."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._class, self._attributes = module, type(module), dict(vars(module))
        registries: tuple[Any, ...] = compat.parameters(module), compat.buffers(module)
        self._registries = [(registry, list(registry.items())) for registry in registries]
        tensors = [tensor for _, items in self._registries for _, tensor in items if tensor is not None]
        self._data = [(tensor, tensor.data) for tensor in tensors if can_rebind(tensor)]
        self._listed = list(compat.flat_weights(module)) if isinstance(module, nn.RNNBase) else []

    def put_back(self) -> None:
        module = self._module
        object.__setattr__(module, "__class__", self._class)
        vars(module).clear()
        vars(module).update(self._attributes)
        for registry, items in self._registries:
            if isinstance(registry, dict):
                registry.clear()
            for key, tensor in items:
                registry[key] = tensor
        for tensor, data in self._data:
            tensor.data = data
        if isinstance(module, nn.RNNBase):
            compat.flat_weights(module)[:] = self._listed


@contextmanager
def all_or_nothing(modules: Iterable[nn.Module]) -> Iterator[None]:
    snapshots = [Snapshot(module) for module in modules]
    try:
        yield
    except BaseException:
        for snapshot in snapshots:
            snapshot.put_back()
        raise


def can_rebind(tensor: Tensor) -> bool:
    """Whether `tensor.data = ...` can give it the values of an ordinary tensor."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta and not tensor.is_inference()


def set_parameter(module: nn.Module, key: str, value: Tensor, *, separate: bool) -> None:
    """Unless `separate`, the parameter stays the same object, as optimisers need. Its old memory is never written."""
    old = compat.parameters(module)[key]
    if old is not None and can_rebind(old) and not separate:
        old.data = value
        return
    with torch.inference_mode(False):
        setattr(module, key, nn.Parameter(value, old is not None and old.requires_grad))


def refresh_hooked_weights(module: nn.Module) -> None:
    """Sets what PyTorch's pruning and norm hooks would at the next call, for code that reads a weight sooner."""
    with torch.inference_mode(False), torch.no_grad():
        for key, value in hooked_weights(module).items():
            setattr(module, key, value)


def write_weights(module: nn.Module, part: Part, name: str, ties: Mapping[str, str]) -> dict[str, str]:
    """Makes the module's weights read as the dense equivalent of `part`. Returns the ties that this broke."""
    follow_ranks(module, part)
    weights, broken = effective_weights(module), {}
    for key, array in differing_weights(module, part, weights, name).items():
        source = _source_of(module, key)
        if source is None:
            continue
        with torch.inference_mode(False):
            value = to_tensor(array).to(weights[key].device, weights[key].dtype)
        partner = ties.get(qualified(name, source))
        set_parameter(module, source, value, separate=partner is not None)
        if partner is not None:
            broken[source] = partner
    refresh_hooked_weights(module)
    return broken


def _source_of(module: nn.Module, key: str) -> str | None:
    """The parameter to write for a weight. There is none for one that is computed, by a norm for example."""
    pruned = [f"{key}_orig"] if f"{key}_mask" in compat.buffers(module) else []
    return next(
        (name for name in (f"{key}_raw", key, *pruned) if compat.parameters(module).get(name) is not None), None
    )


def install(module: nn.Module, part: Part, name: str, ties: Mapping[str, str], conversion: Conversion) -> Accelerator:
    """Makes `module` compute with `part`."""
    earlier, stock = accelerator_of(module), stock_class(module)
    assert stock is not None
    broken = write_weights(module, part, name, ties)
    accelerator = Accelerator(module, part, name, conversion)
    accelerator.broken_ties = broken if earlier is None else earlier.broken_ties | broken
    slip_in(module, FAST_CLASSES[stock])
    vars(module)["_leanlstm"] = accelerator
    enrol(module)
    return accelerator


def uninstall(module: nn.Module, *, refilled: bool = False) -> None:
    """Layers that were dropped go for good, unless the module is being `refilled` with other weights."""
    if not refilled:
        remove_spare_layers(module)
    if isinstance(module, Slipped):
        slip_in(module, None)
    vars(module).pop("_leanlstm", None)


def current_part(module: nn.Module, name: str) -> Part:
    """What the module computes with: its rewritten maps if it is accelerated, or else its weights."""
    accelerator = accelerator_of(module)
    return read_part(module, effective_weights(module), name) if accelerator is None else accelerator.part(module)


def network_of(module: object) -> Network:
    """The network of one recurrent layer or cell, accelerated or not."""
    if not isinstance(module, RECURRENT):
        raise TypeError(
            f"expected a torch.nn.LSTM, GRU or RNN, one of their cells, or a Network, not {type(module).__name__}. "
            "For a model that holds one, pass that layer or use leanlstm.accelerate"
        )
    if (reason := survey(module).skipped.get("")) is not None:
        raise ValueError(f"this {own_class(module).__name__} cannot become an engine: {reason}")
    for key, tensor in effective_weights(module).items():
        if tensor.dtype is not torch.float32:
            raise TypeError(f"{key} is {dtype_name(tensor)}, and an engine computes in float32; call float() first")
    network = current_part(module, "")
    assert isinstance(network, Network)
    return network


def accelerate(
    model: T, recipe: Recipe | None, *, threads: int, include: Patterns, exclude: Patterns, inplace: bool
) -> T:
    target = model if inplace else copy_model(model)
    found = survey(target, include, exclude)
    found.require_lstm()
    conversion = Conversion(threads)
    parts = {name: current_part(module, name) for name, module in found.targets.items()}
    if recipe is not None:
        check_rank(parts.values(), recipe)
    with all_or_nothing(found.targets.values()):
        for name, module in found.targets.items():
            part, earlier = parts[name], accelerator_of(module)
            if recipe is not None:
                part = rewrite_part(part, recipe, name)
            elif earlier is not None:
                conversion.checked |= earlier.conversion.checked
            install(module, part, name, found.ties, conversion)
    return target


def restore(model: T, *, inplace: bool) -> T:
    target = model if inplace else copy_model(model)
    # The weights read as the dense equivalents already; ones that were edited since are the user's, and stay.
    modules = find_modules(target)
    if deep := [names[0] for module, names in modules.items() if is_deep(module)]:
        raise ValueError(
            f"{label(deep[0])} is an H-LSTM, which has no stock equivalent; leanlstm.nn.convert runs it in PyTorch"
        )
    with all_or_nothing(module for module in modules if stock_class(module) or isinstance(module, Slipped)):
        for module in modules:
            uninstall(module)
            if isinstance(module, Factored):
                for matrix in ranks_of(module):
                    hold(module, matrix, [getattr(module, matrix)])
                retract(module)
                vars(module).pop("_keeping", None)
    for module in modules:
        unguard(module)
    set_record(target, None)
    return target
