"""A session of ONNX Runtime in which the engine runs the recurrent nodes, larger regions, or the whole graph."""

import threading
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir
import onnxruntime

from leanlstm.core import Network, Part
from leanlstm.core.arrays import Array
from leanlstm.core.maps.linear_map import is_same_layer
from leanlstm.core.provenance import Record
from leanlstm.formats.onnx.constants import quiet_options
from leanlstm.formats.onnx.graphs import around, drop_unused, fed, own_nodes, with_graph
from leanlstm.formats.onnx.importer import Importer
from leanlstm.formats.onnx.layers import replace_node
from leanlstm.formats.onnx.narrowed import LinearNodes, write_narrowed
from leanlstm.formats.onnx.on_disk import BytesOnDisk
from leanlstm.formats.onnx.protos import from_proto, parse, serialised
from leanlstm.formats.onnx.regions import Cutter, Region, with_nodes
from leanlstm.graph.passes import KEEPING_PARTS, simplified
from leanlstm.runtime import PackedGraph, PackedNetwork
from leanlstm.runtime.cores import usable_threads
from leanlstm.runtime.graph import PackedPart
from leanlstm.runtime.libraries import EXTENSION, OPERATOR_LIBRARY
from leanlstm.runtime.onnx_slot import DOMAIN, MODEL, REGION, NodeSlot, RegionSlot

# A caller's options may serve many sessions, and ONNX Runtime refuses a library that is registered twice.
_registered: WeakKeyDictionary[Any, set[Path]] = WeakKeyDictionary()


class Placement(NamedTuple):
    """What the engine runs beside the recurrent nodes: the whole graph, or else these regions."""

    whole: bool = False
    regions: tuple[Region, ...] = ()


NODES, WHOLE = Placement(), Placement(whole=True)


