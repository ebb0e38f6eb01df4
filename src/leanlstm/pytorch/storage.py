"""A whole model to an archive and back.

The matrices of an accelerated module are stored once, as its part; every other parameter and buffer is stored
as it is. The archive's notes, under "torch", hold what is needed to put them together again:

    aliases      from the name of a tied tensor to the name that it is stored under
    raw          dtype and shape of each tensor whose type NumPy lacks, stored as bytes
    extra_state  by module, what `get_extra_state` returned, unless that was a tensor
    stock        parts that are stored only so that the file gives an engine; their modules were not accelerated
    ranks        by module, those of the matrices that it holds as two factors
    eval         the modules that were in eval mode
    guards       by module, the callers of its `Guard`
    broken_ties, checked    as in `Accelerator` and `Conversion`
"""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from leanlstm.core import Affine, Part, qualified
from leanlstm.core.arrays import Array
from leanlstm.core.files import Archive
from leanlstm.core.format.container import DTYPES
from leanlstm.core.provenance import NOTE, as_notes
from leanlstm.pytorch import compat
from leanlstm.pytorch.copying import copy_model
from leanlstm.pytorch.factored import Factored, matrices_of, ranks_of, reshape, stored_names
from leanlstm.pytorch.obstacles import PLAIN_TENSORS, dtype_name
from leanlstm.pytorch.patching.accelerator import Conversion
from leanlstm.pytorch.patching.classes import extend
from leanlstm.pytorch.patching.convert import (
    all_or_nothing,
    can_rebind,
    current_part,
    install,
    refresh_hooked_weights,
    uninstall,
)
from leanlstm.pytorch.patching.fast_modules import accelerator_of, stock_class
from leanlstm.pytorch.patching.guard import guard, guard_of, unguard
from leanlstm.pytorch.patching.no_ops import take_shortcuts
from leanlstm.pytorch.provenance import record_of, set_record
from leanlstm.pytorch.stock import LAYERS, RECURRENT
from leanlstm.pytorch.survey import survey
from leanlstm.pytorch.traversal import Slot, find_modules, find_slots
from leanlstm.pytorch.weights import AFFINE, dense_weights, label, matrix_names, to_array, to_tensor

T = TypeVar("T")

NAMES_IN_ERRORS = 6


def to_archive(model: object) -> Archive:
    found = survey(model)
    modules = found.by_name
    accelerators = {name: each for name, module in modules.items() if (each := accelerator_of(module)) is not None}
    stock = []
    if not any(isinstance(modules[name], RECURRENT) for name in accelerators):
        found.require_lstm()
        stock = [name for name, module in found.targets.items() if isinstance(module, RECURRENT)]
    parts = {name: current_part(modules[name], name) for name in (*accelerators, *stock)}

    tensors = {name: slot.tensor for name, slot in find_slots(found.modules).items() if slot.tensor is not None}
    held_by_parts = _held_by_parts(modules, parts, tensors, found.ties)
    first_names = {id(tensors[name]): name for name in held_by_parts}
    for name, tensor in tensors.items():
        first_names.setdefault(id(tensor), name)
    aliases = {name: first for name, tensor in tensors.items() if (first := first_names[id(tensor)]) != name}
    stored = {name: tensor for name, tensor in tensors.items() if name not in aliases and name not in held_by_parts}
    extra_state = _extra_state(modules)
    stored |= {
        qualified(name, compat.EXTRA_STATE): value for name, value in extra_state.items() if isinstance(value, Tensor)
    }

    arrays = {name: _encode(name, tensor) for name, tensor in stored.items()}
    notes = {
        "aliases": aliases,
        "raw": {name: [dtype_name(t), list(t.shape)] for name, t in stored.items() if dtype_name(t) not in DTYPES},
        "extra_state": {name: value for name, value in extra_state.items() if not isinstance(value, Tensor)},
        "stock": stock,
        "ranks": {name: ranks_of(module) for name, module in modules.items() if isinstance(module, Factored)},
        "eval": [name for name, module in modules.items() if not module.training],
        "guards": {name: sorted(own.callers) for name, module in modules.items() if (own := guard_of(module))},
        "broken_ties": {name: each.broken_ties for name, each in accelerators.items()},
        "checked": any(each.conversion.checked for each in accelerators.values()),
    }
    return Archive(parts, arrays, {"torch": notes} | as_notes(record_of(model)))


