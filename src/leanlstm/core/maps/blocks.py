"""How a matrix is cut into the blocks that pruning keeps or drops whole."""

import numpy as np

from leanlstm.core.arrays import Array

# One AVX-512 vector of int8. The shape decides which weights are dropped, so it belongs to the format and not to a CPU.
BLOCK_OUTPUTS, BLOCK_INPUTS = 16, 4


def grid_shape(shape: tuple[int, ...], gates: int) -> tuple[int, int]:
    """The rows and columns of blocks. The rows start afresh at each of the `gates`, which may be 0."""
    sections = gates or 1
    if shape[0] % sections:
        raise ValueError(f"{shape[0]} outputs are not {gates} gates of one width")
    return sections * -(-shape[0] // sections // BLOCK_OUTPUTS), -(-shape[1] // BLOCK_INPUTS)


def padded_rows(array: Array, gates: int) -> Array:
    """(outputs, ...) as (rows of blocks, 16, ...), padded with zeros."""
    rows, _ = grid_shape((len(array), 1), gates)
    sections = array.reshape(gates or 1, -1, *array.shape[1:])
    padded = np.zeros((len(sections), rows // len(sections) * BLOCK_OUTPUTS, *array.shape[1:]), array.dtype)
    padded[:, : sections.shape[1]] = sections
    return padded.reshape(rows, BLOCK_OUTPUTS, *array.shape[1:])


def unpadded_rows(padded: Array, outputs: int, gates: int) -> Array:
    sections = padded.reshape(gates or 1, -1, *padded.shape[2:])
    return sections[:, : outputs // len(sections)].reshape(outputs, *padded.shape[2:])


def as_blocks(matrix: Array, gates: int) -> Array:
    """(outputs, inputs) as (rows, columns, 16, 4), padded with zeros."""
    rows = padded_rows(np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % BLOCK_INPUTS))), gates)
    return rows.reshape(len(rows), BLOCK_OUTPUTS, -1, BLOCK_INPUTS).swapaxes(1, 2)


def from_blocks(blocks: Array, shape: tuple[int, ...], gates: int) -> Array:
    rows = blocks.swapaxes(1, 2).reshape(len(blocks), BLOCK_OUTPUTS, -1)
    return unpadded_rows(rows, shape[0], gates)[:, : shape[1]]


def block_sums(matrix: Array, gates: int) -> Array:
    return as_blocks(matrix, gates).sum(axis=(2, 3))


def per_weight(grid: Array, shape: tuple[int, ...], gates: int) -> Array:
    """A value for each block, as one for each of its weights."""
    return from_blocks(
        np.broadcast_to(grid[:, :, None, None], (*grid.shape, BLOCK_OUTPUTS, BLOCK_INPUTS)), shape, gates
    )
