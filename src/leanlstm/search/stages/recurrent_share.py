"""The share of the original's request that its recurrent layers take, which bounds what a search can gain."""

from typing import NamedTuple

from leanlstm.core.network import networks_in
from leanlstm.runtime import PackedNetwork
from leanlstm.search.clock import Clock
from leanlstm.search.evaluator import Evaluator
from leanlstm.search.hosts.deadline import seconds_to_pack
from leanlstm.search.judge import Trial
from leanlstm.search.sites import EXACT
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.stages.final_race import Timing
from leanlstm.search.timer import Timer

FEWEST_CALLS = 8  # a race of three makes six, and a capture comes first
AMPLE_CALLS = 200  # more would not move a share by a point


class Share(NamedTuple):
    """`with_linear` is the least that they and the converted linear layers take, where those add to the gain."""

    of_request: float
    timed: bool
    with_linear: float | None = None
    cells: str = "LSTM"  # their family, or "recurrent" for several
    whole: bool = False  # all else runs in the engine too, so the share bounds nothing


def timed_share(winner: Trial | None, timing: Timing, evaluator: Evaluator, timer: Timer, clock: Clock) -> Share:
    """A framework's own layers cannot be timed apart from their model, but the engine's can.

    So the rest of the model is what a request takes with those layers in the engine, less what they take alone.
    The faster they are there, the less noise that difference has.
    """
    host, captured = evaluator.host, evaluator.captured
    networks = networks_in(host.parts | dict({} if winner is None else winner.parts))
    seconds = min(timer.race_seconds / 3, AMPLE_CALLS * timing.before)
    clock.require(max(seconds, FEWEST_CALLS * timing.before) + 2 * seconds_to_pack(clock, networks))
    used = {name: part for name, part in networks.items() if captured[name]}
    packed = {name: PackedNetwork(part, threads=evaluator.job.threads) for name, part in used.items()}

    def alone() -> None:
        for name, network in packed.items():
            for call in captured[name]:
                network.run(call.x, lengths=call.lengths)

    whole = host.timed(evaluator.samples.request)
    calls = {"original": whole, "in the engine": whole, "alone": alone}
    found = timer.laps(calls, seconds, lambda key: {} if key == "original" else networks, rounds=9)
    rest = 1 / found.gain("in the engine", "original").ratio - 1 / found.gain("alone", "original").ratio
    return _consistent(1 - rest, winner, timing, timed=True)


def estimated_share(winner: Trial | None, timing: Timing, original: SizedModel) -> Share:
    """A lower bound: the time of their products in the engine."""
    products = original.map_seconds({name: EXACT for name, site in original.sites.items() if site.role != "output"})
    return _consistent(products / timing.before, winner, timing, timed=False)


def _consistent(share: float, winner: Trial | None, timing: Timing, *, timed: bool) -> Share:
    """The layers that were converted took at least the time that was saved."""
    share, saved = min(max(share, 0.0), 1.0), 1 - 1 / timing.gain.ratio
    if winner is None or networks_in(winner.parts).keys() == winner.parts.keys():
        return Share(max(share, saved), timed)
    return Share(share, timed, saved if saved > share else None)