def _held_by_parts(
    modules: Mapping[str, nn.Module], parts: Mapping[str, Part], tensors: Mapping[str, Tensor], ties: Mapping[str, str]
) -> list[str]:
    """The parameters that need not be stored, since a part's dense equivalent stands for them."""
    held = []
    for name, part in parts.items():
        dense = dense_weights(modules[name], part, name)
        matrices = matrix_names(modules[name]).values()
        for key in (key for matrix in matrices for key in stored_names(modules[name], matrix)):
            tensor = tensors.get(full_name := qualified(name, key))
            is_float32 = tensor is not None and tensor.dtype is torch.float32
            if is_float32 and (full_name not in ties or np.array_equal(to_array(tensors[full_name]), dense[key])):
                held.append(full_name)
    return held


def _extra_state(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    found = {}
    for name, module in modules.items():
        if compat.is_quantized(module):
            raise TypeError(f"cannot save {label(name)}: it is quantized by PyTorch; save it with torch.save")
        if _has_extra_state(module):
            found[name] = value = module.get_extra_state()
            if not isinstance(value, Tensor) and not _survives_json(value):
                raise TypeError(f"cannot save the extra state of {label(name)}: it is neither a tensor nor plain JSON")
    return found


def _has_extra_state(module: nn.Module) -> bool:
    return (
        not isinstance(module, torch.jit.ScriptModule) and type(module).get_extra_state is not nn.Module.get_extra_state
    )


def _survives_json(value: object) -> bool:
    try:
        return json.loads(json.dumps(value, allow_nan=False)) == value
    except (TypeError, ValueError):
        return False


def _encode(name: str, tensor: Tensor) -> Array:
    if type(tensor) not in PLAIN_TENSORS or tensor.is_meta or tensor.is_quantized or tensor.layout is not torch.strided:
        raise TypeError(f"cannot save {name}: only dense tensors that hold values can be saved")
    dense = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return dense.numpy() if dtype_name(dense) in DTYPES else dense.reshape(-1).view(torch.uint8).numpy()


def _decode(array: Array, raw: tuple[str, list[int]] | None) -> Tensor:
    if raw is None:
        return to_tensor(array)
    dtype = vars(torch).get(raw[0])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"the file holds a tensor of {raw[0]}, which this version of PyTorch lacks")
    return to_tensor(array).view(dtype).reshape(raw[1]).clone()


def from_archive(
    archive: Archive, like: T, *, threads: int, inplace: bool, trainable: Callable[[Any], type | None]
) -> T:
    """`like`, or a copy of it, with every weight from `archive`.

    `trainable(stock class)` gives the class that a layer becomes if it has to hold factors, or None if it cannot.
    """
    model = like if inplace else copy_model(like)
    all_names = find_modules(model)
    modules = {names[0]: module for module, names in all_names.items()}
    notes = archive.notes.get("torch", {})
    with torch.inference_mode(False), all_or_nothing(all_names):
        _adopt_ranks(modules, notes.get("ranks", {}), trainable)
        values = {name: _decode(array, notes.get("raw", {}).get(name)) for name, array in archive.tensors.items()}
        extra_state = notes.get("extra_state", {}) | {
            name: values.pop(key) for name in modules if (key := qualified(name, compat.EXTRA_STATE)) in values
        }
        values = _values_of_parts(modules, archive.parts) | values
        values |= {name: values[first] for name, first in notes.get("aliases", {}).items() if first in values}
        _fill(find_slots(all_names), values)
        for name, module in modules.items():
            uninstall(module, refilled=True)
            refresh_hooked_weights(module)
            # A model built only to be `like` is in train mode by default, which must not switch dropout back on.
            module.training = module.training and name not in notes.get("eval", ())

        found, conversion = survey(model), Conversion(threads, bool(notes.get("checked")))
        for name, part in archive.parts.items():
            if name in notes.get("stock", ()):
                continue
            if not isinstance(part, Affine) and name in found.skipped:
                raise ValueError(f"{label(name)} in `like` cannot be accelerated: {found.skipped[name]}")
            accelerator = install(modules[name], part, name, found.ties, conversion)
            accelerator.broken_ties |= notes.get("broken_ties", {}).get(name, {})
        take_shortcuts(all_names if conversion.checked else ())
        if unknown := [name for name in extra_state if name not in modules or not _has_extra_state(modules[name])]:
            raise _mismatch("it takes no extra state at", unknown)
        for name, value in extra_state.items():
            modules[name].set_extra_state(value)
    for name, module in modules.items():
        unguard(module)
        if callers := notes.get("guards", {}).get(name):
            own = (getattr(model, each.rpartition(".")[2], None) for each in callers)  # its class may have another name
            guard(module, name, [*callers, *(getattr(each, "__qualname__", callers[0]) for each in own)])
    set_record(model, archive.notes.get(NOTE))
    return model


