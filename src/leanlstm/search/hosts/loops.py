"""A PyTorch model whose cell is its own, as a search sees it. Its candidates run as the graph of the whole model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from leanlstm.calls.call import Call
from leanlstm.calls.ways import OtherWays
from leanlstm.core import Part
from leanlstm.core.arrays import Array
from leanlstm.graph import Graph
from leanlstm.graph.passes import simplified, with_settled_parts
from leanlstm.graph.structure import LOOPS
from leanlstm.machine import changing
from leanlstm.pytorch import samples
from leanlstm.pytorch.capture.nesting import flattened
from leanlstm.pytorch.capture.whole import captured
from leanlstm.pytorch.copying import CPU, copy_model, detached_copy
from leanlstm.pytorch.graphs.module import GraphModule
from leanlstm.pytorch.side_effects import Memory
from leanlstm.pytorch.survey import survey
from leanlstm.pytorch.tapping import recording_outputs
from leanlstm.runtime import PackedGraph
from leanlstm.runtime.model import PackedModel
from leanlstm.search.hosts.graph_training import GraphTraining
from leanlstm.search.hosts.model import ModelHost
from leanlstm.search.hosts.module import ModuleHost
from leanlstm.search.hosts.protocol import Trainer
from leanlstm.search.hosts.session import Untrainable

T = TypeVar("T")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Standing(nn.Module):
    """Stands for the module in the user's own functions. `state` is that of the engine's stream."""

    def __init__(self, module: Any, forward: Callable[[Arguments], Any]) -> None:
        super().__init__()
        self.module, self.state = module, dict[str, Any]()
        self.forward = lambda *args, **named: forward((args, named))
        self.forward.__signature__ = inspect.Signature(list(samples.parameters_of(module).values()))  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("__"):
                raise
            return getattr(self.module, name)


class LoopHost(ModuleHost):
    """See `TorchHost` for what each member does. `first_call` captures the model, and raises if it has no loop.

    Attributes:
        result: the whole model that `finish` made.
    """

    whole = gains_only_as_a_model = True
    result: PackedModel
    _engine: ModelHost

    def __init__(
        self,
        model: Any,
        call: Callable[[Any, Any], Any] | None = None,
        threads: int = 1,
        dynamic_shapes: Any = None,
        training: GraphTraining | None = None,
    ) -> None:
        super().__init__(call, threads)
        self.name, self._original, self._dynamic_shapes = type(model).__name__, model, dynamic_shapes
        self.model = Standing(copy := copy_model(model, device=CPU), self._forward)
        for module in survey(copy).modules:
            module.eval()
        self.parts, self.small_parts = dict[str, Part](), dict[str, Part]()
        self.computed, self.fixed_depth, self.other_ways = set[str](), set[str](), OtherWays()
        self.skipped, self.free_embeddings = dict[str, str](), dict[str, Array]()
        self._memory, self._in_engine = Memory(self.model), False
        self._training = training
        self._in_training: GraphModule | None = None
        self._latest: tuple[Arguments, Any] | None = None  # of the module itself, with its output

    def first_call(self, sample: Any) -> dict[str, list[Call]]:
        self.output(sample)
        if self._latest is None:
            survey(self._original).require_lstm()
        assert self._latest is not None
        (positional, named), self._output = self._latest
        self._signature = self.model.forward.__signature__
        given = self._signature.bind(*positional, **named) if named else None
        capture, graph = captured(self.model.module, given.arguments if given else positional, self._dynamic_shapes)
        if not capture.unrolling.seen and not any(node.op in LOOPS for node in graph.body.walk()):
            survey(self._original).require_lstm()
        graph = simplified(with_settled_parts(graph))
        whole = PackedModel(PackedGraph.of(graph, threads=self._threads), capture.state, self._threads)
        self._engine = ModelHost(whole, call=lambda *_: None, training=self._training)
        self.parts, self.free_embeddings = self._engine.parts, self._engine.free_embeddings
        self.remembers = bool(capture.state)
        return self.capture(sample)

    def use(self, parts: Mapping[str, Part]) -> None:
        self._engine.use(parts)
        self._in_engine = bool(parts)

    use_as_result = use

    def unprepared(self, parts: Mapping[str, Part]) -> dict[str, Part]:
        return self._engine.unprepared(parts)

    def capture(self, sample: Any) -> dict[str, list[Call]]:
        if not self.parts:  # the samples are being read
            self.output(sample)
            return {}
        earlier, self._in_engine = self._in_engine, True
        try:
            with self._engine.tapping() as calls:
                self.output(sample)
        finally:
            self._in_engine = earlier
        return calls

    def edges(self, sample: Any) -> tuple[Graph, dict[int, Array]] | None:
        self.use(self.parts)
        return self._engine.edges(sample, self.output)

    def evaluate(self, function: Callable[[Any], T]) -> T:
        with self._equal_conditions(thorough=True), recording_outputs(self._training and self.model) as answers:
            self.answers = answers
            return function(self.model)

    def timed(self, sample: Any) -> Callable[[], object]:
        """In the engine it is a call of the Model, without turning tensors into arrays."""
        in_pytorch = super().timed(sample)
        if self._call is not None or self.remembers:
            return in_pytorch
        arrays = [each.copy() for each in self._arrays(samples.arguments_of(self.model, sample))]
        in_engine = changing(lambda: self._engine._model()(*arrays), arrays)
        return lambda: in_engine() if self._in_engine else in_pytorch()

    def take_graph(self, sample: Any) -> bool:
        return False

    def timed_whole(self, parts: Mapping[str, Part]) -> None:
        return None

    def embeddings(self) -> list[Array]:
        return self._engine.embeddings()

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
            return Untrainable("a cell of your own")
        return self._training.trainer(self._engine.graph, self.use, self._calling, train, loss, seed, scored=scored)

    def finish(self, parts: Mapping[str, Part]) -> Any:
        self.result = self._engine.finish(parts)
        return self._original

    @contextmanager
    def _calling(self, sample: Any, module: GraphModule | None) -> Iterator[Any]:
        """The engine answers even for the original, so that a batch which the graph does not take shows at once."""
        earlier, self._in_engine, self._in_training = self._in_engine, True, module
        try:
            with self.calling(sample) as output:
                yield output
        finally:
            self._in_engine, self._in_training = earlier, None

    def _tensors(self, arguments: Arguments) -> list[Tensor]:
        ordered = self._signature.bind(*arguments[0], **arguments[1]).arguments if arguments[1] else arguments
        return [each for each in flattened(ordered).values() if isinstance(each, Tensor)]

    def _arrays(self, arguments: Arguments) -> list[Array]:
        return [each.detach().numpy() for each in self._tensors(arguments)]

    def _forward(self, arguments: Arguments) -> Any:
        if not self._in_engine:
            given = None if self.parts else samples.private_copy(arguments)  # the module may write to them
            output = self.model.module(*arguments[0], **arguments[1])
            self._latest = given and (given, output)
            return output
        whole = self._engine._model()
        module = self._in_training
        found = self._from_engine(whole, arguments) if module is None else self._from_module(whole, module, arguments)
        tensors = [each for _, each in samples.leaves(self._output) if isinstance(each, Tensor)]
        return detached_copy(self._output, {id(old): new for old, new in zip(tensors, found, strict=True)})

    def _from_engine(self, whole: PackedModel, arguments: Arguments) -> list[Tensor]:
        run: Any = whole.stream(**self.model.state) if whole.state else whole
        found = run(*self._arrays(arguments))
        if whole.state:
            self.model.state = run._arrays()
        return list(map(torch.from_numpy, found if isinstance(found, tuple) else [found]))

    def _from_module(self, whole: PackedModel, module: GraphModule, arguments: Arguments) -> list[Tensor]:
        state = self.model.state or (whole.stream()._arrays() if whole.state else {})
        feeds = dict(zip(whole._fed, self._tensors(arguments), strict=True)) | state
        found = dict(zip((port.name for port in whole.outputs), module(feeds), strict=True))
        self.model.state = {name: found.pop(output) for output, name in whole.state.items()}
        return list(found.values())
