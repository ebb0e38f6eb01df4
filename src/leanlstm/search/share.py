"""The share of the original's request that its LSTM layers take, which bounds what a search can gain from them."""

from typing import NamedTuple

from leanlstm.core import Network
from leanlstm.machine import race
from leanlstm.runtime import PackedNetwork
from leanlstm.search.judge import Trial
from leanlstm.search.sites import EXACT
from leanlstm.search.workshop import Workshop

FEWEST_CALLS = 8  # a race of three makes six, and a capture comes first
AMPLE_CALLS = 200  # more would not move a share by a point


class Share(NamedTuple):
    of_request: float
    timed: bool


def lstm_share(shop: Workshop, winner: Trial | None, before: float, after: float) -> Share:
    """`before` and `after` are the seconds of a request in the original and in the result."""
    clock = shop.clock
    seconds = min(shop.race_seconds / 4, AMPLE_CALLS * before)
    timed = clock.total - clock.elapsed > max(seconds, FEWEST_CALLS * before) + clock.longest("packing", "packing")
    share = _timed(shop, seconds) if timed else _estimated(shop, winner, before, after)
    return Share(min(max(share, 0.0), 1.0), timed)


def _timed(shop: Workshop, seconds: float) -> float:
    """A framework's own layers cannot be timed apart from their model, but the engine's can.

    So the rest of the model is what a request takes with its LSTMs in the engine, less what those take alone.
    """
    host, request = shop.host, shop.samples.request
    networks = {name: part for name, part in host.parts.items() if isinstance(part, Network)}
    host.use({})
    captured = host.capture(request)
    packed = {name: PackedNetwork(part, threads=shop.job.threads) for name, part in networks.items() if captured[name]}

    def alone() -> None:
        for name, network in packed.items():
            for call in captured[name]:
                network.run(call.x, lengths=call.lengths)

    with host.threads():
        whole = host.timed(request)
        times = race(
            {"original": whole, "in the engine": whole, "alone": alone},
            seconds=seconds,
            prepare=lambda key: host.use({} if key == "original" else networks),
            summary=min,  # a difference of two times would double the noise of a busy machine
        )
    return 1 - (times["in the engine"] - times["alone"]) / times["original"]


def _estimated(shop: Workshop, winner: Trial | None, before: float, after: float) -> float:
    """The larger of two lower bounds: the LSTMs' products in the engine, and the gain that no linear layer explains."""
    basis = shop.original
    linear = {name: EXACT for name, site in basis.sites.items() if site.role == "output"}
    products = basis.map_seconds(basis.exact) - basis.map_seconds(linear)
    saved = 0.0 if winner is None else before - after - basis.map_seconds(linear)
    return max(products, saved) / before
