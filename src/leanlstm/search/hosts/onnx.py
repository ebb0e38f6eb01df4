"""An ONNX file as a search sees it."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from onnx_ir import DataType

from leanlstm.calls.call import KEPT_PACKED, LARGEST_EMBEDDING, Call
from leanlstm.calls.outputs import Outputs
from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.core.embedded import without_embedding
from leanlstm.core.network import networks_in
from leanlstm.core.patterns import Patterns
from leanlstm.formats.onnx.graphs import is_standard, to_array
from leanlstm.formats.onnx.operator_export import operator_graph
from leanlstm.formats.onnx.placement import NotWholeError, region_session, whole_session
from leanlstm.formats.onnx.reading import Source
from leanlstm.formats.onnx.session import NODES, Session
from leanlstm.formats.onnx.standard import restore
from leanlstm.formats.onnx.survey import SPELLED_OUT, survey
from leanlstm.formats.onnx.training import lookups, with_stacks, with_weights
from leanlstm.search.hosts.session import SessionHost, name_of

if TYPE_CHECKING:
    from leanlstm.search.hosts.graph_training import GraphTraining

STATE_NOT_CARRIED = (
    "The graph spells out its cells, so errors that add up in their state were not checked; "
    "if calls follow each other, carry the state through whole clips with state=."
)


class OnnxHost(SessionHost):
    """Unless `include` or `exclude` pick nodes, `first_call` finds out how much of the graph the engine should run.

    With `standard`, the result is to be exported, and so `use_as_result` runs it in ONNX Runtime's own operators.
    With `operator`, that likewise runs it through the operator library.
    Unless `timed`, the engine takes all that it can, so that the maps which a plan names are there.
    With `only_whole` or `training`, it takes the whole graph even if that is slower, or raises ValueError.
    """

    subject, runner = "an ONNX model", "run"

    def __init__(
        self,
        source: Source,
        *,
        call: Callable[[Any, Any], Any] | None = None,
        state: Mapping[str, str] | None = None,
        include: Patterns = None,
        exclude: Patterns = None,
        threads: int = 1,
        standard: bool = False,
        operator: bool = False,
        only_whole: bool = False,
        timed: bool = True,
        options: Any = None,
        training: "GraphTraining | None" = None,
    ) -> None:
        self._survey, self._standard, self._only_whole = survey(source, include, exclude, options), standard, only_whole
        self.name = name_of(source, "An ONNX model")
        self._operator, self._timed = operator, timed and not only_whole and training is None
        self._may_widen, self._placement = not standard and include is exclude is None, NODES
        if training is not None and not self._may_widen:
            raise ValueError("fine-tuning takes the whole graph, so it goes with no include, exclude or standard ONNX")
        if not (self._may_widen and self._survey.spelled_out):
            self._survey.require_lstm()
        super().__init__(self._survey.session({}, threads), call, state, threads, training)
        self.whole, self.skipped = False, self._survey.skipped
        self.obstacle: str | None = None  # why the whole graph does not run in the engine
        self._nodes = self._survey.session(self._survey.networks, threads)
        self._work_in(self._nodes, self._survey.networks)
        self._results = lru_cache(KEPT_PACKED)(self._result)

    def first_call(self, sample: Any) -> dict[str, list[Call]]:
        if not self._may_widen:
            return self.capture(sample)
        request = partial(self._request, sample)
        try:
            self._place(whole_session(self._survey, self._nodes, request, rounds=True, timed=self._timed))
            if self._training is not None:
                self._prepare(self._training, request)
            if not any((captured := self.capture(sample)).values()):
                raise NotWholeError("the request does not reach its layers by a plain call of session.run")
        except NotWholeError as reason:
            if self._training is not None:
                raise ValueError(
                    f"only a model that runs wholly in the engine can be fine-tuned; here, {reason}"
                ) from None
            if self._only_whole:
                raise ValueError(f"the model cannot run wholly in the engine, as {reason}") from None
            self._place(region_session(self._survey, self._nodes, request, rounds=True, timed=self._timed))
            if not (regions := len(self._placement.regions)):
                self._survey.require_lstm(f"; the whole graph cannot run in the engine either, as {reason}")
            inside = f"the recurrent nodes and {regions} region(s) of the graph" if regions else "the recurrent nodes"
            self.obstacle = str(reason)
            self.notes = [f"Only {inside} run in the engine, as {reason}."]
            return self.capture(sample)
        if SPELLED_OUT in self._survey.skipped.values() and self._feeder is not None and not self._feeder.state:
            self.notes = [STATE_NOT_CARRIED]
        return captured

    def use_as_result(self, parts: Mapping[str, Part]) -> None:
        self.use(parts)
        differs = self._placement == NODES and (self._standard or parts.keys() != self.parts.keys())
        if parts and (differs or self._operator):
            self._session = self._results(tuple(parts.items()))

    def embeddings(self) -> list[Array]:
        gathers = [node for node in self._survey.model.graph.all_nodes() if is_standard(node, "Gather")]
        tables = [table.const_value for node in gathers if (table := node.inputs[0]) and table.const_value is not None]
        fitting = [each for each in tables if each.dtype == DataType.FLOAT and len(each.shape.dims) == 2]
        return [to_array(each) for each in fitting if each.size <= LARGEST_EMBEDDING]

    def finish(self, parts: Mapping[str, Part]) -> Session:
        found = self._survey if self._training is None else with_weights(self._survey, self._linear_nodes, parts)
        plain = {name: without_embedding(part) for name, part in parts.items()}
        return found.session(plain, self._threads, self._placement if parts or self._only_whole else NODES)

    def _prepare(self, training: "GraphTraining", request: Callable[[Session], Outputs]) -> None:
        """Stacks the layers, and makes sure that the session's ONNX graph can hold whatever is trained."""
        written = {name for name, _ in self._linear_nodes.values()} - self.computed - networks_in(self.parts).keys()
        if left := [name for name in self.parts if name not in written and name not in self._survey.targets]:
            raise ValueError(
                f"trained weights of {left[0]} could not be written back into the ONNX graph; "
                "fine-tune leanlstm.Model(path), or pass --standalone"
            )
        graph, pairs = training.stacked(self.graph)
        self._survey = with_stacks(self._survey, pairs)
        rewritten = with_weights(self._survey, self._linear_nodes, graph.parts)
        self._place(whole_session(rewritten, self._nodes, request, rounds=True, timed=False))
        self.free_embeddings = {name: rows for name, rows in self.free_embeddings.items() if name in lookups(rewritten)}

    def _place(self, session: Session) -> None:
        self._placement, self.whole, self.skipped = session.placement, session.placement.whole, session.skipped
        self.computed, self._linear_nodes = session.rearranged, session.linear_nodes
        self._work_in(session, session.parts | self._survey.networks)

    def _request(self, sample: Any, session: Session) -> Outputs:
        earlier, self._session = self._session, session
        try:
            return self.arrays(self.output(sample))
        finally:
            self._session = earlier

    def _result(self, parts: tuple[tuple[str, Part], ...]) -> Session:
        session = self.finish(dict(parts))
        if self._operator:
            return Session(operator_graph(session))
        return restore(session) if self._standard else session
