"""A session of ONNX Runtime in which some nodes are our operator."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import onnxruntime
from onnx import ModelProto, helper

from leanlstm.adapters.onnx.graphs import walk
from leanlstm.core import Network, Part
from leanlstm.core.arrays import Array
from leanlstm.runtime import PackedNetwork
from leanlstm.runtime.cores import usable_threads
from leanlstm.runtime.onnx_slot import DOMAIN, OPERATOR_LIBRARY, NodeSlot

FATAL_ONLY = 4  # it would also print every error that it raises


class Session(onnxruntime.InferenceSession):  # type: ignore[misc]
    """Used as any InferenceSession, from any number of threads.

    Attributes:
        graph: the serialised model, whose nodes of our domain are named after their `slots`.
        skipped: what is left to ONNX Runtime, with the reason.
    """

    def __init__(
        self,
        model: ModelProto,
        parts: Mapping[str, Part] | None = None,
        skipped: Mapping[str, str] | None = None,
        *,
        threads: int = 1,
        optimised: bool = True,
    ) -> None:
        self.threads, self.skipped = threads, dict(skipped or {})
        pack = cache(self.pack)  # nodes may share a network
        self.slots = {name: NodeSlot(pack(part)) for name, part in (parts or {}).items()}
        nodes = [placed.node for placed in walk(model.graph) if placed.node.domain == DOMAIN]
        if sorted(node.name for node in nodes) != sorted(self.slots):
            raise ValueError(f"its graph has the nodes {[node.name for node in nodes]}, for the parts {[*self.slots]}")
        for node in nodes:
            node.ClearField("attribute")
            node.attribute.append(helper.make_attribute("port", self.slots[node.name].number))
        self.graph: bytes = model.SerializeToString()

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = usable_threads(threads), FATAL_ONLY
        if not optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.slots:
            options.register_custom_ops_library(OPERATOR_LIBRARY)
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the engine needs those cores
        try:
            super().__init__(self.graph, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception as error:  # its own kinds share no narrower base
            raise ValueError(f"ONNX Runtime cannot load the graph: {error}") from None

    @property
    def parts(self) -> dict[str, Part]:
        unpack = cache(lambda engine: engine.network)
        return {name: unpack(slot.engine) for name, slot in self.slots.items()}

    def pack(self, part: Part) -> PackedNetwork:
        if not isinstance(part, Network) or part.repeats_output or part.processing_order:
            raise ValueError("only a network with ONNX's order of outputs, and zeros on masked steps, can be a node")
        return PackedNetwork(part, threads=self.threads)

    def call(self, feeds: Mapping[str, Any], outputs: list[str] | None = None) -> list[Array]:
        """`run`, with a ValueError for whatever goes wrong."""
        try:
            return self.run(outputs, feeds)
        except Exception as error:
            raise ValueError(f"ONNX Runtime cannot run the graph: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.graph, self.parts, self.skipped, self.threads)

    def __repr__(self) -> str:
        return f"<Session: {len(self.slots)} node(s) in the engine, {self.threads} thread(s)>"


def _unpickled(graph: bytes, parts: dict[str, Part], skipped: dict[str, str], threads: int) -> Session:
    return Session(ModelProto.FromString(graph), parts, skipped, threads=threads)
