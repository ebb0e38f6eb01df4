"""Keras's ways of laying out a layer's outputs."""

import numpy as np

from leanlstm.core.arrays import Array


def repeated(y: Array, live: Array, reverse: bool) -> Array:
    """`y` with the output last computed on each step that is not `live`. Before the first, its zeros stay."""
    if reverse:
        return repeated(y[::-1], live[::-1], False)[::-1]
    latest = np.maximum.accumulate(np.where(live, np.arange(len(y))[:, None], 0), axis=0)
    return y[latest, np.arange(y.shape[1])]
