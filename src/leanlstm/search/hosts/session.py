"""What the hosts of ONNX files and of whole models share: a session in which any layer can be exchanged."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from leanlstm.calls.answers import Answers
from leanlstm.calls.call import KEPT_PACKED, LARGEST_EMBEDDING, Call
from leanlstm.calls.feeds import Feeder, leaves
from leanlstm.calls.outputs import Outputs, named_arrays
from leanlstm.calls.sessions import Runnable
from leanlstm.calls.tapping import noting_values, tapped
from leanlstm.calls.ways import OtherWays
from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.core.embedded import rows_of, without_embedding
from leanlstm.core.errors import RecoveryError
from leanlstm.graph import Graph
from leanlstm.graph.embeddings import embeddings_of, with_embeddings
from leanlstm.machine import changing
from leanlstm.runtime import PackedGraph, pack
from leanlstm.search.hosts.protocol import Trainer

if TYPE_CHECKING:
    from leanlstm.search.hosts.graph_training import GraphTraining

FORMS = "a sample is the input of one call with all its axes, or with state= of one clip, and has no label"


def name_of(source: object, otherwise: str) -> str:
    return os.path.basename(source) if isinstance(source, str | os.PathLike) else otherwise


class Results(list[Any]):
    """The outputs of one call."""


class Clip(list[list[Any]]):
    """Those of each call of a clip."""


class Untrainable:
    reads_logits = predicts_values = leaves_outputs_open = False

    def __init__(self, subject: str) -> None:
        self.teacher: Mapping[str, Part] = {}
        self._subject = subject

    def importance(self, *_: object, **__: object) -> NoReturn:
        raise RecoveryError(f"{self._subject} is fine-tuned only with train=")

    pulls = divergence = train = distil = importance


class SessionHost:
    """See `TorchHost` for what each member does. With `call`, samples are whatever that takes.

    With `training`, all of the graph must run in the engine.
    """

    name: str
    subject: str
    graph: Graph
    runner: str  # the method through which the user's functions call the model
    remembers, longest_stream = False, 0  # a session keeps nothing; `state` and `call` carry it
    answers: Sequence[Array] = ()
    whole = gains_only_as_a_model = False

    def __init__(
        self,
        original: Runnable,
        call: Callable[[Any, Any], Any] | None,
        state: Mapping[str, str] | None,
        threads: int,
        training: "GraphTraining | None",
    ) -> None:
        if call is not None and state is not None:
            raise ValueError("call= carries any state itself, so pass only one of call= and state=")
        self.small_parts: dict[str, Part] = {}
        self.computed: set[str] = set()
        self.fixed_depth: set[str] = set()
        self.other_ways = OtherWays()
        self.free_embeddings: dict[str, Array] = {}
        self.notes: Sequence[str] = ()
        self._original = self._session = original
        self._call, self._threads, self._training = call, threads, training
        self._rows: dict[str, Array] = {}  # that are in use, in place of an embedding's own
        self._feeder = None if call is not None else Feeder(original, state, takes_any_length=self.whole)

    def unprepared(self, parts: Mapping[str, Part]) -> dict[str, Part]:
        return {name: part for name, part in parts.items() if part not in self._packed[name]}

    def use(self, parts: Mapping[str, Part]) -> None:
        """One session serves all candidates. A node that `parts` leaves out is then exact in the engine."""
        self._session = self._converted if parts else self._original
        if parts:
            self._use_rows(rows_of(parts))
        chosen = {}
        for name, part in (self.parts | dict(parts)).items() if parts else ():
            recent = self._packed[name]
            chosen[name] = recent[part] = (
                recent.pop(part) if part in recent else pack(without_embedding(part), threads=self._threads)
            )
            if len(recent) > KEPT_PACKED:
                del recent[next(iter(recent))]
        self._converted.plug(chosen)

    def output(self, sample: Any) -> Any:
        """The session's outputs; for a clip, a list of them."""
        results = self._bind(self._private(sample))()
        if self._feeder is None:
            return deepcopy(results)
        return Clip(results) if self._feeder.state else Results(results[0])

    def arrays(self, value: Any) -> Outputs:
        if self._feeder is not None and isinstance(value, Clip | Results):
            return self._feeder.judged(value if isinstance(value, Clip) else [value])
        return named_arrays(leaves(value))

    def with_arrays(self, sample: Any, arrays: Outputs) -> Any:
        own = {path: leaf for path, leaf in leaves(sample) if path in arrays}
        return deepcopy(sample, {id(leaf): arrays[path].astype(np.asarray(leaf).dtype) for path, leaf in own.items()})

    def streaming(self) -> AbstractContextManager[None]:
        return nullcontext()

    def evaluate(self, function: Callable[[Any], Any]) -> Any:
        if self._training is None:
            return function(self._model())
        model, answers = self._model(), Answers(np.array)
        run = getattr(model, self.runner)

        def recording(*given: Any, **named: Any) -> Any:
            for output in (outputs := run(*given, **named)) or ():
                if isinstance(output, np.ndarray) and output.dtype.kind == "f":
                    answers.add(output)
            return outputs

        self.answers = answers
        setattr(model, self.runner, recording)
        try:
            return function(model)
        finally:
            delattr(model, self.runner)
            if not hasattr(model, self.runner):  # it was the object's own, and not its class's
                setattr(model, self.runner, run)

    def capture(self, sample: Any) -> dict[str, list[Call]]:
        with self.tapping() as calls:
            self.output(sample)
        return calls

    def edges(self, sample: Any, call: Callable[[Any], object] | None = None) -> tuple[Graph, dict[int, Array]] | None:
        if (engine := self._converted.engine) is None:
            return None
        self.use(self.parts)
        with noting_values(self._converted) as values:
            (call or self.output)(sample)
        return replace(engine.outline(), parts=self.parts), values

    @contextmanager
    def tapping(self) -> Iterator[dict[str, list[Call]]]:
        earlier = self._session
        if earlier is not self._converted:
            self.use(self.parts)
            self._session = self._converted
        try:
            with tapped(self._converted) as calls:
                yield calls
        finally:
            self._session = earlier

    def timed(self, sample: Any) -> Callable[[], object]:
        given = self._private(sample)
        return changing(self._bind(given), (leaf for _, leaf in leaves(given)))

    def take_graph(self, sample: Any) -> bool:
        """A session has all of it that it can run."""
        return False

    def timed_whole(self, parts: Mapping[str, Part]) -> None:
        return None

    def reading(self, sample: Any, *, is_a_row: bool) -> Callable[[Any], Any]:
        """A graph states the shapes of its inputs, so `check_sample` can say what to pass."""
        return lambda each: each

    def check_sample(self, sample: Any, label: str) -> None:
        try:
            if self._feeder is not None:
                self._feeder.calls(sample)
        except ValueError as error:
            raise ValueError(f"{label} does not fit the model: {error}; {FORMS}") from None

    def keep(self, value: Any) -> Any:
        return deepcopy(value)

    def size(self, sample: Any) -> int:
        return sum(np.size(leaf) for _, leaf in leaves(sample))

    def threads(self) -> AbstractContextManager[None]:
        return nullcontext()

    def trainer(
        self,
        inputs: list[Any],
        train: Iterable[Any] | None,
        loss: Callable[[Any, Any], Any] | None,
        seed: int,
        *,
        scored: bool,
    ) -> Trainer:
        if self._training is None or train is None:
            return Untrainable(self.subject)
        if self._feeder is None:
            raise ValueError(f"no gradient passes through call=, so for train= give {self.subject} feeds, or state=")
        calling = self._training.feeding(self._feeder, lambda: self._session)
        return self._training.trainer(self.graph, self.use, calling, train, loss, seed, scored=scored)

    def _work_in(self, session: Runnable, parts: Mapping[str, Part]) -> None:
        """`session` has those parts now, and is to serve the candidates."""
        self._converted, self.parts = session, dict(parts)
        self._packed = {name: {part: session.packed[name]} for name, part in parts.items()}
        if self._training is not None and session.engine is not None:
            self.graph = graph = replace(session.engine.outline(), parts=self.parts)
            tables = {name: graph.constants[key] for name, key in embeddings_of(graph).items()}
            self.free_embeddings = {name: each for name, each in tables.items() if each.size <= LARGEST_EMBEDDING}

    def _use_rows(self, rows: dict[str, Array]) -> None:
        """An embedding is a constant of the graph, so other rows take another engine."""
        if any(rows.get(name) is not self._rows.get(name) for name in rows.keys() | self._rows.keys()):
            description = with_embeddings(self.graph, rows).describe()
            self._converted.engine, self._rows = PackedGraph(*description, self._converted.packed), rows

    def _model(self) -> Any:
        """What the user's own functions are given."""
        return self._session

    def _private(self, sample: Any) -> Any:
        """A copy, as `_bind` takes it."""
        return deepcopy(sample) if self._feeder is None else self._feeder.calls(sample)

    def _bind(self, given: Any) -> Callable[[], Any]:
        """A call of whichever session is in use when it is made."""
        if self._feeder is None:
            call: Any = self._call
            return lambda: call(self._model(), given)
        run = self._feeder.run
        return lambda: run(self._session, given)
