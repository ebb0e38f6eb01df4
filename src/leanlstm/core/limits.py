"""Keeps a small model file from asking for much memory or time. See docs/file-format.md."""

from collections.abc import Mapping
from typing import Any

from leanlstm.core.arrays import Array
from leanlstm.core.blocks import BLOCK_INPUTS, BLOCK_OUTPUTS

FREE_BYTES, MOST_GROWTH = 1 << 30, 200  # int4 at a density of 1% grows about 150-fold
ENTRY_BYTES = 1024  # what every value of the manifest counts for, since each takes time to build
MOST_WIDTH = 1 << 20


def check_growth(entries: Any, arrays: Mapping[str, Array]) -> None:
    """Goes by the manifest alone, before anything is built. What is malformed it leaves for the builder to name."""
    stored = sum(array.nbytes for array in arrays.values())
    room, waiting = FREE_BYTES + MOST_GROWTH * stored, [entries]
    while waiting and room >= 0:
        entry = waiting.pop()
        if isinstance(entry, str) and entry in arrays:
            room -= arrays[entry].nbytes
        elif isinstance(entry, dict | list):
            room -= ENTRY_BYTES * len(entry) + _unstored_bytes(entry, arrays)
            waiting += entry.values() if isinstance(entry, dict) else entry
    if room < 0:
        raise ValueError(
            f"its {stored:,} bytes of weights would unfold to more than {FREE_BYTES >> 30} GiB and {MOST_GROWTH} "
            "times their size, which is the limit"
        )


def _unstored_bytes(entry: object, arrays: Mapping[str, Array]) -> int:
    """The zeros of a sparse factor, and the results of a table."""
    match entry:
        case {"width": int(width)} if width > MOST_WIDTH:
            raise ValueError(f"it has a layer of {width:,} units, and the limit is {MOST_WIDTH:,}")
        case {"kept": str(bits)} if bits in arrays:
            return 8 * arrays[bits].nbytes * BLOCK_OUTPUTS * BLOCK_INPUTS * 4
        case {"table": str(table), "bias": str(bias)} if table in arrays and bias in arrays:
            return sum(arrays[table].shape[:1]) * arrays[bias].nbytes
    return 0
