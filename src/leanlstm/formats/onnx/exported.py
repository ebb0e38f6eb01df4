"""What leanlstm adds to the ONNX files that it writes: the record of the search, and the weights of its operator."""

import json

import onnx_ir as ir

from leanlstm.core import Part
from leanlstm.core.files import ModelFile
from leanlstm.core.provenance import Record
from leanlstm.formats.onnx.graphs import own_nodes
from leanlstm.formats.onnx.reading import RECORD_KEY


def with_record(model: ir.Model, record: Record) -> ir.Model:
    """Changes `model`, and returns it."""
    if record is not None:
        model.metadata_props[RECORD_KEY] = json.dumps(record)
    return model


def record_in(model: ir.Model) -> Record:
    """Text that is not JSON stands as itself."""
    text = model.metadata_props.get(RECORD_KEY)
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError):
        return text


def parts_in(model: ir.Model, name: str) -> dict[str, Part]:
    """Those of our operator's nodes. `name` is the file's."""
    parts: dict[str, Part] = {}
    for node in own_nodes(model):
        content = getattr(node.attributes.get("model"), "value", None)
        parts |= ModelFile(name, content if isinstance(content, bytes) else str(content).encode()).archive().parts
    return parts
