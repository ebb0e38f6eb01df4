"""The kinds of cell: their gates, their state and their equations. Everything else asks the kind."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.core.variant import Activation, Variant

SIGMOID, TANH = Activation("sigmoid"), Activation("tanh")

Recurrent = Callable[[Array], Array]
"""Gives the recurrent sums of all gates for an h, with the recurrent bias."""


@dataclass(frozen=True, eq=False)
class Kind:
    """One way in which a cell turns its sums into its next state. native/cells has the same table and equations.

    Args:
        name: as a file has it.
        family: as users know it. The cells of one network are of one family.
        gates: in the order in which a map's outputs hold them.
        state: what it carries from step to step. The first is also its output.
        activations: those of the plain cell, in the order that a `Variant` names others.
        update: `update(variant, input_sums, recurrent, *state)` gives the next state, in float64.
        closing: the gates whose closing keeps a unit's state at zero, whatever it starts from.
        has_recurrent_bias: whether the last gate's recurrent sum has a bias that the input's cannot take over.
    """

    name: str
    family: str
    gates: tuple[str, ...]
    state: tuple[str, ...]
    activations: tuple[Activation, ...] = field(repr=False)
    update: Callable[..., tuple[Array, ...]] = field(repr=False)
    closing: tuple[str, ...] = field(default=(), repr=False)
    has_recurrent_bias: bool = field(default=False, repr=False)

    @property
    def gate_count(self) -> int:
        return len(self.gates)

    @property
    def with_article(self) -> str:
        """Its family as a message names it, such as "an LSTM". The letters are read out one by one."""
        return f"{'an' if self.family[0] in 'AEFHILMNORSX' else 'a'} {self.family}"

    def reordered(self, values: Array, source: tuple[str, ...], target: tuple[str, ...] | None = None) -> Array:
        """`values`, whose rows are the gates in the order `source`, with them in the order `target` or our own."""
        order = [source.index(gate) for gate in target or self.gates]
        return values.reshape(len(order), -1, *values.shape[1:])[order].reshape(values.shape)

    def merged_biases(self, input: Array, recurrent: Array) -> tuple[Array, Array | None]:
        """A cell's `bias` and `recurrent_bias`, from a bias for each of its two products."""
        if not self.has_recurrent_bias:
            return input + recurrent, None
        last = len(input) - len(input) // self.gate_count
        return np.concatenate([input[:last] + recurrent[:last], input[last:]]), recurrent[last:]

    def rests_at_zero(self, variant: Variant) -> bool:
        """Whether a unit with no weights keeps a state of zero, and so can stand for one that was removed."""
        sums, state = np.zeros(self.gate_count), [np.zeros(1) for _ in self.state]
        return not np.any(self.update(replace(variant, peepholes=None), sums, lambda _: sums, *state))

    def __reduce__(self) -> tuple[Any, ...]:
        return kind_named, (self.name,)


def _lstm(variant: Variant, from_input: Array, recurrent: Recurrent, h: Array, c: Array) -> tuple[Array, ...]:
    def opened(total: Array, peephole: int, seen: Array) -> Array:
        return variant.activate(0, total if variant.peepholes is None else total + variant.peepholes[peephole] * seen)

    i, f, g, o = np.split(from_input + recurrent(h), 4, axis=-1)
    admitted = opened(i, 0, c)
    c = (1 - admitted if variant.coupled else opened(f, 1, c)) * c + admitted * variant.activate(1, g)
    return opened(o, 2, c) * variant.activations[2](c), c


def _gru(variant: Variant, from_input: Array, recurrent: Recurrent, h: Array, *, reset_first: bool) -> tuple[Array]:
    (input_r, input_z, input_n), (r, z, n) = (np.split(sums, 3, axis=-1) for sums in (from_input, recurrent(h)))
    r, z = variant.activate(0, input_r + r), variant.activate(0, input_z + z)
    n = np.split(recurrent(r * h), 3, axis=-1)[2] if reset_first else r * n
    return ((1 - z) * variant.activate(1, input_n + n) + z * h,)


def _rnn(variant: Variant, from_input: Array, recurrent: Recurrent, h: Array) -> tuple[Array]:
    return (variant.activate(0, from_input + recurrent(h)),)


LSTM = Kind(
    "lstm",
    "LSTM",
    gates=("input", "forget", "candidate", "output"),
    state=("h", "c"),
    activations=(SIGMOID, TANH, TANH),
    update=_lstm,
    closing=("forget", "output"),
)
# The reset gate scales the candidate's recurrent sum, as in PyTorch and cuDNN.
GRU = Kind(
    "gru",
    "GRU",
    gates=("reset", "update", "candidate"),
    state=("h",),
    activations=(SIGMOID, TANH),
    update=partial(_gru, reset_first=False),
    closing=("update",),
    has_recurrent_bias=True,
)
# It scales h before the candidate's product: ONNX's linear_before_reset=0, and Keras's reset_after=False.
GRU_RESET_FIRST = replace(GRU, name="gru_reset_first", update=partial(_gru, reset_first=True), has_recurrent_bias=False)
RNN_TANH = Kind("rnn_tanh", "RNN", gates=("candidate",), state=("h",), activations=(TANH,), update=_rnn)
RNN_RELU = replace(RNN_TANH, name="rnn_relu", activations=(Activation("relu"),))

KINDS = {kind.name: kind for kind in (LSTM, GRU, GRU_RESET_FIRST, RNN_TANH, RNN_RELU)}


def kind_named(name: str) -> Kind:
    """Pickles name this function."""
    return KINDS[name]
