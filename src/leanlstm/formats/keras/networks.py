"""Builds a network from a layer's weights and settings."""

import re

import numpy as np

from leanlstm.core import Cell, LinearMap, Network
from leanlstm.core.cells import GRU_RESET_FIRST
from leanlstm.formats.keras.hdf5 import Hdf5, Place
from leanlstm.formats.keras.kinds import GATE_ORDERS, is_cudnn, kind_of, shapes_of, stored_kind
from leanlstm.formats.keras.layouts import Held
from leanlstm.formats.keras.settings import CellSettings, Direction, UnsupportedError


def check_weights(file: Hdf5, held: Held) -> None:
    kinds = [stored_kind(shapes_of(file, weights)) for weights in (*held.forward, *held.backward)]
    if len(families := sorted({kind.family for kind in kinds})) > 1:
        raise UnsupportedError(f"it mixes cells of different kinds, {' and '.join(families)}")
    if held.extra:
        raise UnsupportedError(f"it has the weight {held.extra[0]!r}, which {kinds[0].with_article} lacks")
    classes = {re.sub(r"_\d+$", "", first[-3]) for first, *_ in held.forward if first[-4:-3] == ("cells",)}
    if len(classes) > 1:
        raise UnsupportedError("its stacked cells are of different classes, whose order the weights do not show")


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
    shapes = shapes_of(file, weights)
    kind, cudnn, (units, gates) = kind_of(shapes, settings), is_cudnn(shapes), shapes[1]
    biases = [(2 * gates,) if cudnn else (2, gates) if kind.has_recurrent_bias else (gates,)]
    has_bias = settings.use_bias or (settings.use_bias is None and shapes[2:])
    fits = shapes[0][1:] == (gates,) and shapes[2:] == (biases if has_bias else [])
    if not fits or settings.units not in (None, units) or (cudnn and kind is GRU_RESET_FIRST):
        raise ValueError(
            f"weights of shapes {shapes} do not fit {kind.with_article} of {settings.units or units} units"
        )
    kernel, recurrent, *stored = map(file.floats, weights)
    # In CuDNN's layout each gate's block holds, row by row, a (units, inputs) matrix.
    maps = [
        np.concatenate([block.reshape(units, -1) for block in np.hsplit(each, kind.gate_count)]) if cudnn else each.T
        for each in (kernel, recurrent)
    ]
    order = GATE_ORDERS.get(kind.family, kind.gates)
    from_input, from_state = (LinearMap.of(kind.reordered(each, order)) for each in maps)
    pair = stored[0].reshape(-1, gates) if stored else np.zeros((2, gates), np.float32)
    first, *second = (kind.reordered(each, order) for each in pair)
    bias, recurrent_bias = kind.merged_biases(first, second[0]) if second else (first, None)
    variant = settings.variant(kind)
    return Cell(
        from_input, from_state, bias, reverse=reverse, variant=variant, kind=kind, recurrent_bias=recurrent_bias
    )
