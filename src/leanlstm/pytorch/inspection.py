"""`inspect` for a PyTorch model."""

from torch import nn

from leanlstm.core import qualified
from leanlstm.inspection.layers import Entry, Inspection
from leanlstm.pytorch import compat
from leanlstm.pytorch.factored import dropout_obstacle, ranks_of, stored_names
from leanlstm.pytorch.obstacles import tensor_obstacle
from leanlstm.pytorch.patching.classes import own_class
from leanlstm.pytorch.patching.fast_modules import accelerator_of
from leanlstm.pytorch.stock import LAYERS, RECURRENT
from leanlstm.pytorch.survey import Survey, survey
from leanlstm.pytorch.traversal import find_slots
from leanlstm.pytorch.weights import effective_weights, matrix_names


def inspect(model: object) -> Inspection:
    found = survey(model)
    targets, skipped = found.targets, found.skipped
    if not any(isinstance(module, RECURRENT) for module in targets.values()):
        targets = {name: module for name, module in targets.items() if accelerator_of(module) is not None}
        alone = "linear layers are converted only beside an LSTM, a GRU or an RNN; optimize takes your own cells too"
        skipped = skipped | dict.fromkeys((name for name in found.targets if name not in targets), alone)
    entries = tuple(_entry(name, module, found) for name, module in targets.items())
    return Inspection(entries, skipped, _tensor_bytes(found))


def _entry(name: str, module: nn.Module, found: Survey) -> Entry:
    weights, accelerator = effective_weights(module), accelerator_of(module)
    kind, weight_bytes = own_class(module).__name__, sum(tensor.nbytes for tensor in weights.values())
    obstacle = tensor_obstacle(weights.values()) or dropout_obstacle(module)
    notes = [] if obstacle is None else [f"runs in PyTorch's own operators, for {obstacle}"]
    if len(found.modules[module]) > 1:
        notes.append(f"is also {', '.join(found.modules[module][1:])}")
    if isinstance(module, LAYERS) and (ranks := ranks_of(module)):
        notes.append(f"holds factors: {', '.join(f'{matrix} of rank {rank}' for matrix, rank in ranks.items())}")
    for key in (key for matrix in matrix_names(module).values() for key in stored_names(module, matrix)):
        if compat.parameters(module).get(key) is None:
            notes.append(f"{key} is computed for each call, and so compared with the packed values each time")
        elif partner := found.ties.get(qualified(name, key)):
            notes.append(f"{key} is tied to {partner}; rounding it breaks the tie, and leaves {partner} as it is")
    if accelerator is None:
        return Entry(name, kind, None, False, weight_bytes, 0, tuple(notes))

    for key, partner in accelerator.broken_ties.items():
        notes.append(f"the tie of {key} to {partner} is broken: only {key} was rewritten, and both are now stored")
    if obstacle is None:
        try:
            accelerator.refresh(module, weights)
        except (ValueError, RuntimeError) as error:
            obstacle = str(error)
            notes.append(f"cannot run: {error}")
        else:
            if unwatched := [
                key for key in accelerator.watch.unarmed if compat.parameters(module).get(key) is not None
            ]:
                notes.append(f"{', '.join(unwatched)}: compared in full at every call, as others can write the memory")
    return Entry(name, kind, accelerator.form, obstacle is None, weight_bytes, accelerator.nbytes, tuple(notes))


def _tensor_bytes(found: Survey) -> int:
    storages = {}
    for slot in find_slots(found.modules).values():
        tensor = slot.tensor
        if tensor is not None and not nn.parameter.is_lazy(tensor) and not tensor.is_meta:
            values = compat.sparse_values(tensor) if tensor.is_sparse else tensor
            storages[compat.storage_id(values)] = values.untyped_storage().nbytes()
    return sum(storages.values())
