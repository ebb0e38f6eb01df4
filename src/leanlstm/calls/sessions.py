"""What a search and the commands need of something that runs feeds, and a whole model that has it too."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from leanlstm.core.arrays import Array
from leanlstm.graph import Port
from leanlstm.runtime import PackedGraph
from leanlstm.runtime.graph import PackedPart
from leanlstm.runtime.model import PackedModel
from leanlstm.runtime.onnx_slot import NodeSlot, RegionSlot


class Runnable(Protocol):
    """See `Session` in formats.onnx for what each member does."""

    engine: PackedGraph | None
    slots: dict[str, NodeSlot]
    region_slots: list[RegionSlot]
    skipped: dict[str, str]

    @property
    def packed(self) -> dict[str, PackedPart]: ...
    def get_inputs(self) -> Sequence[Any]: ...
    def get_outputs(self) -> Sequence[Any]: ...
    def call(self, feeds: Mapping[str, Any]) -> list[Array]: ...
    def plug(self, parts: Mapping[str, PackedPart]) -> None: ...


class Argument(NamedTuple):
    """An input or output as ONNX Runtime describes one."""

    name: str
    type: str
    shape: list[int | None]

    @classmethod
    def of(cls, port: Port) -> "Argument":
        return cls(port.name, f"tensor({port.dtype})", list(port.shape or ()))


class ModelSession:
    """`model` is like the one that it was made from, but with the engine that is now in use."""

    def __init__(self, model: PackedModel) -> None:
        self.model = model
        self.slots: dict[str, NodeSlot] = {}
        self.region_slots: list[RegionSlot] = []
        self.skipped: dict[str, str] = {}

    @property
    def engine(self) -> PackedGraph | None:
        return self.model._engine

    @engine.setter
    def engine(self, engine: PackedGraph | None) -> None:
        assert engine is not None
        self.model = self.model._from_engine(engine, self.model.state, self.model.threads)

    @property
    def packed(self) -> dict[str, PackedPart]:
        return self.model._engine.parts

    def get_inputs(self) -> list[Argument]:
        return list(map(Argument.of, self.model.inputs))

    def get_outputs(self) -> list[Argument]:
        return list(map(Argument.of, self.model.outputs))

    def call(self, feeds: Mapping[str, Any]) -> list[Array]:
        return self.model._outputs(dict(feeds))

    def plug(self, parts: Mapping[str, PackedPart]) -> None:
        self.engine = self.model._engine.with_parts(parts)
