"""What a network carries from one call to the next."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from leanlstm.core.arrays import Array


class State(tuple[Array, Array]):
    """Unpacks as `(h, c)`, each float32 of shape (cells, batch, width). Its methods return new states.

    With dynamic precision it also carries the `detector`'s memory, which a bare pair starts afresh.

    A server batches its clients with them::

        y, state = engine.run(frames, State.join(client_states))
        client_states = [state.take(row) for row in range(len(client_states))]
    """

    detector: Array | None = None

    @classmethod
    def of(cls, h: Array, c: Array, detector: Array | None = None) -> "State":
        state = cls((h, c))
        if detector is not None:
            state.detector = detector
        return state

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
        h, c = (np.concatenate(halves, axis=1) for halves in zip(*pairs, strict=True))
        known = [getattr(each, "detector", None) for each in pairs]
        like = next((memory for memory in known if memory is not None), None)
        if like is None:
            return cls((h, c))
        fresh = [np.zeros(each[0].shape[:2] + like.shape[2:], np.float32) for each in pairs]
        return cls.of(
            h, c, np.concatenate([new if old is None else old for old, new in zip(known, fresh, strict=True)], 1)
        )

    def take(self, rows: ArrayLike) -> "State":
        """The state of some rows: an index, a list of them, or a boolean per row."""
        chosen = self._indices(rows)
        return State.of(*(array.take(chosen, axis=1) for array in self._arrays()))

    def reset(self, rows: ArrayLike) -> "State":
        """This state with `rows` back at zero."""
        chosen, arrays = self._indices(rows), [array.copy() for array in self._arrays()]
        for array in arrays:
            array[:, chosen] = 0
        return State.of(*arrays)

    def _arrays(self) -> list[Array]:
        return [*self] if self.detector is None else [*self, self.detector]

    def _indices(self, rows: ArrayLike) -> Array:
        wanted = np.atleast_1d(rows)
        return np.arange(self.h.shape[1])[wanted if wanted.size else wanted.astype(int)]
