"""The verdict of `inspect`: a few seconds of timing in place of a search."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from leanlstm.calls.feeds import Feeder
from leanlstm.calls.sessions import ModelSession, Runnable
from leanlstm.calls.tapping import alone, tapped
from leanlstm.compress import rewrite_part
from leanlstm.core import Recipe
from leanlstm.inspection import verdict
from leanlstm.inspection.verdict import Cost, Verdict
from leanlstm.machine import changing, laps, race
from leanlstm.runtime import PackedAffine, PackedNetwork
from leanlstm.runtime.model import PackedModel
from leanlstm.search.hosts.model import ModelHost
from leanlstm.search.hosts.protocol import Host
from leanlstm.search.samples import as_request

SECONDS, ROUNDS, MOST_RUNS = 0.5, 5, 30
INT8 = Recipe("int8")


def of_onnx(path: Any, sample: Any) -> Verdict:
    from leanlstm.formats.onnx.profiling import costs_of
    from leanlstm.formats.onnx.survey import survey
    from leanlstm.search.hosts.onnx import OnnxHost

    found = survey(path)
    original = found.session({}, 1)
    feeds = _feeds(original, sample)
    seconds = race({"": changing(partial(original.call, feeds), feeds.values())}, seconds=SECONDS / 2)[""]
    costs = costs_of(found, lambda session: session.call(feeds), _runs(seconds))
    if not (found.targets or found.spelled_out):
        costs = [each._replace(in_engine=False) for each in costs]
        return Verdict.of(seconds, costs, "it has no recurrent node that can be converted", None)
    host = OnnxHost(path)
    try:
        host.first_call(feeds)
    except ValueError as error:
        return Verdict.of(seconds, costs, str(error).partition("\n")[0], None)
    return Verdict.of(seconds, costs, host.obstacle, _gain_in_int8(host, feeds))


def of_pytorch(model: Any, sample: Any, whole: Callable[[Any, Recipe], Callable[..., Any]]) -> Verdict:
    """`whole` makes a Model of it."""
    from leanlstm.pytorch.profiling import costs_of
    from leanlstm.pytorch.survey import may_have_its_own_cell
    from leanlstm.search.hosts.loops import LoopHost
    from leanlstm.search.hosts.pytorch import TorchHost

    with nullcontext(LoopHost(model)) if may_have_its_own_cell(model) else TorchHost(model) as host, host.threads():
        sample = as_request(host, sample, "the sample")
        if host.gains_only_as_a_model:
            host.first_call(sample)
        run = host.timed(sample)
        seconds = race({"": run}, seconds=SECONDS / 2)[""]
        costs = costs_of(host.model, run, _runs(seconds))
        try:
            with warnings.catch_warnings(action="ignore"):
                arrays = host.arrays(sample).values()
                call = changing(partial(whole(sample, INT8), *arrays), arrays)
        except (ValueError, TypeError, ImportError) as error:
            return Verdict.of(seconds, costs, str(error).partition("\n")[0], _gain_in_int8(host, sample))
        gain = laps({"original": run, "whole": call}, seconds=SECONDS, rounds=ROUNDS).gain("whole", "original")
        return replace(Verdict.of(seconds, costs, None, gain.ratio), only_as_a_model=host.gains_only_as_a_model)


def of_model(model: PackedModel, sample: Any) -> Verdict:
    stateless = model._from_engine(model._engine, None, model.threads)
    return of_session(ModelSession(model), sample, None, ModelHost(stateless))


def of_session(session: Runnable, sample: Any, obstacle: str | None, host: Host | None = None) -> Verdict:
    """Of what is in the engine already. A convolution counts as the linear layer that it is there."""
    feeds = _feeds(session, sample)
    with tapped(session) as calls:
        session.call(feeds)
    kinds = {verdict.RECURRENT: PackedNetwork, verdict.LINEAR: PackedAffine}
    contestants = {kind: alone(session, calls, packed) for kind, packed in kinds.items()}
    times = race({"": changing(partial(session.call, feeds), feeds.values()), **contestants}, seconds=SECONDS)
    costs = [Cost(kind, times[kind], True) for kind in kinds]
    rest = Cost(verdict.OTHER, times[""] - sum(each.time for each in costs), False)
    return Verdict.of(times[""], [*costs, rest], obstacle, None if host is None else _gain_in_int8(host, feeds))


def _feeds(session: Runnable, sample: Any) -> Any:
    try:
        (feeds,) = Feeder(session).calls(sample)
        session.call(feeds)
    except ValueError as error:
        raise ValueError(f"the sample does not fit the model: {error}") from None
    return feeds


def _gain_in_int8(host: Host, sample: Any) -> float:
    forms = {"original": {}, "int8": {name: rewrite_part(part, INT8) for name, part in host.parts.items()}}
    calls = dict.fromkeys(forms, host.timed(sample))
    return (
        laps(calls, seconds=SECONDS, rounds=ROUNDS, prepare=lambda key: host.use(forms[key]))
        .gain("int8", "original")
        .ratio
    )


def _runs(seconds: float) -> int:
    return max(2, min(MOST_RUNS, int(SECONDS / seconds)))
