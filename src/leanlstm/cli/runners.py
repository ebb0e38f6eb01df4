"""Model files of any kind, opened so that two can be run on the same samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from leanlstm import api, sources
from leanlstm.calls.feeds import Feeder, Feeds
from leanlstm.calls.sessions import ModelSession, Runnable
from leanlstm.cli import models
from leanlstm.cli.common import CommandError
from leanlstm.core.provenance import Record


@dataclass(frozen=True)
class Runner:
    """`probe` is as `session`, but with its recurrent layers in the engine, as reading samples needs."""

    path: Path
    session: Runnable
    probe: Runnable
    state: dict[str, str]
    record: Record

    @cached_property
    def feeder(self) -> Feeder:
        try:
            return Feeder(self.session, self.state)
        except ValueError as error:
            raise CommandError(f"{self.path}: {error}") from None

    @property
    def outputs(self) -> list[str]:
        return [each.name for each in self.session.get_outputs()]

    def run(self, calls: list[Feeds], index: int) -> list[list[Any]]:
        """The outputs of each call of one sample."""
        try:
            return self.feeder.run(self.session, self.feeder.calls(calls if self.state else calls[0]))
        except ValueError as error:
            raise CommandError(f"{self.path} does not run on sample {index}: {error}") from None


def open_runner(path: Path, threads: int) -> Runner:
    if (kind := models.kind_of(path)) == "onnx":
        return _open_onnx(path, threads)
    model = models.open_saved(path, threads) if kind == "leanlstm" else api.Model(path, threads=threads)
    if isinstance(model, dict):
        raise CommandError(f"{path} holds only layers, which cannot run alone; save a leanlstm.Model in its place")
    session, state = (ModelSession(model), model.state) if isinstance(model, api.Model) else (model, {})
    return Runner(path, session, session, state, model._record)


def _open_onnx(path: Path, threads: int) -> Runner:
    """It runs in ONNX Runtime, just as it is written."""
    onnx = sources.onnx()
    from leanlstm.formats.onnx.exported import record_in
    from leanlstm.formats.onnx.graphs import own_nodes
    from leanlstm.formats.onnx.reading import read_model
    from leanlstm.formats.onnx.survey import survey

    model = read_model(path, as_exported=True)
    probe = session = onnx.Session(model, threads=threads)
    if not own_nodes(model):
        probe = (found := survey(path)).session(found.networks, threads)
    return Runner(path, session, probe, {}, record_in(model))


def paired(
    original: Runner, fast: Runner, given: Mapping[str, str] | None, recorded: Mapping[str, str]
) -> tuple[Runner, Runner]:
    """With the state that each is to carry. `fast` may have more than the original, as `--state auto` adds."""
    inputs = {each.name for each in original.session.get_inputs()}
    own = fast.state or recorded
    added = {output: name for output, name in own.items() if name not in inputs}
    shared = dict(given or {output: name for output, name in own.items() if name in inputs} or original.state)
    original, fast = replace(original, state=shared), replace(fast, state=added | shared)

    taken = [[each.name for each in one.session.get_inputs()] for one in (original, fast)]
    _require_same("inputs", original, taken[0], fast, [name for name in taken[1] if name not in added.values()])
    _require_same("outputs", original, original.outputs, fast, [name for name in fast.outputs if name not in added])
    return original, fast


def require_same_shapes(original: Runner, expected: Sequence[Any], fast: Runner, found: Sequence[Any]) -> None:
    """Of the floating-point outputs of one call."""
    theirs = dict(zip(fast.outputs, found, strict=True))
    for name, array in zip(original.outputs, expected, strict=True):
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.shape != np.shape(theirs[name]):
            raise CommandError(
                f"the output {name} has the shape {array.shape} in {original.path}, "
                f"and {np.shape(theirs[name])} in {fast.path}"
            )


def _require_same(what: str, one: Runner, names: list[str], other: Runner, others: list[str]) -> None:
    if set(names) != set(others):
        raise CommandError(
            f"the {what} differ: {one.path} has {', '.join(names)}, and {other.path} has {', '.join(others)}"
        )
