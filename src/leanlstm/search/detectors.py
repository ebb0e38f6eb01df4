"""Calibrates dynamic precision's detector for one cell, by running the candidates on the inputs that it had."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from leanlstm.calls.call import Call
from leanlstm.core import LSTM, Cell, Dynamic, LinearMap, Network
from leanlstm.core.arrays import Array
from leanlstm.core.maps.detector import Detector, share_at_four_bits
from leanlstm.runtime import PackedNetwork

LEAST_SHARE = 0.62  # at 4 bits; with less, it would save too few bytes to pay for the detector
# Stable and peak steps. Short ones do best: a tile that stays at 4 bits repeats its error, which the cell adds up.
PERIODS = ((1, 1), (1, 2), (1, 4), (4, 1), (4, 2), (4, 4))
MARGINS, PROFILE_STEPS, PEAKS = (0.0, 0.5, 2.0), 2, (3, 6, 9)
REGULAR = Detector(0.0, 1, 1, 1)  # every third step is wide, wherever the cell moves at all
FIXED_GATES = tuple(Detector(gate=gate) for gate in range(LSTM.gate_count))
MOST_WORK = 4e10  # multiply-adds for all candidates together, about a second's worth


class Tried(NamedTuple):
    detector: Detector
    share: float
    error: float


def with_detector(linear_map: LinearMap, detector: Detector) -> LinearMap:
    *earlier, last = linear_map.factors
    assert isinstance(last, Dynamic)
    return replace(linear_map, factors=(*earlier, replace(last, detector=detector)))


def calibrate_detector(cell: Cell, call: Call) -> Tried:
    """`cell` has a dynamic recurrent map. The detector whose outputs are closest to those of 8 bits throughout."""

    def run(detector: Detector) -> tuple[Array, float]:
        tried = replace(cell, recurrent=with_detector(cell.recurrent, detector))
        y, state = PackedNetwork(Network(((tried,),))).run(call.x, None, call.lengths)
        assert state.detector is not None
        return y, share_at_four_bits(state.detector)

    def attempt(detector: Detector) -> Tried:
        y, share = run(detector)
        return Tried(detector, share, float(np.linalg.norm(y - expected) / (np.linalg.norm(expected) or 1)))

    def merit(tried: Tried) -> tuple[float, float]:
        return max(LEAST_SHARE - tried.share, 0), tried.error

    expected, _ = run(Detector(forced=0.0))
    candidates = [Detector(m, PROFILE_STEPS, *period, peaks) for m, period, peaks in product(MARGINS, PERIODS, PEAKS)]
    # Packing costs about as much as a few hundred rows.
    work = (call.x.shape[0] * call.x.shape[1] + 500) * sum(each.multiply_adds for each in cell.maps().values())
    affordable = np.random.default_rng(0).permutation(len(candidates))[: max(2, int(MOST_WORK / work))]
    return min(map(attempt, [REGULAR, *FIXED_GATES, *(candidates[index] for index in affordable)]), key=merit)
