"""A whole model as users call it, and its streams."""

from collections.abc import Iterable, Mapping
from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np

from leanlstm import _native
from leanlstm.core.arrays import Array
from leanlstm.core.files import Archive, digest_of
from leanlstm.core.provenance import Record
from leanlstm.core.text import escaped
from leanlstm.graph import Graph, Port
from leanlstm.runtime.graph import PackedGraph
from leanlstm.runtime.model_file import checked_state, to_archive

MOST_AXES = 8
DIGEST = "model_digest"


class PackedModel:
    """Immutable, so threads may share it and a copy is itself.

    Attributes:
        inputs, outputs: each with its `name`, `dtype` and `shape`, in which None is an open size.
        state: the input that each state output feeds in a stream's next call.
    """

    def __init__(
        self, engine: PackedGraph, state: Mapping[str, str] | None = None, threads: int = 1, record: Record = None
    ) -> None:
        self._engine, self._run, self.threads, self._record = engine, engine.run, threads, record
        self.inputs, self.outputs = engine.inputs, engine.outputs
        self._names = tuple(port.name for port in self.inputs)
        self.state = checked_state(state, self.inputs, self.outputs)
        self._carried = tuple(port for port in self.inputs if port.name in self.state.values())
        self._fed = tuple(name for name in self._names if name not in self.state.values())

    @classmethod
    def _from_engine(cls, engine: PackedGraph, state: Mapping[str, str] | None, threads: int) -> Self:
        model = cls.__new__(cls)
        PackedModel.__init__(model, engine, state, threads)
        return model

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """Takes the inputs by position or by name, and returns the one output or a tuple of them."""
        outputs = self._outputs(feeds_of(self._names, arrays, named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def stream(self, /, **state: Any) -> "ModelStream":
        """A new stream, which carries the state from call to call. That starts as given here, or as zeros."""
        return ModelStream(self, state)

    def step(self, streams: Iterable["ModelStream"], /, *arrays: Any, **named: Any) -> Any:
        """One call of each of these streams, which is much faster than calling each. An error changes no state.

        The outputs have a new first axis, with a row for each stream. So has each input, unless it goes to all.
        """
        feeds, step, streams = feeds_of(self._fed, arrays, named), self._carrier.step, tuple(streams)
        outputs = step(streams, feeds) or step(streams, self._converted(feeds, self._fed))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @property
    def graph(self) -> Graph:
        """The operators and the weights, unpacked anew."""
        return self._engine.graph

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(repr(port.name) for port in ports) for ports in (self.inputs, self.outputs))
        return escaped(f"<{type(self).__name__}: {inputs} -> {outputs}; {len(self._engine.parts)} layer(s)>")

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __getstate__(self) -> tuple[Any, ...]:
        return *self.graph.describe(), self._engine.parts, self.state, self.threads, self._record

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        PackedModel.__init__(self, PackedGraph(*state[:3]), *state[3:])

    @cached_property
    def _carrier(self) -> Any:
        if not self.state:
            raise ValueError(
                "this model has no state to carry; pair outputs with inputs, as in state={'hn': 'h'}, or use 'auto'"
            )
        feeding = {self.state.get(port.name): at for at, port in enumerate(self.outputs)}
        return _native.Carrier(self._engine._model, [feeding.get(name, -1) for name in self._names])

    @cached_property
    def _digest(self) -> str:
        """The checksum of its file."""
        return digest_of(self._archive())

    def _archive(self) -> Archive:
        return to_archive(self.graph, self.state, self._record)

    def _checked_state(self, given: Mapping[str, Any]) -> dict[str, Array]:
        ports, given = {port.name: port for port in self._carried}, dict(given)
        if DIGEST not in ports and DIGEST in given and np.asarray(given.pop(DIGEST)).tobytes().hex() != self._digest:
            raise ValueError(f"that state is of another model; if it does fit this one, leave out its {DIGEST!r}")
        if unknown := [name for name in given if name not in ports]:
            raise TypeError(f"the model has no state {unknown[0]!r}; its states are {list(ports)}")
        return {name: converted(value, ports[name]) for name, value in given.items()}

    def _outputs(self, feeds: dict[str, Any]) -> list[Array]:
        return self._run(feeds) or self._run(self._converted(feeds, self._names)) or []

    def _converted(self, feeds: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Array]:
        if carried := [name for name in feeds if name in self._names and name not in names]:
            raise TypeError(f"the stream carries {carried[0]!r} itself; give its first value to model.stream")
        if unknown := [name for name in feeds if name not in names]:
            raise TypeError(f"the model has no input {unknown[0]!r}; its inputs are {list(self._names)}")
        if missing := [name for name in names if name not in feeds]:
            raise TypeError(f"the call lacks the input {missing[0]!r}; the inputs are {list(self._names)}")
        return {port.name: converted(feeds[port.name], port) for port in self.inputs if port.name in names}


class ModelStream(_native.Stream):
    """Owns the state of one sequence of calls. Use it from one thread at a time."""

    __slots__ = ("_first", "_model")

    def __init__(self, model: PackedModel, first: Mapping[str, Any]) -> None:
        super().__init__(model._carrier)
        self._model, self._first = model, model._checked_state(first) if first else None
        if unknown := [port.name for port in model._carried if port.shape is None and port.name not in first]:
            raise ValueError(f"the shape of the state {unknown[0]!r} is unknown; give its first value to model.stream")
        if first:
            self.reset()

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """Takes the inputs and gives the outputs that are not state, or else the state. An error changes nothing."""
        feeds = feeds_of(self._model._fed, arrays, named)
        outputs = self._run(feeds) or self._run(self._model._converted(feeds, self._model._fed))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @property
    def state(self) -> dict[str, Array]:
        """A copy, by the names of the inputs, with the model's digest. `model.stream(**state)` goes on from it."""
        return self._arrays() | {DIGEST: np.frombuffer(bytes.fromhex(self._model._digest), np.uint8).copy()}

    def reset(self) -> None:
        """Back to the state that it began with."""
        self._start(self._first or {})

    def copy(self) -> Self:
        """A stream that goes on from here by itself."""
        return copy(self)

    def __getstate__(self) -> dict[str, Any]:
        return {"_model": self._model, "_first": self._first, "_state": self._arrays()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(state["_model"]._carrier)
        self._model, self._first = state["_model"], state["_first"]
        self._start({name: np.array(each, order="C") for name, each in state["_state"].items()})


def feeds_of(names: tuple[str, ...], arrays: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    if len(arrays) == 1 and names and not named:  # the usual call, whose whole time may be a few microseconds
        return {names[0]: arrays[0]}
    if len(arrays) > len(names):
        raise TypeError(f"the call has {len(arrays)} arrays, for the inputs {list(names)}")
    feeds = dict(zip(names, arrays))  # noqa: B905, as the keyword would add a fifth to a short call
    if named and (twice := [name for name in named if name in feeds]):
        raise TypeError(f"the input {twice[0]!r} is given twice")
    return feeds | named if named else feeds


def converted(value: Any, port: Port) -> Array:
    """A copy in the input's type. Floats may be rounded to float32, but no other value may change."""
    array = np.asarray(value)
    if array.dtype.kind not in {"float32": "fiu", "bool": "b"}.get(port.dtype, "iu"):
        raise TypeError(f"{port.name!r} must be {port.dtype}, not {array.dtype}")
    if array.ndim > MOST_AXES:
        raise ValueError(f"{port.name!r} has {array.ndim} axes, and the limit is {MOST_AXES}")
    with np.errstate(over="ignore"):
        cast = array.astype(port.dtype, order="C")
    if not np.array_equal(*(map(np.isinf, (cast, array)) if array.dtype.kind == "f" else (cast, array))):
        raise ValueError(f"{port.name!r} holds numbers that do not fit {port.dtype}")
    return cast
