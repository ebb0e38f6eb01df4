"""The standard shapes on which speed is measured."""

from dataclasses import dataclass

import numpy as np

from leanlstm.core import LSTM, Cell, Kind, LinearMap, Network
from leanlstm.core.arrays import Array


@dataclass(frozen=True)
class Shape:
    """A network's sizes, and those of one call to it."""

    inputs: int
    hidden: int
    layers: int
    steps: int
    batch: int
    bidirectional: bool = False

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def weights(self) -> int:
        """As an LSTM."""
        widths = self.inputs + (self.layers - 1) * self.hidden * self.directions + self.layers * self.hidden
        return LSTM.gate_count * self.hidden * widths * self.directions

    def random_network(self, rng: np.random.Generator, kind: Kind = LSTM) -> Network:
        """A network of this shape, with weights as large as PyTorch's initial ones."""

        def uniform(*shape: int) -> Array:
            return (2 * rng.random(shape, np.float32) - 1) * self.hidden**-0.5

        def cell(inputs: int, reverse: bool) -> Cell:
            gates = kind.gate_count * self.hidden
            maps = LinearMap.of(uniform(gates, inputs)), LinearMap.of(uniform(gates, self.hidden))
            bias, own_bias = uniform(gates), uniform(self.hidden) if kind.has_recurrent_bias else None
            return Cell(*maps, bias, reverse=reverse, kind=kind, recurrent_bias=own_bias)

        widths = [self.inputs] + [self.hidden * self.directions] * (self.layers - 1)
        reverses = (False, True)[: self.directions]
        return Network(tuple(tuple(cell(width, reverse) for reverse in reverses) for width in widths))


SHAPES = {
    "amp": Shape(1, 32, 1, 512, 1),  # guitar amplifier model, one audio buffer
    "vad-step": Shape(128, 128, 1, 1, 1),  # voice activity, one frame per call
    "forecast": Shape(7, 64, 2, 96, 32),  # batch of time series
    "speaker": Shape(40, 256, 3, 160, 1),  # speaker embedding
    "tagger": Shape(300, 256, 2, 40, 1, True),  # one sentence
    "ocr-batch": Shape(256, 256, 2, 64, 16, True),  # batch of text lines
    "decoder-step": Shape(640, 640, 2, 1, 1),  # RNN-T prediction network, one token per call
    "lm-medium": Shape(650, 650, 2, 35, 1),  # Zaremba et al., medium
    "lm-large": Shape(1500, 1500, 2, 35, 1),  # Zaremba et al., large: 144 MB
}
