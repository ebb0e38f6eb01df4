"""Records what reaches a module's stock `forward`: after its hooks, and after whatever a subclass does first."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from leanlstm.calls.answers import Answers
from leanlstm.calls.call import Call
from leanlstm.core.arrays import Array
from leanlstm.pytorch.convolutions import geometry_of, windows_of
from leanlstm.pytorch.patching.fast_modules import FastModule, mixins_with, temporary_mixins
from leanlstm.pytorch.samples import floating_tensors
from leanlstm.pytorch.stock import kind_of, states_of
from leanlstm.pytorch.weights import to_array
from leanlstm.runtime.affine import exact_share

RECORDS = "_leanlstm_calls"


def _state(module: nn.Module, hx: Any, cells: int, rows: int) -> tuple[Array, ...] | None:
    return tuple(to_array(each).reshape(cells, rows, -1) for each in states_of(kind_of(module), hx)) or None


def _layer_call(module: Any, input: Tensor | PackedSequence, hx: Any) -> Call:
    lengths = None
    if isinstance(input, PackedSequence):
        x, counts = pad_packed_sequence(input)
        lengths = counts.clone().numpy()
    elif input.ndim == 2:
        x = input[:, None]
    else:
        x = input.transpose(0, 1) if module.batch_first else input
    return Call(to_array(x), _state(module, hx, module.num_layers * (1 + module.bidirectional), x.shape[1]), lengths)


# Each records after the call, which has then checked the arguments and, being stock or ours, has not changed them.


class TappedLayer(FastModule):
    def forward(self, input: Any, hx: Any = None) -> Any:
        output = super().forward(input, hx)
        if input.data.numel():
            vars(self)[RECORDS].append(_layer_call(self, input, hx))
        return output


class TappedCell(FastModule):
    def forward(self, input: Any, hx: Any = None) -> Any:
        output = super().forward(input, hx)
        if input.numel():
            x = to_array(input).reshape(1, -1, input.shape[-1])
            vars(self)[RECORDS].append(Call(x, _state(self, hx, 1, x.shape[1])))
        return output


class TappedLinear(FastModule):
    def forward(self, input: Any) -> Any:
        output = super().forward(input)
        if input.numel():
            vars(self)[RECORDS].append(Call(to_array(input).reshape(-1, input.shape[-1])))
        return output


class TappedConvolution(FastModule):
    def forward(self: Any, input: Any) -> Any:
        output = super().forward(input)
        if input.numel():
            x, window = to_array(windows_of(self, input)), geometry_of(self)[0]
            share = exact_share(window, x.shape[-3:-1], self.in_channels, self.out_channels)
            vars(self)[RECORDS].append(Call(x.reshape(-1, x.shape[-1]), exact_share=share))
        return output


TAPS = mixins_with(TappedLayer, TappedCell, TappedLinear, TappedConvolution)


@contextmanager
def tapped(modules: Mapping[str, nn.Module]) -> Iterator[dict[str, list[Call]]]:
    """Gives each module's calls by its name. Inside, the modules compute just as they did before."""
    calls: dict[str, list[Call]] = {name: [] for name in modules}
    with temporary_mixins(TAPS, RECORDS, {module: calls[name] for name, module in modules.items()}):
        yield calls


@contextmanager
def recording_outputs(model: object) -> Iterator[list[Array]]:
    """Collects evenly spaced rows of the floating-point outputs of each call of `model`, and does not change it."""
    answers = Answers(to_array)

    def note(module: nn.Module, _: object, output: object) -> None:
        for tensor in floating_tensors(output) if module is model else ():
            answers.add(tensor)

    with nn.modules.module.register_module_forward_hook(note):
        yield answers
