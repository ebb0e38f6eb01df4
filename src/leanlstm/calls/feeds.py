"""Samples as a session is fed them: single calls, or whole clips through which a state is carried."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from leanlstm.calls.outputs import Outputs, named_arrays
from leanlstm.calls.sessions import Runnable
from leanlstm.core.arrays import Array

Feeds = dict[str, Array]

NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}


class Input(NamedTuple):
    """A size is None where the graph leaves it open. The shape of a scalar is empty, and so is an unknown one."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]

    def checked(self, value: object) -> Array:
        """A copy in the input's type, if it is of that kind."""
        array = np.asarray(value)
        if not np.can_cast(array.dtype, self.dtype, "same_kind"):
            raise ValueError(f"{self.name} must be {self.dtype}, not {array.dtype}")
        with np.errstate(over="ignore"):
            cast = array.astype(self.dtype, order="C")
        if cast.dtype.kind == "f" and (np.isinf(cast) != np.isinf(array)).any():
            raise ValueError(f"{self.name} holds numbers that do not fit {self.dtype}")
        if cast.dtype.kind in "iu" and not np.array_equal(cast, array):
            raise ValueError(f"{self.name} holds numbers that do not fit {self.dtype}")
        fits = all(size in (None, found) for size, found in zip(self.shape, cast.shape, strict=False))
        if self.shape and not (fits and cast.ndim == len(self.shape)):
            raise ValueError(f"{self.name} must have shape {self.shown_shape}, not {cast.shape}")
        return cast

    @property
    def shown_shape(self) -> str:
        return f"({', '.join('any' if size is None else str(size) for size in self.shape)})"


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All that lies inside lists, tuples and dicts, with the way to it."""
    if isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(inner, f"{path}[{key!r}]")
    else:
        yield path, value


def inputs_of(session: Runnable) -> dict[str, Input]:
    found = {}
    for each in session.get_inputs():
        kind = each.type.removeprefix("tensor(").removesuffix(")")
        if NUMPY_NAMES.get(kind, kind) not in np.sctypeDict:
            raise ValueError(f"the input {each.name} is a {each.type}, for which there can be no samples")
        shape = tuple(size if isinstance(size, int) else None for size in each.shape)
        found[each.name] = Input(each.name, np.dtype(NUMPY_NAMES.get(kind, kind)), shape)
    return found


class Feeder:
    """`state` pairs outputs with the inputs that they feed in the next call. With it, a sample is a clip.

    Attributes:
        inputs: those that a sample must give. A state is optional, and starts as zeros.
        judged_outputs: the places of those that count. The state does only through the others, if there are any.
    """

    def __init__(
        self, session: Runnable, state: Mapping[str, str] | None = None, *, takes_any_length: bool = False
    ) -> None:
        """With `takes_any_length`, a whole sequence is a clip of one call."""
        if state is not None and not isinstance(state, Mapping):
            raise TypeError(f"state= must be a dict from output names to input names, not {type(state).__name__}")
        self._all, self._outputs = inputs_of(session), [each.name for each in session.get_outputs()]
        self.state, self._symbols = dict(state or {}), {each.name: each.shape for each in session.get_inputs()}
        for output, name in self.state.items():
            if output not in self._outputs or name not in self._all:
                raise ValueError(
                    f"the state must pair an output with an input, and {output!r} with {name!r} does not; "
                    f"the outputs are {', '.join(self._outputs)}, and the inputs are {', '.join(self._all)}"
                )
        if len(set(self.state.values())) < len(self.state):
            raise ValueError("the state pairs two outputs with one input")
        self.inputs = {name: each for name, each in self._all.items() if name not in self.state.values()}
        self._takes_any_length = takes_any_length
        self._carried = [(self._outputs.index(output), name) for output, name in self.state.items()]
        plain = [at for at, name in enumerate(self._outputs) if name not in self.state]
        self.judged_outputs = plain or list(range(len(self._outputs)))

    def calls(self, sample: Any) -> list[Feeds]:
        """Checked copies. A clip is a list of calls, or one whose arrays have a further first axis for the calls."""
        if not self.state:
            return [self._checked(self._named(sample))]
        given = list(map(self._named, sample)) if isinstance(sample, list) else self._split(self._named(sample))
        if not given:
            raise ValueError("the clip has no calls")
        calls = [self._checked(feeds) for feeds in given]
        for name in self.state.values():
            if name not in calls[0]:  # that of later calls is the model's own
                sizes = [self._size(each, name, calls[0]) for each in self._symbols[name]]
                calls[0][name] = np.zeros(sizes, self._all[name].dtype)
        return calls

    def is_clip(self, sample: Any) -> bool:
        """Whether it is given as several calls, and not as one."""
        return bool(self.state and (isinstance(sample, list) or self._stacked(self._named(sample))))

    def run(self, session: Runnable, calls: Sequence[Feeds]) -> list[list[Any]]:
        """The outputs of each call."""
        results: list[list[Any]] = []
        for feeds in calls:
            carried = {name: results[-1][index] for index, name in self._carried} if results else {}
            results.append(session.call(feeds | carried))
        return results

    def judged(self, results: Sequence[Sequence[Any]]) -> Outputs:
        """Each output over the whole clip."""
        pieces = defaultdict(list)
        for at in self.judged_outputs:
            for outputs in results:
                for name, array in named_arrays(leaves(outputs[at], self._outputs[at])).items():
                    pieces[name].append(array.ravel())
        return {name: np.concatenate(arrays) for name, arrays in pieces.items()}

    def _named(self, sample: Any) -> dict[str, Any]:
        if isinstance(sample, Mapping):
            return dict(sample)
        values = sample if isinstance(sample, tuple) else (sample,)
        if len(values) != len(self.inputs) or isinstance(sample, str):
            raise ValueError(f"it must be a dict with the inputs {', '.join(self.inputs)}, not {type(sample).__name__}")
        return dict(zip(self.inputs, values, strict=True))

    def _checked(self, feeds: dict[str, Any]) -> Feeds:
        if unknown := [name for name in feeds if name not in self._all]:
            raise ValueError(f"the model has no input {unknown[0]!r}; its inputs are {', '.join(self._all)}")
        if missing := [name for name in self.inputs if name not in feeds]:
            raise ValueError(
                f"it lacks the input {missing[0]}; if that is a state, pair it with the output that feeds it"
            )
        return {name: self._all[name].checked(value) for name, value in feeds.items()}

    def _stacked(self, clip: dict[str, Any]) -> dict[str, Any]:
        return {n: v for n, v in clip.items() if n in self._all and np.ndim(v) == len(self._all[n].shape) + 1}

    def _split(self, clip: dict[str, Any]) -> list[dict[str, Any]]:
        stacked = self._stacked(clip)
        if not stacked and self._takes_any_length:
            return [clip]
        if len(lengths := {len(values) for values in stacked.values()}) != 1:
            raise ValueError(
                "with a state, a sample is a whole clip: a list of calls, "
                "or arrays that have one further first axis, of one length, for the calls"
            )
        return [clip | {name: values[call] for name, values in stacked.items()} for call in range(lengths.pop())]

    def _size(self, symbol: int | str | None, state: str, feeds: Feeds) -> int:
        """An open size of a state is its batch: the size of that name among the feeds, or else 1 if one of them is.

        The state that a Model adds spreads one row over any batch.
        """
        if isinstance(symbol, int):
            return symbol
        pairs = [pair for name in self.inputs for pair in zip(self._symbols[name], feeds[name].shape, strict=False)]
        named = {size for each, size in pairs if each == symbol and symbol}
        if len(found := named or {1 if self._takes_any_length else size for _, size in pairs} & {1}) != 1:
            raise ValueError(
                f"the size of the state {state} does not follow from the other inputs; give it in the first call"
            )
        return found.pop()
