"""How work is cut into chunks and shared among threads. None of this changes a result."""

from typing import NamedTuple

from leanlstm.core import Cell, LinearMap, Network

SMALLEST_CHUNK = 32 << 10  # bytes of gates: about an L1 cache
LARGEST_CHUNK = 4 << 20
SPAN_BYTES = 2 << 20  # of one layer's outputs, kept for the next layer
SLICE_BYTES = 128 << 10  # a smaller slice of recurrent weights is done before two cores can exchange h
PRIVATE_CACHE = 512 << 10  # weights up to this size are cheap for every core to read in full
PARALLEL_WORK = 6 << 20  # in bytes of weights applied to a row; less takes about as long as waking a worker


class CellSchedule(NamedTuple):
    """The fields of the same names in native/recurrence.h."""

    chunk_rows: int
    max_slices: int
    thread_rows: int


def schedule_cell(cell: Cell) -> CellSchedule:
    # Between chunks the input and recurrent weights push each other out of the cache, so large ones want long chunks.
    # Small ones stay put, and short chunks keep the gates beside them.
    weights = sum(linear_map.nbytes for linear_map in cell.maps().values())
    chunk_bytes = min(max(weights // 2, SMALLEST_CHUNK), LARGEST_CHUNK)
    return CellSchedule(
        chunk_rows=max(16, chunk_bytes // cell.bias.nbytes),
        max_slices=max(1, (cell.gate or cell.recurrent).factors[-1].nbytes // SLICE_BYTES),
        thread_rows=2 if cell.recurrent.nbytes <= PRIVATE_CACHE else 16,
    )


def parallel_rows(maps: list[LinearMap]) -> int:
    """The fewest rows (steps x batch) for which a call through `maps` uses more than one thread."""
    return -(-PARALLEL_WORK // max(1, sum(linear_map.nbytes for linear_map in maps)))


def span_rows(network: Network) -> int:
    return max(256, SPAN_BYTES // (4 * network.outputs))
