"""Keeps the record of a search on a model, for as long as its weights are the ones that were measured.

They can change in too many ways to watch. So the record lies beside their digest, and counts only while that holds.
"""

import hashlib
import json

import torch
from torch import Tensor

from leanlstm.core.provenance import Record
from leanlstm.pytorch import compat
from leanlstm.pytorch.obstacles import PLAIN_TENSORS, dtype_name
from leanlstm.pytorch.patching.fast_modules import accelerator_of
from leanlstm.pytorch.traversal import find_modules, find_slots, modules_in

ATTRIBUTE = "_leanlstm_provenance"  # of the outermost module. It is text, which any copy or pickle keeps


def set_record(model: object, record: Record) -> None:
    attributes = vars(next(iter(find_modules(model))))
    attributes.pop(ATTRIBUTE, None)
    if record is not None:
        attributes[ATTRIBUTE] = json.dumps([weights_digest(model), record])


def record_of(model: object) -> Record:
    if not (modules := modules_in(model)) or (kept := vars(next(iter(modules))).get(ATTRIBUTE)) is None:
        return None
    digest, record = json.loads(kept)
    return record if digest == weights_digest(model) else None


def weights_digest(model: object) -> str:
    """SHA-256 of its parameters and persistent buffers, and of the forms in which the engine holds them."""
    modules, digest = find_modules(model), hashlib.sha256()
    for name, slot in sorted(find_slots(modules).items()):
        tensor = slot.tensor
        if tensor is not None and _has_values(tensor) and compat.is_persistent(slot.module, slot.key):
            dense = tensor.detach().to_dense().cpu().resolve_conj().contiguous()
            digest.update(repr((name, dtype_name(dense), tuple(dense.shape))).encode())
            digest.update(dense.reshape(-1).view(torch.uint8).numpy().data)
    for module, names in modules.items():
        if (accelerator := accelerator_of(module)) is not None and accelerator.form != "float32":
            digest.update(repr((names[0], accelerator.form)).encode())
    return digest.hexdigest()


def _has_values(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TENSORS and not (tensor.is_meta or tensor.is_quantized)
