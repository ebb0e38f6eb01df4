"""Dynamic precision's detector (Silfa et al., 2020): it watches each cell value, and says where 8 bits are needed.

Its memory is float32 (..., FIELDS, units padded to whole tiles), and all zeros at the start. The functions here are the
reference for native/cells/detector.h.
"""

import math
from dataclasses import dataclass

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.core.cells import LSTM

TILE = 16  # units that are read at one precision. It changes results, so it belongs to the format and not to a CPU
FIELDS = 6
PHASE, COUNT, LOW, HIGH, STEPS, WIDE_STEPS = range(FIELDS)
PROFILE, STABLE, PEAK = range(3)
LONGEST = 1 << 24  # the steps that float32 can count


@dataclass(frozen=True)
class Detector:
    """A unit is profiled for its range, and is then stable while within it and at a peak while outside.

    Args:
        margin: how far outside the range a peak begins, as a share of that range.
        profile_steps: the length of a profile.
        stable_steps, peak_steps: after this long in one of those phases, the unit is profiled again.
        peaks: how many of a tile's 16 units must be at a peak for it to be read at 8 bits.
        forced: a control for experiments: tiles are drawn at random, this share of them at 4 bits.
        gate: a fixed choice in place of all that: this gate is read at 8 bits, and the others at 4.
    """

    margin: float = 0.1
    profile_steps: int = 4
    stable_steps: int = 8
    peak_steps: int = 16
    peaks: int = 6
    forced: float | None = None
    gate: int | None = None

    def __post_init__(self) -> None:
        limits = {"profile_steps": LONGEST, "stable_steps": LONGEST, "peak_steps": LONGEST, "peaks": TILE}
        for name, most in limits.items():
            if type(value := getattr(self, name)) is not int or not 1 <= value <= most:
                raise ValueError(f"a detector's {name} must be a whole number from 1 to {most}, not {value!r}")
        if type(self.margin) not in (int, float) or not 0 <= self.margin < math.inf:
            raise ValueError(f"a detector's margin must be a finite number of at least 0, not {self.margin!r}")
        if self.forced is not None and (type(self.forced) not in (int, float) or not 0 <= self.forced <= 1):
            raise ValueError(f"a detector's forced share must lie from 0 to 1, not {self.forced!r}")
        if self.gate is not None and (type(self.gate) is not int or not 0 <= self.gate < LSTM.gate_count):
            raise ValueError(f"a detector's gate must be a whole number from 0 to 3, not {self.gate!r}")

    @property
    def threshold(self) -> int:
        """A tile whose 16-bit draw is below this stays at 4 bits; -1 unless the share is forced."""
        return -1 if self.forced is None else round(self.forced * 2**16)


def memory_shape(cells: int, batch: int, units: int) -> tuple[int, int, int, int]:
    return cells, batch, FIELDS, units + -units % TILE


def wide_outputs(detector: Detector, memory: Array, units: int) -> Array:
    """For each row of `memory` and each output of the factor, whether it is read at 8 bits in the next step."""
    if detector.gate is None:
        return np.tile(wide_units(detector, memory, units), LSTM.gate_count)
    return np.arange(LSTM.gate_count).repeat(units) == detector.gate


def wide_units(detector: Detector, memory: Array, units: int) -> Array:
    """For each row of `memory` and each unit, whether its tile is read at 8 bits in the next step."""
    firsts = np.arange(0, units, TILE)
    if detector.forced is None:
        peaks = np.add.reduceat(memory[:, PHASE, :units] == PEAK, firsts, axis=1, dtype=int)
        wide = peaks * TILE >= detector.peaks * np.minimum(TILE, units - firsts)
    else:
        mixed = memory[:, STEPS, firsts].astype(np.uint32) * np.uint32(0x9E3779B9) + firsts.astype(np.uint32)
        mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B)
        wide = ((mixed ^ mixed >> 13) * np.uint32(0xC2B2AE35)) >> 16 >= detector.threshold
    return wide.repeat(TILE, axis=1)[:, :units]


def watch(detector: Detector, memory: Array, c: Array) -> Array:
    """The memory after a step that ended with the cell values `c`."""
    if detector.gate is not None:
        return memory
    units, c = c.shape[1], c.astype(np.float32)
    phase, count, low, high, steps, wide_steps = memory[..., :units].swapaxes(0, 1)
    profiling = phase == PROFILE
    low = np.where(profiling & ((count == 0) | (c < low)), c, low)
    high = np.where(profiling & ((count == 0) | (c > high)), c, high)
    room = (high - low) * np.float32(detector.margin)
    then = np.where(profiling, PROFILE, np.where((c < low - room) | (c > high + room), PEAK, STABLE))
    count = np.where(then == phase, count + 1, 0)
    over = count >= np.choose(then, [detector.profile_steps, detector.stable_steps, detector.peak_steps])
    phase, count = np.where(over, np.where(profiling, STABLE, PROFILE), then), np.where(over, 0, count)
    after = memory.copy()
    after[..., :units] = np.stack(
        [phase, count, low, high, steps + 1, wide_steps + wide_units(detector, memory, units)], 1
    )
    return after


def share_at_four_bits(memory: Array) -> float:
    """Of the units and steps that this memory has seen. That of a cell with a fixed gate has seen none."""
    wide, steps = (memory[..., field, :].sum(dtype=np.float64) for field in (WIDE_STEPS, STEPS))
    return 1 - float(wide / steps if steps else 1 / LSTM.gate_count)
