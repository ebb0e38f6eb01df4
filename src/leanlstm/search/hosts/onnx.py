"""An ONNX file as a search sees it: a session in which any of its recurrent nodes can be exchanged."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
from onnx import TensorProto, numpy_helper

from leanlstm.adapters.calls import KEPT_PACKED, LARGEST_EMBEDDING, Call
from leanlstm.adapters.errors import RecoveryError
from leanlstm.adapters.onnx.feeds import Feeder, leaves
from leanlstm.adapters.onnx.graphs import walk
from leanlstm.adapters.onnx.session import Session
from leanlstm.adapters.onnx.standard import restore
from leanlstm.adapters.onnx.survey import survey
from leanlstm.adapters.outputs import Outputs, named_arrays
from leanlstm.adapters.patterns import Patterns
from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.core.format.atomic import PathLike


class Results(list[Any]):
    """The outputs of one call."""


class Clip(list[list[Any]]):
    """Those of each call of a clip."""


class Untrainable:
    def __init__(self) -> None:
        self.teacher: Mapping[str, Part] = {}

    def importance(self, *_: object, **__: object) -> NoReturn:
        raise RecoveryError("an ONNX model cannot be fine-tuned, as the PyTorch model that it came from can")

    pulls = divergence = train = importance


class OnnxHost:
    """See `TorchHost` for what each member does. With `call`, samples are whatever that takes.

    With `standard`, the result is to be exported, and so `use_as_result` runs it in ONNX Runtime's own operators.
    """

    remembers, longest_stream = False, 0  # a session keeps nothing; `state` and `call` carry it

    def __init__(
        self,
        path: PathLike,
        *,
        call: Callable[[Any, Any], Any] | None = None,
        state: Mapping[str, str] | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        threads: int = 1,
        standard: bool = False,
    ) -> None:
        if call is not None and state is not None:
            raise ValueError("call= carries any state itself, so pass only one of call= and state=")
        self._survey, self._call, self._threads = survey(path, include, exclude), call, threads
        self._survey.require_lstm()
        self.parts: dict[str, Part] = dict(self._survey.networks)
        self.small_parts: dict[str, Part] = {}
        self.computed: set[str] = set()
        self.skipped = self._survey.skipped
        self._original = self._session = self.finish({})
        self._feeder = None if call is not None else Feeder(self._original, state)
        self._standard, self._converted = standard, self.finish(self.parts)
        self._packed = {name: {part: self._converted.slots[name].engine} for name, part in self.parts.items()}
        self._results = lru_cache(KEPT_PACKED)(self._result)

    def first_call(self, sample: Any) -> dict[str, list[Call]]:
        return self.capture(sample)

    def unprepared(self, parts: Mapping[str, Part]) -> dict[str, Part]:
        return {name: part for name, part in parts.items() if part not in self._packed[name]}

    def use(self, parts: Mapping[str, Part]) -> None:
        """One session serves all candidates. A node that `parts` leaves out is then exact in the engine."""
        self._session = self._converted if parts else self._original
        for name, part in (self.parts | dict(parts)).items() if parts else ():
            recent = self._packed[name]
            recent[part] = recent.pop(part) if part in recent else self._converted.pack(part)
            self._converted.slots[name].plug(recent[part])
            if len(recent) > KEPT_PACKED:
                del recent[next(iter(recent))]

    def use_as_result(self, parts: Mapping[str, Part]) -> None:
        self.use(parts)
        if parts and (self._standard or parts.keys() != self.parts.keys()):
            self._session = self._results(tuple(parts.items()))

    def output(self, sample: Any) -> Any:
        """The session's outputs; for a clip, a list of them."""
        if self._feeder is None:
            return deepcopy(self._bind(deepcopy(sample))())
        results = self._bind(sample)()
        return Clip(results) if self._feeder.state else Results(results[0])

    def arrays(self, value: Any) -> Outputs:
        if self._feeder is not None and isinstance(value, Clip | Results):
            return self._feeder.judged(value if isinstance(value, Clip) else [value])
        return named_arrays(leaves(value))

    def streaming(self) -> AbstractContextManager[None]:
        return nullcontext()

    def evaluate(self, function: Callable[[Any], Any]) -> Any:
        return function(self._session)

    def capture(self, sample: Any) -> dict[str, list[Call]]:
        earlier = self._session
        if earlier is not self._converted:
            self.use(self.parts)
        for port in self._converted.slots.values():
            port.tap()
        try:
            self.output(sample)
        finally:
            calls = {name: [Call(*each) for each in port.untap()] for name, port in self._converted.slots.items()}
            self._session = earlier
        return calls

    def timed(self, sample: Any) -> Callable[[], object]:
        return self._bind(self.keep(sample) if self._feeder is None else sample)

    def embeddings(self) -> list[Array]:
        nodes = [placed for placed in walk(self._survey.model.graph) if placed.is_standard("Gather")]
        tables = [table for each in nodes if isinstance(table := each.scope.get(each.node.input[0]), TensorProto)]
        fitting = [each for each in tables if each.data_type == TensorProto.FLOAT and len(each.dims) == 2]
        return [numpy_helper.to_array(each) for each in fitting if np.prod(each.dims) <= LARGEST_EMBEDDING]

    def check_sample(self, sample: Any, label: str) -> None:
        try:
            if self._feeder is not None:
                self._feeder.calls(sample)
        except ValueError as error:
            raise ValueError(f"{label} does not fit the model: {error}") from None

    def keep(self, value: Any) -> Any:
        return deepcopy(value)

    def size(self, sample: Any) -> int:
        return sum(np.size(leaf) for _, leaf in leaves(sample))

    def threads(self) -> AbstractContextManager[None]:
        return nullcontext()

    def finish(self, parts: Mapping[str, Part]) -> Session:
        return self._survey.session(parts, self._threads)

    def trainer(
        self, inputs: list[Any], train: Iterable[Any] | None, loss: object, seed: int, *, scored: bool
    ) -> Untrainable:
        return Untrainable()

    def _result(self, parts: tuple[tuple[str, Part], ...]) -> Session:
        session = self.finish(dict(parts))
        return restore(session) if self._standard else session

    def _bind(self, sample: Any) -> Callable[[], Any]:
        """A call of whichever session is in use when it is made."""
        call: Any = self._call if self._feeder is None else self._feeder.run
        given = sample if self._feeder is None else self._feeder.calls(sample)
        return lambda: call(self._session, given)
