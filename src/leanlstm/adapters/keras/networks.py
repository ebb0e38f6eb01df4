"""Builds a network from a layer's weights and settings."""

import numpy as np

from leanlstm.adapters.keras.hdf5 import Hdf5, Place
from leanlstm.adapters.keras.layouts import Held
from leanlstm.adapters.keras.settings import CellSettings, Direction, UnsupportedError
from leanlstm.core import LSTM, Cell, LinearMap, Network


def check_is_lstm(file: Hdf5, held: Held) -> None:
    for weights in (*held.forward, *held.backward):
        shapes = [file.shape(each) for each in weights]
        if len(shapes) < 2 or len(shapes[1]) != 2 or shapes[1][1] != LSTM.gate_count * shapes[1][0]:
            raise UnsupportedError(f"it is recurrent, but its weights of shapes {shapes} are not an LSTM's")
    if held.extra:
        raise UnsupportedError(f"it has the weight {held.extra[0]!r}, which an LSTM lacks")


def is_cudnn(file: Hdf5, weights: list[Place]) -> bool:
    """CuDNN keeps two biases end to end, and that is all that shows its layout."""
    return [file.shape(each) for each in weights[2:]] == [(2 * file.shape(weights[1])[1],)]


def network_of(file: Hdf5, held: Held, directions: list[Direction]) -> Network:
    sides = [side for side in (held.forward, held.backward) if side]
    if [len(side) for side in sides] != [len(each.cells) for each in directions]:
        raise UnsupportedError("the file does not hold weights for just the cells that it has")
    if len(sides) > 1 and len(sides[0]) + len(sides[1]) > 2:
        raise UnsupportedError("it is a Bidirectional of stacked cells, whose directions meet only at the top")
    widths = [file.shape(weights[1])[0] for side in sides for weights in side]
    if len(set(widths)) > 1:
        raise UnsupportedError(
            f"its {'directions' if len(sides) > 1 else 'stacked cells'} have unequal widths, {widths}"
        )
    stacks = [
        [_cell(file, *pair, direction.go_backwards) for pair in zip(side, direction.cells, strict=True)]
        for side, direction in zip(sides, directions, strict=True)
    ]
    layers, (first, *others) = tuple(zip(*stacks, strict=True)), directions
    if others:
        return Network(layers)  # Bidirectional writes zeros, and turns its backward outputs round again
    return Network(layers, repeats_output=not first.zero_output_for_mask, processing_order=first.go_backwards)


def _cell(file: Hdf5, weights: list[Place], settings: CellSettings, reverse: bool) -> Cell:
    shapes, cudnn = [file.shape(each) for each in weights], is_cudnn(file, weights)
    units, gates = shapes[1]
    biases = (
        [(2 * gates if cudnn else gates,)] if settings.use_bias or (settings.use_bias is None and shapes[2:]) else []
    )
    if shapes[0][1:] != (gates,) or shapes[2:] != biases or settings.units not in (None, units):
        raise ValueError(f"weights of shapes {shapes} do not fit an LSTM of {settings.units or units} units")
    kernel, recurrent, *bias = map(file.floats, weights)
    # Keras's order of gates is ours. In CuDNN's layout each gate's block holds, row by row, a (units, inputs) matrix.
    maps = [
        np.concatenate([block.reshape(units, -1) for block in np.hsplit(each, LSTM.gate_count)]) if cudnn else each.T
        for each in (kernel, recurrent)
    ]
    total = bias[0].reshape(-1, gates).sum(axis=0) if bias else np.zeros(gates, np.float32)
    return Cell(LinearMap.of(maps[0]), LinearMap.of(maps[1]), total, reverse=reverse, variant=settings.variant)
