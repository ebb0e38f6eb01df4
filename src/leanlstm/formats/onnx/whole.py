"""An ONNX file or a session as a whole graph for the engine, once that has given the source's answers."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from leanlstm.calls.agreement import Trial, require_agreement, unrounded
from leanlstm.formats.onnx.constants import quiet_options
from leanlstm.formats.onnx.export import trials_with, varied_trials
from leanlstm.formats.onnx.importer import import_graph
from leanlstm.formats.onnx.nodes import is_quantised
from leanlstm.formats.onnx.number_types import dequantise, widen
from leanlstm.formats.onnx.reading import Source
from leanlstm.formats.onnx.session import Session
from leanlstm.formats.onnx.survey import Survey, survey, survey_of
from leanlstm.graph import Graph

REMEDY = "leanlstm.optimize and leanlstm.accelerate leave what the engine lacks to ONNX Runtime"


def graph_of_survey(found: Survey) -> Graph:
    """Raises ValueError, with the reason, if some node cannot run in the engine."""
    if left := [f"{name} {reason}" for name, reason in found.skipped.items() if name not in found.spelled_out]:
        raise ValueError(left[0])
    return import_graph(found.with_operators(found.targets), found.networks | found.converted)


def require_whole(found: Survey) -> None:
    with _refusing():
        graph_of_survey(found)


def checked_graph(source: Source | Session, sample: Any) -> Graph:
    """A session's maps keep their forms. The comparison is made without rounding, where it can be strict."""
    if isinstance(source, Session):
        parts = source.parts
        networks = {name: unrounded(parts[name]) for name in source.node_names}
        found = survey_of(source.read_graph(), networks)
    else:
        parts, found = {}, survey(source)
    for model in filter(None, (found.model, found.unfused)):
        widen(model, keep_ends=False)
        dequantise(model)
    with _refusing():
        graph = graph_of_survey(found)
    # The engine does not round as a quantised node does, so it runs those on both sides.
    quantised = {name: each.network for name, each in found.targets.items() if is_quantised(each.node)}
    options = quiet_options()
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # or it would round the inputs of int8 weights
    trials = _trials(Session(found.with_operators(quantised), found.converted | quantised, options=options), sample)
    with _refusing():
        require_agreement(graph, trials)
    return graph.with_parts(parts)


def _trials(source: Session, sample: Any) -> Iterable[Trial]:
    trials = trials_with(source, sample)
    if not trials:
        message = "leanlstm: the model takes no made-up input, so pass a sample to have it compared with its source"
        warnings.warn(message, stacklevel=5)
    return chain(trials, varied_trials(source, trials))


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"the model cannot run wholly in the engine, as {error}; {REMEDY}") from None
