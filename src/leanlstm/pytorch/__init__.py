"""PyTorch models in and out. Importing this package imports torch.

A module is accelerated where it stands: it keeps its weights, gains an `Accelerator` with a packed copy of
them, and has a class from `patching.fast_modules` slipped in above its stock class, whose `forward` runs that copy.
"""

from leanlstm.pytorch.inspection import inspect
from leanlstm.pytorch.patching.convert import accelerate, network_of, restore
from leanlstm.pytorch.provenance import record_of, set_record, weights_digest
from leanlstm.pytorch.storage import from_archive, to_archive
from leanlstm.pytorch.survey import may_have_its_own_cell

__all__ = [
    "accelerate",
    "from_archive",
    "inspect",
    "may_have_its_own_cell",
    "network_of",
    "record_of",
    "restore",
    "set_record",
    "to_archive",
    "weights_digest",
]
