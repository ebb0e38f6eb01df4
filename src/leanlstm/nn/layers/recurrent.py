"""The trainable layers."""

import warnings
from collections.abc import Sequence
from itertools import chain
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from leanlstm.nn.backends.operators import layers_of
from leanlstm.nn.layers.forward import PLAIN, call_as_layer, run_layers
from leanlstm.nn.layers.memory_modes import MemoryMode
from leanlstm.nn.layers.ranks import check_rank, shrunk_by
from leanlstm.pytorch import compat
from leanlstm.pytorch.factored import FactoredGRU, FactoredLSTM, is_deep, is_factored, reshape, shape_of
from leanlstm.pytorch.obstacles import kernel_obstacle, tensor_obstacle, transform_obstacle
from leanlstm.pytorch.stock import States, kind_of


class Trainable(nn.RNNBase):
    """Runs on our training kernels where they can, and keeps what its memory mode says."""

    _keeping: MemoryMode = PLAIN

    def _compute(self, input: Any, hx: Any) -> Any:
        keeping = self._keeping
        weights: list[Any] = compat.flat_weights(self)
        if kernel_obstacle(()) == "autocast" and not tensor_obstacle(weights):  # our kernels stay in float32
            with torch.autocast("cpu", enabled=False):
                return Trainable._compute(self, _in_float32(input), _in_float32(hx))
        if not keeping.is_plain and (transform := transform_obstacle()):
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                keeping.warn_once(f"memory= and skip= do not work under {transform}")
            keeping = PLAIN
        x = input.data if isinstance(input, PackedSequence) else input
        states = hx if isinstance(hx, tuple | list) else () if hx is None else (hx,)
        if is_deep(self) or not (keeping.is_plain and kernel_obstacle([x, *states, *weights])):
            return call_as_layer(self, layers_of(self, weights), input, hx, self.dropout * self.training, keeping)
        return super()._compute(input, hx)  # type: ignore[misc]

    def _run_with(self, weights: Sequence[Tensor], x: Tensor, sizes: Tensor | None, states: States) -> Sequence[Tensor]:
        """For the backward pass of an accelerated layer."""
        return run_layers(layers_of(self, weights), x, sizes, states)

    def _take_rank(self, rank: int | None) -> None:
        if rank is not None:
            rank = check_rank([self], rank)
            for name in shrunk_by(self, rank):
                reshape(self, name, rank)

    def extra_repr(self) -> str:
        return super().extra_repr() + str(self._keeping)


def _in_float32(value: Any) -> Any:
    """An input or a state, which an earlier layer may have made in half precision."""
    if isinstance(value, Tensor):
        return value.float() if value.dtype in (torch.bfloat16, torch.float16) else value
    if isinstance(value, PackedSequence):
        return value._replace(data=_in_float32(value.data))
    return tuple(map(_in_float32, value)) if isinstance(value, tuple | list) else value


class GRU(Trainable, FactoredGRU):
    """A torch.nn.GRU, with its arguments and behaviour, that trains in less memory and may be of low rank.

    >>> layer = GRU(128, 256, 2, rank=32)
    >>> y, h = layer(x)

    `rank`, `memory`, `budget` and `skip` are as for `LSTM`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *arguments: Any,
        rank: int | None = None,
        memory: str = "full",
        budget: int | None = None,
        skip: bool | float = False,
        **options: Any,
    ):
        if options.pop("gate_hidden", None) is not None:
            raise ValueError("gate_hidden makes an H-LSTM, and a GRU has no such form")
        keeping = MemoryMode(memory, budget, skip)
        super().__init__(input_size, hidden_size, *arguments, **options)
        self._keeping = keeping
        self._take_rank(rank)
        if rank is not None:
            self.reset_parameters()


class LSTM(Trainable, FactoredLSTM):
    """A torch.nn.LSTM, with its arguments and behaviour, that trains in less memory and may be of low rank.

    >>> layer = LSTM(128, 256, 2, rank=32)
    >>> y, (h, c) = layer(x)

    `load_state_dict` adopts the ranks that it finds, so make the optimiser after loading.

    Args:
        rank: every matrix that this rank makes smaller is held as two factors, such as `weight_hh_l0_up` and
            `weight_hh_l0_down`, and `weight_hh_l0` reads as their product. Without it, the state dict is PyTorch's.
        gate_hidden: makes it an H-LSTM, each of whose gates has a hidden layer this wide, with a ReLU.
            `dropout` then acts on those hidden layers too.
        memory: what is kept for the backward pass. "full" keeps the gates, and "recompute" only the state every few
            steps; both are exact. "compact" rounds what it keeps. "auto" takes the fastest that fits `budget`.
        budget: the bytes that one call may keep.
        skip: leaves out the backward pass of early steps if the gradient that reaches them is under this share of
            the one that entered the layer. True is 0.1.

    Raises:
        ValueError: if the rank makes no matrix smaller.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *arguments: Any,
        rank: int | None = None,
        gate_hidden: int | None = None,
        memory: str = "full",
        budget: int | None = None,
        skip: bool | float = False,
        **options: Any,
    ):
        keeping = MemoryMode(memory, budget, skip)
        with warnings.catch_warnings():
            if gate_hidden is not None:  # even one layer has a use for dropout then
                warnings.filterwarnings("ignore", "dropout option adds dropout after all but last")
            super().__init__(input_size, hidden_size, *arguments, **options)
        self._keeping = keeping
        if gate_hidden is not None:
            self._deepen(gate_hidden)
        self._take_rank(rank)
        if (rank, gate_hidden) != (None, None):
            self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for names in compat.names_by_cell(self) if is_deep(self) else ():
            # Through two layers, PyTorch's small weights would leave the gates next to nothing of their input.
            fan_in = sum(shape_of(self, name)[1] for name in names[:2])
            for name in names:
                if name.startswith("gate_weight"):
                    nn.init.kaiming_uniform_(getattr(self, name), nonlinearity="linear")
                elif name in names[:2] and not is_factored(self, name):
                    nn.init.uniform_(getattr(self, name), -((3 / fan_in) ** 0.5), (3 / fan_in) ** 0.5)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", gate_hidden={shape_of(self, 'gate_weight_l0')[1]}" if is_deep(self) else "")

    def _deepen(self, width: int) -> None:
        if isinstance(width, bool) or not isinstance(width, Integral) or width < 1:
            raise ValueError(f"gate_hidden must be a whole number of at least 1, or None, not {width!r}")
        old, gates = dict(compat.parameters(self)), kind_of(self).gate_count
        compat.parameters(self).clear()
        for names in compat.names_by_cell(self):
            like: Any = old[names[0]]
            suffix = names[0].removeprefix("weight_ih")
            shapes = {name: tuple(old[name].shape) for name in names}
            shapes |= {name: (gates * width, *shape[1:]) for name, shape in shapes.items() if "_hr_" not in name}
            shapes[f"gate_weight{suffix}"] = gates * self.hidden_size, width
            if self.bias:
                shapes[f"gate_bias{suffix}"] = (gates * self.hidden_size,)
            compat.parameters(self).update(
                {name: nn.Parameter(like.new_empty(shape)) for name, shape in shapes.items()}
            )
            names[:] = shapes
        compat.rebuild_flat_weights(self, list(chain(*compat.names_by_cell(self))))
