"""Gives `inspect` the report and the verdict that suit its model."""

import os
from dataclasses import replace
from typing import Any

from leanlstm import sources
from leanlstm.calls.sessions import ModelSession
from leanlstm.core.files import ModelFile
from leanlstm.core.provenance import NOTE
from leanlstm.formats.file_kinds import ONLY_AS_MODELS
from leanlstm.inspection.layers import Inspection, inspect_packed, inspect_parts, with_provenance
from leanlstm.inspection.verdict import Verdict
from leanlstm.models import Model
from leanlstm.runtime.model import PackedModel


def inspect(model: Any, sample: Any) -> Inspection:
    if (kind := sources.kind_of(model)) in ONLY_AS_MODELS:
        model = Model(model)
    elif kind == "leanlstm":
        file = ModelFile(model)
        if (whole := sources.saved_whole(file, Model)) is None:
            if sample is not None:
                raise ValueError(f"a sample needs a whole model, and {model} holds only layers; load it with like=")
            found = inspect_parts(file.archive().parts, {}, os.path.getsize(model), converted=True)
            return with_provenance(found, file.notes.get(NOTE))
        model = whole
    if isinstance(model, PackedModel):
        constants = sum(each.nbytes for each in model._engine.outline().constants.values())
        found = inspect_packed(ModelSession(model), constants, "constants")
    else:
        found = (sources.onnx() if sources.is_onnx(model) else sources.pytorch(model)).inspect(model)
    found = with_provenance(found, sources.record_of(model))
    return found if sample is None else replace(found, verdict=_verdict(model, sample))


def _verdict(model: Any, sample: Any) -> Verdict:
    from leanlstm.search import verdicts

    if isinstance(model, PackedModel):
        return verdicts.of_model(model, sample)
    if sources.is_session(model):
        return verdicts.of_session(model, sample, None if model.engine else "this session leaves some to ONNX Runtime")
    if sources.is_onnx(model):
        return verdicts.of_onnx(model, sample)
    return verdicts.of_pytorch(model, sample, lambda given, recipe: Model(model, given, recipe=recipe))
