"""Writes standard ONNX, once it has passed the checker and given the model's answers in ONNX Runtime."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from leanlstm.calls.agreement import Trial, first_failure, skips_work, unrounded
from leanlstm.calls.feeds import Feeder, Feeds, Input, inputs_of
from leanlstm.calls.other_values import other_values
from leanlstm.calls.sessions import Runnable
from leanlstm.core import Network, State
from leanlstm.core.format.atomic import PathLike, write_atomically
from leanlstm.formats.onnx.exported import with_record
from leanlstm.formats.onnx.graphs import copied
from leanlstm.formats.onnx.protos import serialised
from leanlstm.formats.onnx.session import Session
from leanlstm.formats.onnx.standard import graph_of_network, graph_of_session
from leanlstm.graph.reference import Nudge
from leanlstm.runtime import PackedNetwork

# For made-up inputs: the first size that a graph leaves open in each, and the others.
SMALL_SIZES = ((1, 5), (3, 3), (5, 1))
FRAME_SIZES = ((1, 256), (1, 512))  # for a model of audio, which takes none of those


def export_session(session: Session, path: PathLike, sample: Any) -> None:
    """Its linear layers are written with the float32 weights that the session's ONNX graph still holds."""
    parts = session.parts
    exact = Session(
        session.read_graph(),
        {name: unrounded(parts[name]) for name in session.node_names},
        options=session.options,
    )
    trials = [
        Trial(each.label, each.feeds, exact.call(each.feeds), None if skips_work(parts.values()) else each.expected)
        for each in _sample_trials(session, sample)
    ]
    trials += made_up_trials(exact)
    if not trials:
        warnings.warn(
            "leanlstm: the model takes no made-up input, so pass a sample to have its export run", stacklevel=3
        )
    model = with_record(graph_of_session(session), session._record)
    write_checked(model, path, chain(trials, varied_trials(exact, trials)), session.options)


def export_network(network: Network, path: PathLike, sample: Any) -> None:
    """`sample` is x, or (x, state)."""
    plain = unrounded(network)
    assert isinstance(plain, Network)
    exact, rng = PackedNetwork(plain), np.random.default_rng(0)

    def outputs(engine: PackedNetwork, x: Any, state: Any = None) -> list[Any]:
        y, last = engine.run(x, state)
        return [y, *last.arrays]

    def trial(label: str, x: Any, state: Any = None, *, real: bool = False) -> Trial:
        expected = outputs(exact, x, state)
        feeds = {"x": x} | ({} if state is None else dict(zip(("h0", "c0"), State.join([state]).arrays, strict=False)))
        return Trial(label, feeds, expected, outputs(PackedNetwork(network), x, state) if real else None)

    trials = []
    if sample is not None:
        given = sample if isinstance(sample, tuple) else (sample,)
        if len(given) not in (1, 2):
            raise ValueError(f"the sample of an engine is x or (x, (h, c)), not a tuple of {len(given)}")
        trials.append(trial("the sample", *given, real=not skips_work([network])))
    state = tuple(0.5 * rng.standard_normal(shape, np.float32) for shape in network.state_shapes(3))
    trials.append(trial("a made-up input", rng.standard_normal((7, 2, network.inputs), np.float32)))
    trials.append(trial("a made-up input and state", rng.standard_normal((4, 3, network.inputs), np.float32), state))
    write_checked(graph_of_network(network), path, trials)


def write_checked(model: ir.Model, path: PathLike, trials: Iterable[Trial], options: Any = None) -> None:
    try:
        onnx.checker.check_model(serialised(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(f"nothing was written, as the graph fails ONNX's checker: {error}") from None
    write_atomically(path, check_file(model, trials, options))


def check_file(model: ir.Model, trials: Iterable[Trial], options: Any = None) -> bytes:
    """The content of its file, once that has passed the trials."""
    session = Session(model, options=options)
    inputs, names = {each.name for each in model.graph.inputs}, [str(each.name) for each in model.graph.outputs]

    def run(on: Session, feeds: Feeds) -> Sequence[Any]:
        return on.call({name: value for name, value in feeds.items() if name in inputs})

    def nearby(feeds: Feeds, nudge: Nudge) -> Sequence[Any]:
        other = copied(model)
        for each in other.graph.initializers.values():
            if (tensor := each.const_value) is not None and tensor.dtype == ir.DataType.FLOAT and tensor.shape.dims:
                each.const_value = ir.Tensor(nudge(tensor.numpy()))
        return run(Session(other, options=options), feeds)

    if failure := first_failure(names, partial(run, session), nearby, trials, "the file"):
        raise ValueError(f"nothing was written, as the export is wrong for {failure}")
    return session.graph


def trials_with(session: Runnable, sample: Any) -> list[Trial]:
    """The made-up ones, and the sample if there is one."""
    return made_up_trials(session) + _sample_trials(session, sample)


def _sample_trials(session: Runnable, sample: Any) -> list[Trial]:
    if sample is None:
        return []
    try:
        (feeds,) = Feeder(session).calls(sample)
        return [Trial("the sample", feeds, session.call(feeds))]
    except ValueError as error:
        raise ValueError(f"the sample does not fit the model: {error}") from None


def made_up_trials(exact: Runnable) -> list[Trial]:
    """Those that the graph accepts, which may be none."""
    return _trials_of_sizes(exact, SMALL_SIZES) or _trials_of_sizes(exact, FRAME_SIZES)


def _trials_of_sizes(exact: Runnable, sizes: Iterable[tuple[int, int]]) -> list[Trial]:
    trials = []
    for first, later in sizes:
        with suppress(ValueError):
            feeds = _made_up_feeds(inputs_of(exact), first, later)
            trials.append(Trial("a made-up input", feeds, exact.call(feeds)))
    return trials


def varied_trials(exact: Session, trials: Iterable[Trial]) -> Iterator[Trial]:
    """With other lengths, masks and flags, which may lead through other nodes. Those that the graph accepts."""
    for trial in trials:
        for name, given in trial.feeds.items():
            for values in other_values(given) if given.dtype.kind != "f" else ():
                if values.dtype.kind != "b" and not values.any():
                    continue  # an integer division by zero ends the process in some releases of ONNX Runtime
                feeds = trial.feeds | {name: values}
                try:
                    expected = exact.call(feeds)
                except ValueError:
                    continue
                yield Trial(f"{trial.label} with other values of {name}", feeds, expected)


def _made_up_feeds(inputs: Mapping[str, Input], first: int, later: int) -> Feeds:
    rng, feeds = np.random.default_rng(0), {}
    for name, each in inputs.items():
        sizes = iter([first])
        shape = [next(sizes, later) if size is None else size for size in each.shape]
        # 1 is valid as a length and as a token.
        values = rng.uniform(0, 1, shape) if each.dtype.kind == "f" else np.ones(shape)
        feeds[name] = np.asarray(values, each.dtype)
    return feeds
