"""Runs a map that stands alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from leanlstm import _native
from leanlstm.core import Affine
from leanlstm.core.arrays import Array
from leanlstm.runtime.arguments import readable
from leanlstm.runtime.packed import Packed

FEW_OUTPUTS = 8


class PackedAffine(Packed):
    @property
    def affine(self) -> Affine:
        """The weights, unpacked anew."""
        return self._unpack()

    @property
    def groups(self) -> int:
        return self._native.groups

    def run(self, x: Array) -> Array:
        """(..., inputs) to (..., outputs), in float32."""
        x = readable(x, "x", None, self._inputs)
        y = np.empty((*x.shape[:-1], self._outputs), np.float32)
        if x.ndim > 3:
            accepted = self._native.run(np.ascontiguousarray(x).reshape(-1, self._inputs), y.reshape(-1, self._outputs))
        else:
            accepted = self._native.run(x, y)
        assert accepted
        return y

    def run_tensor(self, x: Any) -> Any | None:
        """`run` for a framework's tensor, at less cost; None if it cannot be read directly or does not fit."""
        return self._native.run_tensor(x)


def exact_share(window: Any, sizes: Sequence[int], channels: int, outputs: int, groups: int = 1) -> float:
    """Of a plain product's time, which a convolution takes in float32. `sizes` are those of its result.

    It is less by Winograd's method, and for few outputs, whose windows are then not copied.
    """
    if outputs < FEW_OUTPUTS * groups:
        return 0.5
    axes = np.reshape(window, (-1, 3))
    is_square = groups == 1 and axes[:, :2].tolist() == [[3, 1]] * 2
    return _native.winograd_share(sizes, axes[:, 2].tolist(), channels, outputs) if is_square else 1.0
