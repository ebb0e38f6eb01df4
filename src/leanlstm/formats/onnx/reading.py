"""Reads an ONNX file, and its external data from its own folder."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx.inliner
import onnx_ir as ir
from google.protobuf.message import Message
from onnx import ModelProto, TensorProto, ValueInfoProto

from leanlstm.core.format.atomic import PathLike
from leanlstm.core.format.container import PICKLE_MAGIC, SIZE_BYTES, FormatError, is_safetensors
from leanlstm.formats.file_kinds import SEARCHED_BYTES, foreign_format, refuse_foreign
from leanlstm.formats.onnx.graphs import own_nodes
from leanlstm.formats.onnx.protos import MOST_BYTES, from_proto, parse
from leanlstm.runtime.onnx_slot import DOMAIN

HDF5_MAGIC = b"\x89HDF"
RECORD_KEY = "leanlstm.provenance"  # among a model's metadata


Source: TypeAlias = PathLike | bytes | ModelProto


def read_model(source: Source, *, as_exported: bool = False) -> ir.Model:
    """A copy with all its data, its functions inlined and its nodes in order. A missing file is an `OSError`.

    Only `as_exported` may it hold our operator, and does it keep the record of a search.
    """
    refuse_foreign(source)
    try:
        if isinstance(source, bytes) and (found := foreign_format(source[:SEARCHED_BYTES], source[-SEARCHED_BYTES:])):
            raise ValueError(f"it is {found}")
        if isinstance(source, str | os.PathLike):
            proto = parse(_content(Path(source)))
            room = MOST_BYTES - os.path.getsize(source)
            for tensor in external_tensors(proto):
                room -= _load_data(tensor, Path(source), room)
        else:
            proto = parse(source if isinstance(source, bytes) else source.SerializeToString())
            if (external := next(external_tensors(proto), None)) is not None:
                raise ValueError(f"the data of {external.name!r} lies in another file; pass the model's path")
        model = from_proto(_inlined(proto))
        model.graph.sort()
        if as_exported:
            return model
        model.metadata_props.pop(RECORD_KEY, None)  # it would not be true of what is made from the model
        if own_nodes(model):
            raise ValueError("it holds leanlstm's own operator already; start from the original model")
        # ONNX Runtime lists every domain that its process knows in the files that it saves.
        model.opset_imports.pop(DOMAIN, None)
        return model
    except ValueError as error:
        raise FormatError(f"cannot read {name_of(source)}: {error}") from None


def name_of(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the ONNX model"


def external_tensors(message: Message) -> Iterator[TensorProto]:
    """Wherever they are: in initializers, sparse ones, attributes, subgraphs and functions."""
    if isinstance(message, TensorProto):
        yield from [message] if message.data_location == TensorProto.EXTERNAL else ()
    elif not isinstance(message, ValueInfoProto):
        for field, value in message.ListFields():
            for inner in () if field.message_type is None else [value] if isinstance(value, Message) else value:
                yield from external_tensors(inner)


def _content(path: Path) -> bytes:
    if path.exists() and not path.is_file():
        raise ValueError(f"it is {'a directory' if path.is_dir() else 'not a regular file'}; give an ONNX file")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise ValueError(f"it has {size:,} bytes, and an ONNX file can have 2 GiB")
    with open(path, "rb") as file:
        head = file.read(SIZE_BYTES + 1)
        if not head:
            raise ValueError("it is empty")
        if head.startswith(HDF5_MAGIC) or path.suffix == ".keras":
            raise ValueError(
                "it is a Keras file; pass it to leanlstm.Model, or read its recurrent layers with leanlstm.read_keras"
            )
        if head.startswith(PICKLE_MAGIC):
            raise ValueError(
                "it is a pickle or a zip archive, as torch.save writes, and to open one can run code; "
                "load the model in Python and pass that, or export it to ONNX"
            )
        if is_safetensors(path):
            raise ValueError("it is a safetensors file; if leanlstm.save wrote it, open it with leanlstm.load")
        return head + file.read()


def _load_data(tensor: TensorProto, model: Path, room: int) -> int:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, subject = str(entries.get("location", "")), f"the external data of {tensor.name!r}"
    source, home = Path(os.path.realpath(model.parent / location)), Path(os.path.realpath(model.parent))
    # In Hugging Face's cache, the model and its data are both links into one folder.
    is_beside = ".." not in Path(location).parts and source.parent == Path(os.path.realpath(model)).parent
    if os.path.isabs(location) or not (source.is_relative_to(home) or is_beside):
        raise ValueError(f"{subject}, {location!r}, lies outside the model's folder; copy it there")
    if not source.is_file():
        raise ValueError(f"{subject}, {location!r}, is missing from the model's folder")
    size, offset = source.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if offset < 0 or length < 0 or offset + length > size:
        raise ValueError(f"{subject}, {location!r}, is cut short: it has {size:,} bytes of {offset + length:,}")
    if length > room:
        raise ValueError("with its external data it is too large: the limit is 2 GiB")
    with open(source, "rb") as file:
        file.seek(offset)
        tensor.raw_data = file.read(length)
    tensor.data_location = TensorProto.DEFAULT
    tensor.ClearField("external_data")
    return length


def _inlined(model: ModelProto) -> Any:
    try:
        return onnx.inliner.inline_local_functions(model) if model.functions else model
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"its functions cannot be inlined ({error})") from None
