"""A model that runs in the engine, as the trainer sees it: its students run in a module that is made of its graph."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeAlias

import torch

from leanlstm.calls.ways import OtherWays
from leanlstm.core import Part
from leanlstm.graph import Graph
from leanlstm.nn.train.student import NetworkStudent, Student, student_of
from leanlstm.pytorch.copying import CPU
from leanlstm.pytorch.graphs.module import GraphModule

Calling: TypeAlias = Callable[[Any, GraphModule | None], AbstractContextManager[Any]]
"""Gives the output for a sample, as tensors: from that module, or with None from the engine."""


class GraphModel:
    """On the CPU, the engine answers whenever no students stand in. Elsewhere the module does, with the originals."""

    def __init__(
        self, graph: Graph, use: Callable[[Mapping[str, Part]], None], calling: Calling, device: torch.device = CPU
    ) -> None:
        self.parts, self.other_ways, self.use, self.device = graph.parts, OtherWays(), use, device
        self._module, self._calling = GraphModule(graph, device), calling
        self.modules, original = self._module.layers, cache(self._original)
        for name in self.parts:
            self.modules[name].compute = lambda *inputs, name=name: original(name)(*inputs)

    @contextmanager
    def calling(self, sample: Any, within: AbstractContextManager[None] | None = None) -> Iterator[Any]:
        module = None if within is None and self.device == CPU else self._module
        with within or nullcontext(), self._calling(sample, module) as output:
            yield output

    def _original(self, name: str) -> Student:
        student = student_of(self.parts[name], name, self.modules, self.device)
        for tensor in (*student.biases, *(tensor for each in student.maps.values() for tensor in each.tensors)):
            tensor.requires_grad_(False)
        if isinstance(student, NetworkStudent):
            student.begin()
        return student
