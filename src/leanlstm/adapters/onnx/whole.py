"""An ONNX file, a session or a trace as a whole graph for the engine, once that has given the source's answers."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from leanlstm.adapters.feeds import Feeds
from leanlstm.adapters.onnx.agreement import mismatch, unrounded
from leanlstm.adapters.onnx.export import Trial, trials_with, varied_trials
from leanlstm.adapters.onnx.importer import import_graph
from leanlstm.adapters.onnx.nodes import is_quantised
from leanlstm.adapters.onnx.reading import Source
from leanlstm.adapters.onnx.session import Session
from leanlstm.adapters.onnx.standard import without_sample_sizes
from leanlstm.adapters.onnx.survey import Survey, survey, survey_of
from leanlstm.core import Network, Part
from leanlstm.core.graph import Graph
from leanlstm.runtime import PackedGraph

REMEDY = "leanlstm.optimize and leanlstm.accelerate leave what the engine lacks to {}"


def graph_of_survey(found: Survey) -> Graph:
    """Raises ValueError, with the reason, if some node cannot run in the engine."""
    if left := [f"{name} {reason}" for name, reason in found.skipped.items() if name not in found.spelled_out]:
        raise ValueError(left[0])
    return import_graph(found.with_operators(found.targets), found.networks | found.converted)


def require_whole(found: Survey) -> None:
    with _refusing("ONNX Runtime"):
        graph_of_survey(found)


def checked_graph(source: Source | Session, sample: Any) -> Graph:
    """A session's maps keep their forms. The comparison is made without rounding, where it can be strict."""
    if isinstance(source, Session):
        parts = source.parts
        networks = {name: unrounded(part) for name, part in parts.items() if isinstance(part, Network)}
        found = survey_of(ModelProto.FromString(source.graph), networks)
    else:
        parts, found = {}, survey(source)
    with _refusing("ONNX Runtime"):
        engine = PackedGraph.of(graph := graph_of_survey(found))
    # The engine does not round as a quantised node does, so it runs those on both sides.
    quantised = {name: each.network for name, each in found.targets.items() if is_quantised(each.node)}
    trials = _trials(Session(found.with_operators(quantised), found.converted | quantised), sample)
    with _refusing("ONNX Runtime"):
        _compare(engine, trials)
    return graph.with_parts(parts)


def graph_of_placeholders(content: bytes, parts: Mapping[str, Part], trials: Iterable[Trial], feeds: Feeds) -> Graph:
    """From a trace of a PyTorch model on those `feeds`."""
    model = without_sample_sizes(ModelProto.FromString(content))
    traced = {each.name: each for each in model.graph.input}
    # The tracer leaves out an input that nothing reads.
    inputs = [
        traced.get(name) or helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in feeds.items()
    ]
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    with _refusing("PyTorch"):
        graph = import_graph(model, {name: unrounded(part) for name, part in parts.items()})
        _compare(PackedGraph.of(graph), trials)
    return graph.with_parts(parts)


def _trials(source: Session, sample: Any) -> Iterable[Trial]:
    trials = trials_with(source, sample)
    if not trials:
        message = "leanlstm: the model takes no made-up input, so pass a sample to have it compared with its source"
        warnings.warn(message, stacklevel=4)
    return chain(trials, varied_trials(source, trials))


def _compare(engine: PackedGraph, trials: Iterable[Trial]) -> None:
    for label, feeds, expected, _, advice in trials:
        try:
            found = engine.run({name: np.array(each, order="C") for name, each in feeds.items()})
            problem = mismatch([port.name for port in engine.outputs], found or [], expected, "the engine")
        except ValueError as error:
            problem = str(error)
        if problem:
            raise ValueError(f"it gives other answers there for {label}: {problem}{advice}")


@contextmanager
def _refusing(host: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"the model cannot run wholly in the engine, as {error}; {REMEDY.format(host)}") from None
