"""Fronts that leave one node in a trace for each call, which the ONNX adapter then writes in standard operators.

PyTorch's own export of an LSTM knows neither narrowed layers nor factors, and refuses a projection.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.jit._trace import is_tracing
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from leanlstm.adapters.pytorch.accelerator import Accelerator
from leanlstm.adapters.pytorch.fronts import FastLinear, FastLSTM, FastLSTMCell, Front
from leanlstm.adapters.pytorch.weights import to_array
from leanlstm.runtime.port import DOMAIN


def _typed(value: Any, sizes: list[int | None]) -> Any:
    """The exporter needs the rank of a value to translate what follows it."""
    return value.setType(torch._C.TensorType.get().with_dtype(torch.float32).with_sizes(sizes))


class _Network(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, accelerator: Accelerator, x: Tensor, lengths: Any, h: Any, c: Any) -> tuple[Tensor, ...]:
        state = None if h is None else (to_array(h), to_array(c))
        y, state = accelerator.packed.run(to_array(x), state, None if lengths is None else lengths.numpy())
        return tuple(map(torch.from_numpy, (y, *state)))

    @staticmethod
    def symbolic(graph: Any, accelerator: Accelerator, *inputs: Any) -> tuple[Any, ...]:
        def absent() -> Any:
            return graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())

        given = [absent() if each is None else each for each in inputs]
        y, *state = graph.op(f"{DOMAIN}::Network", *given, part_s=accelerator.name, outputs=3)
        network = accelerator.packed.network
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


class TracedLSTM(FastLSTM):
    def forward(self, input: Any, hx: Any = None) -> Any:
        if not is_tracing():
            return super().forward(input, hx)
        if isinstance(input, PackedSequence):
            return self._trace_packed(input, hx)
        if input.dim() == 2:
            state = (None, None) if hx is None else (half.unsqueeze(1) for half in hx)
            y, h, c = (each.squeeze(1) for each in _Network.apply(self._leanlstm, input.unsqueeze(1), None, *state))
            return y, (h, c)
        x = input.transpose(0, 1) if self.batch_first else input
        y, h, c = _Network.apply(self._leanlstm, x, None, *(hx or (None, None)))
        return y.transpose(0, 1) if self.batch_first else y, (h, c)

    def _trace_packed(self, input: PackedSequence, hx: Any) -> Any:
        # ONNX has no packed form. The exporter cancels this padding against the model's packing, and the reverse.
        x, lengths = pad_packed_sequence(PackedSequence(input.data, input.batch_sizes))
        state = (None, None) if hx is None else self.permute_hidden(hx, input.sorted_indices)
        y, h, c = _Network.apply(self._leanlstm, x, lengths.int(), *state)
        packed = pack_padded_sequence(y, lengths)
        output = PackedSequence(packed.data, packed.batch_sizes, input.sorted_indices, input.unsorted_indices)
        return output, self.permute_hidden((h, c), input.unsorted_indices)


class TracedLSTMCell(FastLSTMCell):
    def forward(self, input: Any, hx: Any = None) -> Any:
        if not is_tracing():
            return super().forward(input, hx)
        batched = input.dim() == 2
        x, *state = (each[None] if batched else each[None, None] for each in (input, *(hx or ())))
        _, *last = _Network.apply(self._leanlstm, x, None, *(state or (None, None)))
        return tuple(half[0] if batched else half[0, 0] for half in last)


class TracedLinear(FastLinear):
    def forward(self, input: Any) -> Any:
        return _Affine.apply(self._leanlstm, input.dim(), input) if is_tracing() else super().forward(input)


TRACED: dict[Any, type[Front]] = {nn.LSTM: TracedLSTM, nn.LSTMCell: TracedLSTMCell, nn.Linear: TracedLinear}
