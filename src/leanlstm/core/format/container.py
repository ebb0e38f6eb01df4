"""What model files and checkpoints share: safetensors with a version, a JSON manifest and a checksum.

Python writes them, and the native loader reads and checks them.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
import safetensors.numpy

from leanlstm import _native
from leanlstm.core.arrays import Array
from leanlstm.core.format.atomic import PathLike

DTYPES = (
    *("bool", "float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)

SIZE_BYTES = 8  # a safetensors file opens with the size of its JSON header
PICKLE_MAGIC = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")  # torch.save wraps its own in a zip

Buffers: TypeAlias = dict[str, tuple[str, Any, Any]]
"""Arrays as the extension takes and gives them: by name, the type, the shape and the bytes."""


class FormatError(ValueError):
    """A file is damaged, is not leanlstm's, or needs a newer leanlstm."""


class Format(NamedTuple):
    """`remedy` is said of another program's file."""

    name: str
    version: int
    writer: str
    remedy: str

    def seal(self, manifest: str, named: Mapping[str, Array]) -> bytes:
        arrays = {name: _storable(name, array) for name, array in named.items()}
        metadata = {"format": self.name, "version": str(self.version), "manifest": manifest}
        return _with_sorted_metadata(safetensors.numpy.save(arrays, metadata | {"sha256": checksum(manifest, arrays)}))

    def unseal(self, file: BinaryIO) -> tuple[Any, dict[str, Array]]:
        """The parsed manifest and the arrays, or a ValueError with the reason."""
        container = _native.Container(file, *self)
        arrays = from_buffers(container.arrays())
        return json.loads(container.manifest), {name: array.copy() for name, array in arrays.items()}


def is_safetensors(path: PathLike) -> bool:
    with open(path, "rb") as file:
        head = file.read(SIZE_BYTES + 1)
    return head[SIZE_BYTES:] == b"{" and int.from_bytes(head[:SIZE_BYTES], "little") < os.path.getsize(path)


def to_buffers(arrays: Mapping[str, Array]) -> Buffers:
    storable = {name: _storable(name, array) for name, array in arrays.items()}
    return {name: (each.dtype.name, each.shape, each.reshape(-1).view(np.uint8)) for name, each in storable.items()}


def from_buffers(buffers: Buffers) -> dict[str, Array]:
    """Read-only views."""
    return {name: np.frombuffer(data, dtype).reshape(shape) for name, (dtype, shape, data) in buffers.items()}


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


def _with_sorted_metadata(content: bytes) -> bytes:
    """safetensors writes it in a random order, so that one model would give many files."""
    end = SIZE_BYTES + int.from_bytes(content[:SIZE_BYTES], "little")
    header = json.loads(content[SIZE_BYTES:end])
    header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % SIZE_BYTES)  # which keeps the arrays aligned
    return b"".join([len(text).to_bytes(SIZE_BYTES, "little"), text, memoryview(content)[end:]])


def _storable(name: str, array: Array) -> Array:
    """safetensors writes an array's memory as it lies, whatever its strides."""
    if not isinstance(array, np.ndarray | np.generic) or array.dtype.name not in DTYPES:
        found = array.dtype.name if isinstance(array, np.ndarray) else type(array).__name__
        raise TypeError(f"{name} must be a NumPy array of {', '.join(DTYPES)}; not {found}")
    return np.asarray(array, dtype=array.dtype.newbyteorder("<"), order="C")
