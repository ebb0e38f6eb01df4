"""Runs a map that stands alone."""

from typing import Any

import numpy as np

from leanlstm import _native
from leanlstm.core import Affine, LinearMap, Preview
from leanlstm.core.arrays import Array
from leanlstm.runtime.arguments import readable
from leanlstm.runtime.packed import Packed
from leanlstm.runtime.packing import PackedChain, PackedRows
from leanlstm.runtime.schedule import parallel_rows
from leanlstm.runtime.vectors import PackedVector


class PackedAffine(Packed):
    def __init__(self, affine: Affine, *, threads: int = 1) -> None:
        super().__init__(threads)
        self._pack(affine)

    @property
    def affine(self) -> Affine:
        """The weights, unpacked anew."""
        return self._unpack()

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

    def _pack(self, part: Affine) -> None:
        self._inputs, self._outputs = part.inputs, part.map.outputs
        self._units, places = part.units, None if part.units is None else self._arena.add(part.units.places)
        applied, self._exact = (part.map, 0) if part.preview is None else (part.preview.map, part.preview.exact)
        self._chain = PackedChain(applied.factors, self._isa, self._arena)
        self._bias = None if part.bias is None else PackedVector(part.bias, self._isa, self._arena, gates=False)
        self._matrix = PackedRows(part.map.dense(), self._isa.lanes, self._arena) if self._exact else None
        self._arena.seal()
        bias = 0 if self._bias is None else self._bias.slot.address
        matrix, stride = (0, 0) if self._matrix is None else (self._matrix.slot.address, self._matrix.stride)
        self._native = _native.Affine(
            self.isa,
            self._chain.native(),
            bias,
            self._exact,
            matrix,
            stride,
            0 if places is None else places.address,
            part.inputs,
            self._usable_threads,
            parallel_rows([applied]),
        )

    def _unpack(self) -> Affine:
        applied, bias = LinearMap(self._chain.unpack()), None if self._bias is None else self._bias.unpack()
        if self._matrix is None:
            return Affine(applied, bias, None, self._units)
        return Affine(LinearMap.of(self._matrix.unpack()), bias, Preview(applied, self._exact), self._units)
