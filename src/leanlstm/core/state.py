"""What a network carries from one call to the next."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from leanlstm.core.arrays import Array


class State(tuple[Array, Array]):
    """Unpacks as `(h, c)`, each float32 of shape (cells, batch, width). Its methods return new states.

    A server batches its clients with them::

        y, state = engine.run(frames, State.join(client_states))
        client_states = [state.take(row) for row in range(len(client_states))]
    """

    __slots__ = ()

    @property
    def h(self) -> Array:
        return self[0]

    @property
    def c(self) -> Array:
        return self[1]

    @classmethod
    def join(cls, states: Iterable[tuple[Array, Array]]) -> "State":
        """One state with the rows of all `states`, in order."""
        pairs = list(states)
        if not pairs:
            raise ValueError("there are no states to join")
        return cls((np.concatenate([h for h, _ in pairs], axis=1), np.concatenate([c for _, c in pairs], axis=1)))

    def take(self, rows: ArrayLike) -> "State":
        """The state of some rows: an index, a list of them, or a boolean per row."""
        chosen = self._indices(rows)
        return State((self.h.take(chosen, axis=1), self.c.take(chosen, axis=1)))

    def reset(self, rows: ArrayLike) -> "State":
        """This state with `rows` back at zero."""
        chosen, h, c = self._indices(rows), self.h.copy(), self.c.copy()
        h[:, chosen] = c[:, chosen] = 0
        return State((h, c))

    def _indices(self, rows: ArrayLike) -> Array:
        wanted = np.atleast_1d(rows)
        return np.arange(self.h.shape[1])[wanted if wanted.size else wanted.astype(int)]
