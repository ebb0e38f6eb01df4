"""What model files and checkpoints share: safetensors with a version, a JSON manifest and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from leanlstm.core.arrays import Array

DTYPES = (
    *("bool", "float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)

SIZE_BYTES = 8  # a safetensors file opens with the size of its JSON header
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
PICKLE_MAGIC = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")  # torch.save wraps its own in a zip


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
        return safetensors.numpy.save(arrays, metadata | {"sha256": checksum(manifest, arrays)})

    def unseal(self, file: BinaryIO) -> tuple[Any, dict[str, Array]]:
        """The parsed manifest and the arrays, or a ValueError with the reason."""
        # Read, not mapped: a mapped file that another process truncates ends this one with a bus error.
        head = file.read(SIZE_BYTES + 1)
        head += file.read(self._header_size(head) - 1)
        metadata = self._metadata(head)
        try:
            arrays = safetensors.numpy.load(head + file.read())
        except (SafetensorError, KeyError, ValueError) as error:  # KeyError: a type that NumPy lacks
            raise ValueError(f"it is damaged or cut short ({error})") from None
        if checksum(metadata["manifest"], arrays) != metadata["sha256"]:
            raise ValueError("it is damaged: its checksum does not match its contents")
        return json.loads(metadata["manifest"]), arrays

    def _header_size(self, start: bytes) -> int:
        size = int.from_bytes(start[:SIZE_BYTES], "little")
        if start[SIZE_BYTES:] == b"{" and 0 < size <= MAX_HEADER_BYTES:
            return size
        if not start:
            raise ValueError("it is empty")
        if start.startswith(PICKLE_MAGIC):
            raise ValueError(
                f"it is a pickle or a zip archive, as torch.save writes, and to open one can run code; {self.remedy}"
            )
        raise ValueError("it is not a safetensors file, or its start is damaged")

    def _metadata(self, head: bytes) -> dict[str, str]:
        """The header's metadata, once it shows the file to be of this format and of a version that this code reads."""
        try:
            metadata = json.loads(head[SIZE_BYTES:]).get("__metadata__")
        except ValueError:
            raise ValueError("its header is damaged or cut short") from None
        if not isinstance(metadata, dict) or metadata.get("format") != self.name:
            raise ValueError(f"it is a safetensors file, but not one that {self.writer} wrote; {self.remedy}")
        version = metadata.get("version")
        if not isinstance(version, str) or not version.isdecimal() or int(version) < 1:
            raise ValueError(f"it is damaged: its format version is {version!r}")
        if int(version) > self.version:
            raise ValueError(f"it has format version {version}, newer than version {self.version}; upgrade leanlstm")
        for key in ("manifest", "sha256"):
            if not isinstance(metadata.get(key), str):
                raise ValueError(f"it is damaged: its header lacks {key!r}")
        return metadata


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
