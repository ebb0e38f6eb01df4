"""A whole model as users call it, and its streams."""

from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.core.text import escaped
from leanlstm.graph import Graph, Port
from leanlstm.runtime.graph import PackedGraph

MOST_AXES = 8


class PackedModel:
    """Immutable, so threads may share it and a copy is itself.

    Attributes:
        inputs, outputs: each with its `name`, `dtype` and `shape`, in which None is an open size.
        state: the input that each state output feeds in a stream's next call.
    """

    def __init__(self, engine: PackedGraph, state: Mapping[str, str] | None = None, threads: int = 1) -> None:
        self._engine, self._run, self.threads = engine, engine.run, threads
        self.inputs, self.outputs = engine.inputs, engine.outputs
        self._names = tuple(port.name for port in self.inputs)
        self.state = checked_state(state, self.inputs, self.outputs)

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
        if not self.state:
            raise ValueError("this model has no state to carry; pair outputs with inputs, as in state={'hn': 'h'}")
        return ModelStream(self, state)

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
        return *self.graph.describe(), self._engine.parts, self.state, self.threads

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        PackedModel.__init__(self, PackedGraph(*state[:3]), *state[3:])

    def _outputs(self, feeds: dict[str, Any]) -> list[Array]:
        outputs = self._run(feeds)
        if outputs is None:
            if unknown := [name for name in feeds if name not in self._names]:
                raise TypeError(f"the model has no input {unknown[0]!r}; its inputs are {list(self._names)}")
            if missing := [name for name in self._names if name not in feeds]:
                raise TypeError(f"the call lacks the input {missing[0]!r}; the inputs are {list(self._names)}")
            outputs = self._run({port.name: converted(feeds[port.name], port) for port in self.inputs})
            assert outputs is not None
        return outputs


class ModelStream:
    """Owns the state of one sequence of calls. Use it from one thread at a time."""

    _state: dict[str, Array]

    def __init__(self, model: PackedModel, first: Mapping[str, Any]) -> None:
        ports = {port.name: port for port in model.inputs if port.name in model.state.values()}
        if unknown := [name for name in first if name not in ports]:
            raise TypeError(f"the model has no state {unknown[0]!r}; its states are {list(ports)}")
        self._model = model
        self._first = {n: converted(first[n], port) if n in first else _zeros(port) for n, port in ports.items()}
        self._names = tuple(port.name for port in model.inputs if port.name not in ports)
        names = [port.name for port in model.outputs]
        self._carried = [(names.index(output), name) for output, name in model.state.items()]
        self._shown = [at for at, name in enumerate(names) if name not in model.state]
        self.reset()

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """Takes the inputs and gives the outputs that are not state, or else the state. An error changes nothing."""
        feeds = feeds_of(self._names, arrays, named)
        if named and (given := [name for name in self._state if name in named]):
            raise TypeError(f"the stream carries {given[0]!r} itself; give its first value to model.stream")
        feeds.update(self._state)
        outputs = self._model._outputs(feeds)
        self._state = {name: outputs[at] for at, name in self._carried}
        shown = [outputs[at] for at in self._shown] or [each.copy() for each in outputs]
        return shown[0] if len(shown) == 1 else tuple(shown)

    @property
    def state(self) -> dict[str, Array]:
        """A copy, by the names of the inputs. `model.stream(**state)` goes on from it."""
        return {name: each.copy() for name, each in self._state.items()}

    def reset(self) -> None:
        """Back to the state that it began with."""
        self._state = self._first

    def copy(self) -> Self:
        """A stream that goes on from here by itself."""
        return copy(self)  # no array of a state is ever written to


def feeds_of(names: tuple[str, ...], arrays: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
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


def checked_state(state: object, inputs: tuple[Port, ...], outputs: tuple[Port, ...]) -> dict[str, str]:
    if state is not None and not isinstance(state, Mapping):
        raise TypeError(f"state= must be a dict from output names to input names, not {type(state).__name__}")
    taken, given = ({port.name: port.dtype for port in ports} for ports in (inputs, outputs))
    pairs = dict(state or {})
    for output, name in pairs.items():
        if output not in given or name not in taken or given[output] != taken[name]:
            raise ValueError(
                f"the state must pair an output with an input of its type, and {output!r} with {name!r} does not; "
                f"the outputs are {list(given)}, and the inputs are {list(taken)}"
            )
    if len(set(pairs.values())) < len(pairs):
        raise ValueError("the state pairs two outputs with one input")
    return pairs


def _zeros(port: Port) -> Array:
    """An open size is taken for the batch, of one row."""
    if port.shape is None:
        raise ValueError(f"the shape of the state {port.name!r} is unknown; give its first value to model.stream")
    return np.zeros([1 if size is None else size for size in port.shape], port.dtype)
