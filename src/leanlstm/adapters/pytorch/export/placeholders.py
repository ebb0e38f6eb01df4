"""Fronts that leave one node in a trace for each call, which the ONNX adapter then writes in standard operators.

PyTorch's own export of a recurrent layer knows neither narrowed layers nor factors, and refuses a projection.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from leanlstm.adapters.pytorch import compat
from leanlstm.adapters.pytorch.patching.accelerator import Accelerator
from leanlstm.adapters.pytorch.patching.fast_modules import Front, fronts_with
from leanlstm.adapters.pytorch.stock import as_hx, kind_of, states_of
from leanlstm.adapters.pytorch.weights import to_array
from leanlstm.runtime.onnx_slot import DOMAIN


def _typed(value: Any, sizes: list[int | None]) -> Any:
    """The exporter needs the rank of a value to translate what follows it."""
    return value.setType(compat.float_type(sizes))


class _Network(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, accelerator: Accelerator, x: Tensor, lengths: Any, *states: Tensor) -> tuple[Tensor, ...]:
        given = [to_array(each) for each in states] or None
        y, state = accelerator.packed.run(to_array(x), given, None if lengths is None else lengths.numpy())
        return tuple(map(torch.from_numpy, (y, *state.arrays)))

    @staticmethod
    def symbolic(graph: Any, accelerator: Accelerator, *inputs: Any) -> tuple[Any, ...]:
        def absent() -> Any:
            return graph.op("prim::Constant").setType(compat.optional_tensor_type())

        given = [absent() if each is None else each for each in inputs]
        network = accelerator.packed.network
        y, *state = graph.op(f"{DOMAIN}::Network", *given, part_s=accelerator.name, outputs=1 + len(network.kind.state))
        shapes = [[cells, None, width] for cells, _, width in network.state_shapes(1)]
        return _typed(y, [None, None, network.outputs]), *map(_typed, state, shapes)


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, accelerator: Accelerator, dimensions: int, x: Tensor) -> Tensor:
        return torch.from_numpy(accelerator.packed.run(to_array(x)))

    @staticmethod
    def symbolic(graph: Any, accelerator: Accelerator, dimensions: int, x: Any) -> Any:
        y = graph.op(f"{DOMAIN}::Affine", x, part_s=accelerator.name)
        return _typed(y, [*[None] * (dimensions - 1), accelerator.packed.affine.map.outputs])


class TracedLayer(Front):
    def forward(self, input: Any, hx: Any = None) -> Any:
        if not compat.is_tracing():
            return super().forward(input, hx)
        if isinstance(input, PackedSequence):
            return self._trace_packed(input, hx)
        states = states_of(kind_of(self), hx)
        if input.dim() == 2:
            x, *states = (each.unsqueeze(1) for each in (input, *states))
            y, *last = (each.squeeze(1) for each in _Network.apply(self._leanlstm, x, None, *states))
            return y, as_hx(last)
        y, *last = _Network.apply(self._leanlstm, input.transpose(0, 1) if self.batch_first else input, None, *states)
        return y.transpose(0, 1) if self.batch_first else y, as_hx(last)

    def _trace_packed(self: Any, input: PackedSequence, hx: Any) -> Any:
        # ONNX has no packed form. The exporter cancels this padding against the model's packing, and the reverse.
        x, lengths = pad_packed_sequence(PackedSequence(input.data, input.batch_sizes))
        states = [] if hx is None else states_of(kind_of(self), self.permute_hidden(hx, input.sorted_indices))
        y, *last = _Network.apply(self._leanlstm, x, lengths.int(), *states)
        packed = pack_padded_sequence(y, lengths)
        output = PackedSequence(packed.data, packed.batch_sizes, input.sorted_indices, input.unsorted_indices)
        return output, self.permute_hidden(as_hx(last), input.unsorted_indices)


class TracedCell(Front):
    def forward(self, input: Any, hx: Any = None) -> Any:
        if not compat.is_tracing():
            return super().forward(input, hx)
        batched = input.dim() == 2
        x, *states = (each[None] if batched else each[None, None] for each in (input, *states_of(kind_of(self), hx)))
        _, *last = _Network.apply(self._leanlstm, x, None, *states)
        return as_hx([each[0] if batched else each[0, 0] for each in last])


class TracedLinear(Front):
    def forward(self, input: Any) -> Any:
        return _Affine.apply(self._leanlstm, input.dim(), input) if compat.is_tracing() else super().forward(input)


TRACED = fronts_with(TracedLayer, TracedCell, TracedLinear)
