"""Runs a model to see what its LSTMs are given. A graph does not say which axis is the batch, but this shows it."""

from leanlstm.calls.feeds import Feeds
from leanlstm.calls.sessions import Runnable
from leanlstm.calls.tapping import tapped


def oddness(session: Runnable, feeds: Feeds) -> tuple[int, int]:
    """Least for the feeds that are most like one sequence: the smallest batch, and then the most steps.

    Raises:
        ValueError: if the model cannot run on them.
    """
    with tapped(session) as calls:
        session.call(feeds)
    shapes = [call.x.shape for own in calls.values() for call in own if call.x.ndim == 3]
    return max((shape[1] for shape in shapes), default=1), -max((shape[0] for shape in shapes), default=0)