class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Used as any InferenceSession, from any number of threads.

    Attributes:
        skipped: what is left to ONNX Runtime, with the reason.
        placement: what else the engine runs. `parts` may replace the linear layers in that too.
        engine: None, or the whole graph, to which `run` goes straight.
        node_names: those of the recurrent nodes that the engine runs.
        region_slots: the graph of each region.
        options: None, or the caller's own SessionOptions.
        as_read: the linear layers that were made with the graph's own weights, and so need not be saved again.
        rearranged: those whose weights could not be written back into the graph, as narrowing needs.
        linear_nodes: the nodes of the others, as an importer gives them.
    """

    _record: Record = None

    def __init__(
        self,
        model: ir.Model,
        parts: Mapping[str, Part] | None = None,
        skipped: Mapping[str, str] | None = None,
        *,
        threads: int = 1,
        placement: Placement = NODES,
        options: Any = None,
    ) -> None:
        self.threads, self.skipped, self.placement = threads, dict(skipped or {}), placement
        self.options, self.as_read, self.rearranged = options, set[str](), set[str]()
        self.linear_nodes: LinearNodes = {}
        self._fallback: Session | None = None
        pack = cache(self.pack)  # nodes may share a network
        parts = dict(parts or {})
        # A slot takes one layer. A node with more runs in the whole graph, or else in standard operators.
        stacks = [node for node in own_nodes(model) if _is_stack(parts.get(str(node.name)))]
        if stacks and not placement.whole:
            for node in stacks:
                replace_node(node, parts.pop(str(node.name)))
            drop_unused(model)
        own = own_nodes(model)
        nodes = [node for node in own if node.op_type != MODEL and node not in stacks]
        names = [str(node.name) for node in nodes]
        self.node_names = [str(node.name) for node in own if node.op_type != MODEL]
        self.slots = {name: NodeSlot(pack(part)) for name, part in parts.items() if name in names or placement == NODES}
        if sorted(names) != sorted(self.slots):
            raise ValueError(f"its graph has the nodes {names}, for the parts {[*self.slots]}")
        for node in nodes:
            node.attributes.clear()
        self.engine = self._packed_graph(model, model, parts) if placement.whole else None
        cutter = Cutter(model, parts) if placement.regions else None
        # A saved region may list nodes that are now known to be constant.
        regions = [tuple(at for at in each if at in cutter.variable_nodes) for each in placement.regions if cutter]
        cuts, self._frozen = (list(map(cutter.cut_out, regions)), cutter.frozen) if cutter else ([], set())
        self.region_slots = [RegionSlot(self._packed_graph(cut, model, parts)) for cut in cuts]
        if unused := [name for name in parts if name not in self.packed]:
            raise ValueError(f"its graph has no layer {unused[0]!r}")
        self._graph = BytesOnDisk(content := serialised(model))
        for node in nodes:  # not in `graph`, which is saved, as the numbers differ from one session to the next
            node.attributes.add(ir.AttrInt64("port", self.slots[str(node.name)].number))
        self._places = {each.name: place for place, each in enumerate(model.graph.outputs)}
        self._whole_slot = None if self.engine is None else RegionSlot(self.engine)
        if self._whole_slot is not None:
            whole = around(_region_node(self._whole_slot), fed(model.graph), model.graph.outputs)
            whole.name, whole.doc_string = model.graph.name, model.graph.doc_string
            content = serialised(with_graph(model, whole))
        elif cuts:
            content = serialised(with_nodes(model, zip(cuts, map(_region_node, self.region_slots), strict=True)))
        elif nodes:
            content = serialised(model)
        try:
            libraries = {EXTENSION} if nodes or cuts or self.engine else {OPERATOR_LIBRARY} if own else set()
            options = self._options(libraries)
            super().__init__(content, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception as error:  # its own kinds share no narrower base
            raise ValueError(f"ONNX Runtime cannot load the graph: {error}") from None
        # The base class keeps these bytes only for `set_providers`.
        self._loaded, self._model_bytes = BytesOnDisk(content) if nodes or placement != NODES else self._graph, b""

    @property
    def graph(self) -> bytes:
        """The serialised model, whose nodes of our domain are named after their parts."""
        return self._graph.read()

    def read_graph(self) -> ir.Model:
        return from_proto(parse(self.graph))

    @property
    def parts(self) -> dict[str, Part]:
        unpack = cache(lambda engine: engine._unpack())
        return {name: unpack(engine) for name, engine in self.packed.items()}

    @property
    def packed(self) -> dict[str, PackedPart]:
        graphs = [self.engine] if self.engine else [slot.engine for slot in self.region_slots]
        found: dict[str, PackedPart] = {name: slot.engine for name, slot in self.slots.items()}
        return found | {name: part for graph in graphs for name, part in graph.parts.items()}

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        """A call that the engine does not take goes to ONNX Runtime's operators, which also word its error."""
        if self.engine is not None:
            try:
                if run_options is not None:
                    return super().run(output_names, input_feed, run_options)
                if (outputs := self.engine.run(input_feed) or self._run_on_copies(input_feed)) is not None:
                    return [outputs[self._places[name]] for name in output_names] if output_names else outputs
            except Exception:  # ONNX Runtime's own kinds share no narrower base
                pass
        elif not self._frozen or self._frozen.isdisjoint(input_feed):
            return super().run(output_names, input_feed, run_options)
        return self._in_standard_operators().run(output_names, input_feed, run_options)

    def run_async(
        self, output_names: Any, input_feed: Any, callback: Any, user_data: Any, run_options: Any = None
    ) -> None:
        """On a thread of Python's, since ONNX Runtime refuses unless the session has several of its own."""

        def answer() -> None:
            try:
                outputs, problem = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                outputs, problem = [], str(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=answer).start()

    def set_providers(self, *arguments: Any, **options: Any) -> None:
        self._model_bytes = self._loaded.read()
        try:
            super().set_providers(*arguments, **options)
        finally:
            self._model_bytes = b""

    def _in_standard_operators(self) -> "Session":
        """It is made when first needed, since it holds a second copy of the weights."""
        if self._fallback is None:
            networks = {name: self.packed[name]._unpack() for name in self.node_names}
            self._fallback = Session(self.read_graph(), networks, threads=self.threads, options=self.options)
        return self._fallback

    def pack(self, part: Part) -> PackedNetwork:
        if not isinstance(part, Network) or part.repeats_output or part.processing_order:
            raise ValueError("only a network with ONNX's order of outputs, and zeros on masked steps, can be a node")
        return PackedNetwork(part, threads=self.threads)

    def plug(self, parts: Mapping[str, PackedPart]) -> None:
        """Exchanges some parts. The session must be idle."""
        for name, part in parts.items():
            if isinstance(part, PackedNetwork) and name in self.slots:
                self.slots[name].plug(part)
        for slot in self.region_slots:
            slot.plug(slot.engine.with_parts(parts))
        self._fallback = None
        if self.engine is not None and self._whole_slot is not None:
            self.engine = self.engine.with_parts(parts)
            self._whole_slot.plug(self.engine)

    def call(self, feeds: Mapping[str, Any], outputs: list[str] | None = None) -> list[Array]:
        """`run`, with a ValueError for whatever goes wrong."""
        try:
            return self.run(outputs, feeds)
        except Exception as error:
            raise ValueError(f"ONNX Runtime cannot run the graph: {error}") from None

    def _packed_graph(self, cut: ir.Model, model: ir.Model, parts: Mapping[str, Part]) -> PackedGraph:
        """Of `cut`, which is `model` or a region of it."""
        importer = Importer(cut, parts)
        read = importer.graph()
        graph = simplified(read, KEEPING_PARTS).with_parts(parts)
        self.rearranged |= importer.rearranged
        self.linear_nodes = {**self.linear_nodes, **importer.linear_nodes}
        self.as_read |= {name for name, part in read.parts.items() if is_same_layer(part, graph.parts[name])}
        write_narrowed(model, importer.linear_nodes, parts)
        return PackedGraph.of(graph, {name: slot.engine for name, slot in self.slots.items()}, threads=self.threads)

    def _options(self, libraries: set[Path]) -> Any:
        if (options := self.options) is None:
            options = quiet_options(usable_threads(self.threads))
            if libraries:
                options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the engine needs those cores
        for library in libraries - _registered.setdefault(options, set()):
            options.register_custom_ops_library(str(library))
            _registered[options].add(library)
        return options

    def _run_on_copies(self, feeds: Any) -> list[Array] | None:
        """For arrays that are not contiguous."""
        assert self.engine is not None
        if not isinstance(feeds, Mapping) or not all(isinstance(each, np.ndarray) for each in feeds.values()):
            return None
        return self.engine.run({name: np.array(each, order="C") for name, each in feeds.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.graph, self.parts, self.skipped, self.threads, *self.placement
        return _unpickled, arguments, {"_record": self._record}

    def __repr__(self) -> str:
        inside = f"{len(self.region_slots)} region(s)" if self.region_slots else f"{len(self.slots)} node(s)"
        return f"<Session: {'the whole graph' if self.engine else inside} in the engine, {self.threads} thread(s)>"


def check_options(options: object) -> None:
    if options is not None and not isinstance(options, onnxruntime.SessionOptions):
        raise TypeError(f"session_options= must be an onnxruntime.SessionOptions, not {type(options).__name__}")


def _is_stack(part: Part | None) -> bool:
    return isinstance(part, Network) and len(part.layers) + part.spare_layers > 1


def _region_node(slot: RegionSlot) -> ir.Node:
    return ir.node(REGION, [], {"port": slot.number}, domain=DOMAIN, name=f"leanlstm/region_{slot.number}")


def put_in_order(model: ir.Model, whole: bool = False, regions: Sequence[Sequence[int]] = ()) -> Placement:
    """Earlier releases saved nodes in their source's order, which ONNX Runtime leaves free. The regions follow them."""
    before = dict(enumerate(model.graph))
    model.graph.sort()
    places = {node: place for place, node in enumerate(model.graph)}
    return Placement(whole, tuple(tuple(sorted(places[before[at]] for at in each)) for each in regions))


def _unpickled(graph: bytes, parts: dict[str, Part], skipped: dict[str, str], threads: int, *placement: Any) -> Session:
    model = from_proto(parse(graph))
    return Session(model, parts, skipped, threads=threads, placement=put_in_order(model, *placement))
