"""What a network carries from one call to the next."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from leanlstm.core.arrays import Array

StateLike: TypeAlias = Sequence[Array | None] | Array
"""(h, c); or, for a kind of cell without a c, h with or without a tuple around it."""


class State(tuple[Array, Any]):
    """Unpacks as `(h, c)`, each float32 of shape (cells, batch, width). Its methods return new states.

    Only an LSTM has a c. For other cells it is None, and a bare h will do wherever a state is taken.

    With dynamic precision it also carries the `detector`'s memory, which a bare pair starts afresh.

    A server batches its clients with them::

        y, state = engine.run(frames, State.join(client_states))
        client_states = [state.take(row) for row in range(len(client_states))]
    """

    detector: Array | None = None

    @classmethod
    def of(cls, h: Array, c: Array | None = None, detector: Array | None = None) -> "State":
        state = cls((h, c))
        if detector is not None:
            state.detector = detector
        return state

    @property
    def h(self) -> Array:
        return self[0]

    @property
    def c(self) -> Any:
        return self[1]

    @property
    def arrays(self) -> tuple[Array, ...]:
        """h, and c if there is one."""
        return self[:1] if self[1] is None else self[:]

    @classmethod
    def join(cls, states: Iterable[StateLike]) -> "State":
        """One state with the rows of all `states`, in order."""
        given = list(states)
        if not given:
            raise ValueError("there are no states to join")
        arrays = [[each] if isinstance(each, np.ndarray) else [a for a in each if a is not None] for each in given]
        if len(set(map(len, arrays))) > 1:
            raise ValueError("a state with a c cannot be joined with one that has none")
        joined = cls.of(*(np.concatenate(halves, axis=1) for halves in zip(*arrays, strict=True)))
        known = [getattr(each, "detector", None) for each in given]
        if (like := next((memory for memory in known if memory is not None), None)) is not None:
            fresh = [np.zeros(each[0].shape[:2] + like.shape[2:], np.float32) for each in arrays]
            pairs = zip(known, fresh, strict=True)
            joined.detector = np.concatenate([new if old is None else old for old, new in pairs], 1)
        return joined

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
        return [*self.arrays] if self.detector is None else [*self, self.detector]

    def _indices(self, rows: ArrayLike) -> Array:
        wanted = np.atleast_1d(rows)
        return np.arange(self.h.shape[1])[wanted if wanted.size else wanted.astype(int)]