def _adopt_ranks(
    modules: Mapping[str, nn.Module], saved: Mapping[str, Mapping[str, int]], trainable: Callable[[Any], type | None]
) -> None:
    """Makes each layer hold as factors just those matrices that the saved one did."""
    for name, module in modules.items():
        ranks = saved.get(name, {})
        if isinstance(module, LAYERS) and ranks != ranks_of(module) and (layer := trainable(stock_class(module))):
            uninstall(module, refilled=True)
            extend(module, layer)
            for matrix in matrices_of(module):
                reshape(module, matrix, ranks.get(matrix))


def _values_of_parts(modules: Mapping[str, nn.Module], parts: Mapping[str, Part]) -> dict[str, Tensor]:
    values = {}
    for name, part in parts.items():
        module = modules.get(name)
        if module is None or stock_class(module) is None or isinstance(module, AFFINE) != isinstance(part, Affine):
            raise _mismatch(
                f"it lacks the file's {'linear layer' if isinstance(part, Affine) else part.kind.family}", [name]
            )
        for key, array in dense_weights(module, part, name).items():
            if compat.parameters(module).get(key) is not None:
                values[qualified(name, key)] = to_tensor(array)
    return values


def _fill(slots: Mapping[str, Slot], values: Mapping[str, Tensor]) -> None:
    """Gives each slot its value. Slots end up tied where their values are one object, and nowhere else."""
    needed = [
        name for name, slot in slots.items() if slot.tensor is not None and compat.is_persistent(slot.module, slot.key)
    ]
    if missing := [name for name in needed if name not in values]:
        raise _mismatch("the file has no values for", missing)
    if unexpected := [name for name in values if name not in slots]:
        raise _mismatch("it lacks the file's", unexpected)

    placed: dict[int, Tensor] = {}
    reused = set()
    for name, value in values.items():
        _, key, is_parameter = slots[name]
        old = slots[name].tensor
        # A buffer may differ in shape: it can be a cache, or a state that was carried for some batch.
        if is_parameter and old is not None and not nn.parameter.is_lazy(old) and old.shape != value.shape:
            raise _mismatch(f"the shape is {tuple(old.shape)}, and {tuple(value.shape)} in the file, for", [name])
        if id(value) not in placed:
            if (
                old is not None
                and can_rebind(old)
                and old.is_cpu
                and old.dtype == value.dtype
                and id(old) not in reused
            ):
                reused.add(id(old))
                old.data, placed[id(value)] = value, old
            elif is_parameter:
                trainable = value.is_floating_point() and (old is None or old.requires_grad)
                placed[id(value)] = nn.Parameter(value, trainable)
            else:
                placed[id(value)] = value
        slots[name].registry[key] = placed[id(value)]
    for module in {slot.module for slot in slots.values()}:
        if isinstance(module, nn.RNNBase):
            compat.rebuild_flat_weights(module)


def _mismatch(problem: str, names: list[str]) -> ValueError:
    shown = ", ".join(repr(name) if name else "at its top level" for name in names[:NAMES_IN_ERRORS])
    more = f" and {len(names) - NAMES_IN_ERRORS} more" if len(names) > NAMES_IN_ERRORS else ""
    return ValueError(f"`like` does not match the saved model: {problem} {shown}{more}")
