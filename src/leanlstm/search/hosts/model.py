"""A whole model as a search sees it. Keras files come this way too."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from leanlstm.calls.call import LARGEST_EMBEDDING, Call
from leanlstm.calls.sessions import ModelSession
from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.core.embedded import rows_of, without_embedding
from leanlstm.graph.embeddings import with_embeddings
from leanlstm.runtime import PackedGraph
from leanlstm.runtime.model import PackedModel
from leanlstm.search.hosts.session import SessionHost, name_of

if TYPE_CHECKING:
    from leanlstm.search.hosts.graph_training import GraphTraining


class ModelHost(SessionHost):
    subject, runner, whole = "a Model or a Keras file", "_run", True
    _session: ModelSession

    def __init__(
        self,
        model: PackedModel,
        *,
        call: Callable[[Any, Any], Any] | None = None,
        state: Mapping[str, str] | None = None,
        source: object = None,
        training: "GraphTraining | None" = None,
    ) -> None:
        self.name = name_of(source, "Model")
        state = state or (None if call is not None else model.state or None)
        super().__init__(ModelSession(model), call, state, model.threads, training)
        self._given, self._graph, self._state = model, model.graph, state or model.state
        self.skipped: dict[str, str] = {}
        if not self._graph.parts:
            raise ValueError("the model has no recurrent or linear layer to make faster")
        if training is not None:
            self._graph, _ = training.stacked(self._graph)
            model = self.finish({})
        self._work_in(ModelSession(model), self._graph.parts)

    def first_call(self, sample: Any) -> dict[str, list[Call]]:
        return self.capture(sample)

    def use_as_result(self, parts: Mapping[str, Part]) -> None:
        self.use(parts)

    def embeddings(self) -> list[Array]:
        read = [
            self._graph.constants.get(node.inputs[0] or -1) for node in self._graph.body.walk() if node.op == "gather"
        ]
        tables = [each for each in read if each is not None and each.ndim == 2 and each.dtype.kind == "f"]
        return [each for each in tables if each.size <= LARGEST_EMBEDDING]

    def finish(self, parts: Mapping[str, Part]) -> PackedModel:
        graph = self._graph.with_parts({name: without_embedding(part) for name, part in parts.items()})
        engine = PackedGraph.of(with_embeddings(graph, rows_of(parts)), threads=self._threads)
        return self._given._from_engine(engine, self._state, self._threads)

    def _model(self) -> PackedModel:
        return self._session.model
