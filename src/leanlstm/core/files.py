"""The file format: safetensors with a version, a manifest and a checksum. See docs/file-format.md.

Reading parses JSON and copies numbers. It runs no code and needs no framework.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from leanlstm.core.arrays import Array
from leanlstm.core.atomic import PathLike, write_atomically
from leanlstm.core.manifest import Builder, Describer, check_fields
from leanlstm.core.network import Part

FORMAT = "leanlstm"
VERSION = 1
DTYPES = (
    *("bool", "float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)

SIZE_BYTES = 8  # a safetensors file opens with the size of its JSON header
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
PICKLE_MAGIC = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")  # torch.save wraps its own in a zip


class FormatError(ValueError):
    """A file is damaged, is not leanlstm's, or needs a newer leanlstm."""


@dataclass(frozen=True, eq=False)
class Archive:
    """What one file holds.

    Args:
        parts: networks and standalone maps, by the name of the module that each came from.
        tensors: the model's other parameters and buffers.
        notes: anything that JSON can hold.
    """

    parts: dict[str, Part]
    tensors: dict[str, Array] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)


def write_archive(archive: Archive, path: PathLike) -> None:
    """Writes `archive` to `path`. If that fails, a file that was there is still whole."""
    describer = Describer()
    parts = {}
    for index, (name, part) in enumerate(archive.parts.items()):
        if not isinstance(name, str) or not isinstance(part, Part):
            raise TypeError(f"parts must map names to a Network or an Affine, not {name!r} to {type(part).__name__}")
        parts[name] = describer.part(part, f"parts/{index}")
    tensors = {name: f"tensors/{name}" for name in archive.tensors}
    named = describer.arrays | {tensors[name]: tensor for name, tensor in archive.tensors.items()}
    arrays = {name: _storable(name, array) for name, array in named.items()}
    try:
        manifest = json.dumps({"parts": parts, "tensors": tensors, "notes": archive.notes}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise type(error)(f"the notes cannot be saved as JSON: {error}") from None
    metadata = {"format": FORMAT, "version": str(VERSION), "manifest": manifest, "sha256": checksum(manifest, arrays)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read_archive(path: PathLike) -> Archive:
    """Reads what `write_archive` wrote, or raises `FormatError` with the reason. A missing file is an `OSError`."""
    try:
        return _read(path)
    except (ValueError, TypeError, RecursionError) as error:
        raise FormatError(f"cannot load {os.fspath(path)}: {error}") from None


def checksum(manifest: str, arrays: Mapping[str, Array]) -> str:
    """SHA-256 of the manifest and of every array's name, type, shape and bytes."""
    pieces: list[bytes | memoryview] = [manifest.encode()]
    for name, array in sorted(arrays.items()):
        shape = ",".join(map(str, array.shape))
        pieces += [name.encode(), array.dtype.name.encode(), shape.encode(), array.reshape(-1).view(np.uint8).data]
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(len(piece).to_bytes(8, "little"))  # so that no byte can move from one piece to the next
        digest.update(piece)
    return digest.hexdigest()


def _storable(name: str, array: Array) -> Array:
    """safetensors writes an array's memory as it lies, whatever its strides."""
    if not isinstance(array, np.ndarray | np.generic) or array.dtype.name not in DTYPES:
        found = array.dtype.name if isinstance(array, np.ndarray) else type(array).__name__
        raise TypeError(f"{name} must be a NumPy array of {', '.join(DTYPES)}; not {found}")
    return np.asarray(array, dtype=array.dtype.newbyteorder("<"), order="C")


def _read(path: PathLike) -> Archive:
    if os.path.isdir(path):
        raise ValueError("it is a directory; give the path of a file that leanlstm.save wrote")
    # Read, not mapped: a mapped file that another process truncates ends this one with a bus error.
    with open(path, "rb") as file:
        head = file.read(SIZE_BYTES + 1)
        head += file.read(_header_size(head) - 1)
        metadata = _metadata(head)
        content = head + file.read()
    try:
        arrays = safetensors.numpy.load(content)
    except (SafetensorError, KeyError, ValueError) as error:  # KeyError: a type that NumPy lacks
        raise ValueError(f"it is damaged or cut short ({error})") from None
    del content
    if checksum(metadata["manifest"], arrays) != metadata["sha256"]:
        raise ValueError("it is damaged: its checksum does not match its contents")
    return _build(json.loads(metadata["manifest"]), arrays)


def _header_size(start: bytes) -> int:
    size = int.from_bytes(start[:SIZE_BYTES], "little")
    if start[SIZE_BYTES:] == b"{" and 0 < size <= MAX_HEADER_BYTES:
        return size
    if not start:
        raise ValueError("it is empty")
    if start.startswith(PICKLE_MAGIC):
        raise ValueError(
            "it is a pickle or a zip archive, as torch.save writes, and to open one can run code; "
            "load it into its model with PyTorch, then use leanlstm.accelerate and leanlstm.save"
        )
    raise ValueError("it is not a safetensors file, or its start is damaged")


def _metadata(head: bytes) -> dict[str, str]:
    """The header's metadata, once it shows the file to be leanlstm's and of a version that this code reads."""
    try:
        metadata = json.loads(head[SIZE_BYTES:]).get("__metadata__")
    except ValueError:
        raise ValueError("its header is damaged or cut short") from None
    if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
        raise ValueError(
            "it is a safetensors file, but not one that leanlstm wrote; "
            "load it into its model, then use leanlstm.accelerate and leanlstm.save"
        )
    version = metadata.get("version")
    if not isinstance(version, str) or not version.isdecimal() or int(version) < 1:
        raise ValueError(f"it is damaged: its format version is {version!r}")
    if int(version) > VERSION:
        raise ValueError(f"it has format version {version}, newer than version {VERSION}; upgrade leanlstm")
    for key in ("manifest", "sha256"):
        if not isinstance(metadata.get(key), str):
            raise ValueError(f"it is damaged: its header lacks {key!r}")
    return metadata


def _build(manifest: Any, arrays: Mapping[str, Array]) -> Archive:
    sections = ("parts", "tensors", "notes")
    check_fields(manifest, "the manifest", required=sections)
    for section in sections:
        if not isinstance(manifest[section], dict):
            raise ValueError(f"the manifest's {section!r} must be a JSON object")
    builder = Builder(arrays)
    parts = {}
    for name, entry in manifest["parts"].items():
        try:
            parts[name] = builder.part(entry)
        except (ValueError, TypeError) as error:
            raise ValueError(f"in part {name!r}, {error}") from None
    tensors = {name: builder.array(key).copy() for name, key in manifest["tensors"].items()}
    return Archive(parts, tensors, manifest["notes"])
