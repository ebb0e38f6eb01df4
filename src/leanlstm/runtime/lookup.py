"""`look_up(ids, weight)` gives rows of a framework's float32 tensor; see native/bindings/python/tensors.h."""

from leanlstm import _native

look_up = _native.look_up
