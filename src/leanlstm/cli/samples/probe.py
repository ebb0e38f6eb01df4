"""Runs a model to see what its LSTMs are given. A graph does not say which axis is the batch, but this shows it."""

from collections.abc import Callable

from leanlstm.adapters.onnx import Session
from leanlstm.adapters.onnx.feeds import Feeds
from leanlstm.core.arrays import Array
from leanlstm.runtime import PackedNetwork


def lstm_calls(session: Session, run: Callable[[], object]) -> list[tuple[PackedNetwork, Array, Array | None]]:
    """The engine, x and the lengths of each call of an LSTM during `run`."""
    for port in session.slots.values():
        port.tap()
    try:
        run()
    finally:
        calls = [(port.engine, x, lengths) for port in session.slots.values() for x, _, lengths in port.untap()]
    return calls


def oddness(session: Session, feeds: Feeds) -> tuple[int, int]:
    """Least for the feeds that are most like one sequence: the smallest batch, and then the most steps.

    Raises:
        ValueError: if the model cannot run on them.
    """
    shapes = [x.shape for _, x, _ in lstm_calls(session, lambda: session.call(feeds))]
    return max((shape[1] for shape in shapes), default=1), -max((shape[0] for shape in shapes), default=0)
