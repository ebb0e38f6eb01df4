"""`look_up(ids, table, entries, width)` gives rows of a float32 table at an address, as a tensor; see tensors.h."""

from leanlstm import _native

look_up = _native.look_up
