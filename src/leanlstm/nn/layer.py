"""The trainable layer."""

import warnings
from itertools import chain
from numbers import Integral
from typing import Any

from torch import nn

from leanlstm.adapters.pytorch.factored import FactoredLSTM, is_deep, is_factored, reshape, shape_of
from leanlstm.adapters.pytorch.keeping import Keeping
from leanlstm.core import GATES
from leanlstm.nn.ranks import check_rank, shrunk_by


class LSTM(FactoredLSTM):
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
        keeping = Keeping(memory, budget, skip)
        with warnings.catch_warnings():
            if gate_hidden is not None:  # even one layer has a use for dropout then
                warnings.filterwarnings("ignore", "dropout option adds dropout after all but last")
            super().__init__(input_size, hidden_size, *arguments, **options)
        self._keeping = keeping
        if gate_hidden is not None:
            self._deepen(gate_hidden)
        if rank is not None:
            rank = check_rank([self], rank)
            for name in shrunk_by(self, rank):
                reshape(self, name, rank)
        if (rank, gate_hidden) != (None, None):
            self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for names in self._all_weights if is_deep(self) else ():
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
        old = dict(self._parameters)
        self._parameters.clear()
        for names in self._all_weights:
            like: Any = old[names[0]]
            suffix = names[0].removeprefix("weight_ih")
            shapes = {name: tuple(old[name].shape) for name in names}
            shapes |= {name: (GATES * width, *shape[1:]) for name, shape in shapes.items() if "_hr_" not in name}
            shapes[f"gate_weight{suffix}"] = GATES * self.hidden_size, width
            if self.bias:
                shapes[f"gate_bias{suffix}"] = (GATES * self.hidden_size,)
            self._parameters.update({name: nn.Parameter(like.new_empty(shape)) for name, shape in shapes.items()})
            names[:] = shapes
        self._flat_weights_names = list(chain(*self._all_weights))
        self._init_flat_weights()
