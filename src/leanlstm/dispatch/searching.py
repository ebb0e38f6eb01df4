"""Gives `optimize` the host that suits its model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, cast

from leanlstm import search, sources
from leanlstm.calls.streaming import AUTO
from leanlstm.core import Plan
from leanlstm.core.patterns import Patterns
from leanlstm.formats.file_kinds import ONLY_AS_MODELS
from leanlstm.models import Model
from leanlstm.runtime import PackedGraph
from leanlstm.runtime.model import PackedModel

if TYPE_CHECKING:
    from leanlstm.search.hosts.graph_training import GraphTraining


def optimize(
    model: Any,
    job: search.Job,
    *,
    call: Callable[[Any, Any], Any] | None,
    state: Mapping[str, str] | Literal["auto"] | None,
    include: Patterns,
    exclude: Patterns,
    inplace: bool,
    session_options: Any,
    device: Any,
    dynamic_shapes: Any,
) -> search.Result:
    clock, threads, kind = search.Clock(job.minutes), job.threads, sources.kind_of(model)
    streams, pairs = state == AUTO, None if state == AUTO else cast("Mapping[str, str] | None", state)
    needs_engine = isinstance(model, PackedModel) or kind in ONLY_AS_MODELS  # nothing else runs it
    is_onnx = sources.is_onnx(model) and not needs_engine
    sources.check_session_options(session_options, for_onnx=is_onnx)
    sources.check_dynamic_shapes(model, dynamic_shapes)
    if device is not None and job.train is None and (needs_engine or is_onnx):
        raise ValueError("device= says where to fine-tune, and an ONNX or Keras file or a Model needs train= for that")

    if needs_engine or (is_onnx and streams):
        if inplace or include is not None or exclude is not None:
            raise ValueError("inplace=, include= and exclude= do not apply to a Model, a Keras file or state='auto'")
        from leanlstm.search.hosts.model import ModelHost

        graph, kept = sources.graph_of(model, kind, state=AUTO if streams else None)
        whole = Model._from_engine(PackedGraph.of(graph, threads=threads), kept, threads)
        engine = ModelHost(
            whole, call=call, state=pairs, source=model, training=graph_training(job.train, device, job.plan)
        )
        return search.optimize(engine, job, clock)

    options: dict[str, Any] = {"call": call, "include": include, "exclude": exclude, "threads": threads}
    if is_onnx:
        sources.onnx(model, inplace=inplace)
        from leanlstm.search.hosts.onnx import OnnxHost

        options["training"] = graph_training(job.train, device, job.plan)
        session = OnnxHost(model, state=pairs, timed=job.plan is None, options=session_options, **options)
        return replace(search.optimize(session, job, clock), _state=state)

    if pairs is not None:
        raise ValueError("state= names the inputs and outputs of an ONNX model; for a PyTorch one, carry it in call=")
    if sources.pytorch(model).may_have_its_own_cell(model) and include is exclude is None:
        from leanlstm.search.hosts.loops import LoopHost

        loops = LoopHost(model, call, threads, dynamic_shapes, graph_training(job.train, device, job.plan))
        return replace(search.optimize(loops, job, clock), _whole=loops.result, _state=state)
    from leanlstm.search.hosts.pytorch import TorchHost

    with TorchHost(model, inplace=inplace, device=device, **options) as host:
        return replace(search.optimize(host, job, clock), _state=state, _dynamic_shapes=dynamic_shapes)


def graph_training(train: object, device: Any = None, plan: Plan | None = None) -> "GraphTraining | None":
    """None without `train`, so that a search of a file need not import torch."""
    if train is None:
        return None
    if find_spec("torch") is None:
        raise ModuleNotFoundError("fine-tuning needs PyTorch: pip install 'leanlstm[torch]'", name="torch")
    from leanlstm.search.hosts.graph_training import GraphTraining

    return GraphTraining(device, plan)
