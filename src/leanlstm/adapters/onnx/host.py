"""An ONNX file as a search sees it: a session in which any of its LSTM nodes can be exchanged."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any, NoReturn

import numpy as np
from onnx import TensorProto, numpy_helper

from leanlstm.adapters.calls import LARGEST_EMBEDDING, Call
from leanlstm.adapters.errors import RecoveryError
from leanlstm.adapters.onnx.feeds import Feeder
from leanlstm.adapters.onnx.graphs import walk
from leanlstm.adapters.onnx.session import Session
from leanlstm.adapters.onnx.survey import survey
from leanlstm.adapters.patterns import Patterns
from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.core.atomic import PathLike


class Untrainable:
    def __init__(self) -> None:
        self.teacher: Mapping[str, Part] = {}

    def importance(self, *_: object, **__: object) -> NoReturn:
        raise RecoveryError("an ONNX model cannot be fine-tuned, as the PyTorch model that it came from can")

    pulls = divergence = train = importance


class OnnxHost:
    """See adapters/pytorch/host.py for what each member does. With `call`, samples are whatever that takes."""

    def __init__(
        self,
        path: PathLike,
        *,
        call: Callable[[Any, Any], Any] | None = None,
        state: Mapping[str, str] | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        threads: int = 1,
    ) -> None:
        if call is not None and state is not None:
            raise ValueError("call= carries any state itself, so pass only one of call= and state=")
        self._survey, self._call, self._threads = survey(path, include, exclude), call, threads
        self._survey.require_lstm()
        self.parts: dict[str, Part] = dict(self._survey.networks)
        self.small_parts: dict[str, Part] = {}
        self.computed: set[str] = set()
        self.skipped = self._survey.skipped
        self._original, self._converted = self.finish({}), self.finish(self.parts)
        self._session, self._plugged = self._original, dict(self.parts)
        self._feeder = None if call is not None else Feeder(self._original, state)

    def use(self, parts: Mapping[str, Part]) -> None:
        """One session serves all candidates. A node that `parts` leaves out is then exact in the engine."""
        self._session = self._converted if parts else self._original
        for name, part in (self.parts | dict(parts)).items() if parts else ():
            if part is not self._plugged[name]:
                self._converted.ports[name].plug(self._converted.pack(part))
                self._plugged[name] = part

    def output(self, sample: Any) -> Any:
        """The session's outputs; for a clip, a list of them."""
        if self._feeder is None:
            return deepcopy(self._bind(deepcopy(sample))())
        results = self._bind(sample)()
        return results if self._feeder.state else results[0]

    def outputs(self, sample: Any) -> list[Array]:
        if self._feeder is None:
            return [each for each in _arrays(self.output(sample)) if each.dtype.kind == "f"]
        return self._feeder.judged(self._bind(sample)())

    def evaluate(self, function: Callable[[Any], Any]) -> Any:
        return function(self._session)

    def capture(self, sample: Any) -> dict[str, list[Call]]:
        if original := self._session is self._original:
            self.use(self.parts)
        for port in self._converted.ports.values():
            port.tap()
        try:
            self.output(sample)
        finally:
            calls = {name: [Call(*each) for each in port.untap()] for name, port in self._converted.ports.items()}
            self._session = self._original if original else self._converted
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
        return sum(each.size for each in _arrays(sample))

    def threads(self) -> AbstractContextManager[None]:
        return nullcontext()

    def finish(self, parts: Mapping[str, Part]) -> Session:
        return self._survey.session(parts, self._threads)

    def trainer(
        self, inputs: list[Any], train: Iterable[Any] | None, loss: object, seed: int, *, scored: bool
    ) -> Untrainable:
        return Untrainable()

    def _bind(self, sample: Any) -> Callable[[], Any]:
        """A call of whichever session is in use when it is made."""
        call: Any = self._call if self._feeder is None else self._feeder.run
        given = sample if self._feeder is None else self._feeder.calls(sample)
        return lambda: call(self._session, given)


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, Mapping | list | tuple):
        return [array for each in (value.values() if isinstance(value, Mapping) else value) for array in _arrays(each)]
    return [np.asarray(value)]
