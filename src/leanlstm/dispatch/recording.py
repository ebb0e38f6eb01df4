"""Gives the model of a search's result the record that its files will hold."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

from leanlstm import sources
from leanlstm.core.files import sealed
from leanlstm.core.provenance import Provenance
from leanlstm.runtime.model import PackedModel

if TYPE_CHECKING:
    from leanlstm.search import Result


class Source(NamedTuple):
    kind: str
    sha256: str


def source_of(model: Any) -> Source:
    """Take it before the search, which may change the model. What is no model is left for the search to refuse."""
    if (kind := sources.kind_of(model)) is not None:
        with open(model, "rb") as file:
            return Source(kind, hashlib.file_digest(file, "sha256").hexdigest())
    if isinstance(model, PackedModel):
        return Source("leanlstm", hashlib.sha256(sealed(model._archive())).hexdigest())
    if isinstance(model, str | os.PathLike) or sources.is_session(model):
        return Source("onnx", "")
    if sources.is_onnx(model):
        content = model if isinstance(model, bytes) else model.SerializeToString()
        return Source("onnx", hashlib.sha256(content).hexdigest())
    return Source("pytorch", sources.pytorch(model).weights_digest(model))


def record(result: "Result", source: Source, measure: str, state: object) -> None:
    """`state` is as the search was given it."""
    model, measured = result._whole or result.model, result.plan.measured
    held_back, score = measured["held_back"], measured["score"] or {}
    provenance = Provenance(
        **measured["machine"],
        measure=measure,
        max_error=held_back["max_error"],
        error=held_back["error"],
        samples=held_back["samples"],
        max_drop=score.get("max_drop"),
        score_before=score.get("before"),
        score_after=score.get("after"),
        source=source.kind,
        source_sha256=source.sha256,
        state=dict(model.state if isinstance(model, PackedModel) else state if isinstance(state, Mapping) else {}),
    )
    if isinstance(model, PackedModel) or sources.is_session(model):
        model._record = asdict(provenance)
    else:
        sources.pytorch(model).set_record(model, asdict(provenance))
