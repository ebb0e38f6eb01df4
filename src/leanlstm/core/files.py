"""The file format: safetensors with a version, a manifest and a checksum. See docs/file-format.md.

The native loader reads and checks a file. That runs no code from it, and needs no framework.
"""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from leanlstm import _native
from leanlstm.core.arrays import Array
from leanlstm.core.cells import Kind
from leanlstm.core.format.atomic import PathLike, write_atomically
from leanlstm.core.format.container import Format, FormatError, from_buffers, to_buffers
from leanlstm.core.format.manifest import Builder, Describer, Entry, kind_of
from leanlstm.core.network import Part

MODEL = Format("leanlstm", 1, "leanlstm", "load it into its model, then use leanlstm.accelerate and leanlstm.save")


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
    write_atomically(path, sealed(archive))


def sealed(archive: Archive) -> bytes:
    """The content of its file."""
    describer = Describer()
    parts = {}
    described: dict[Part, Any] = {}  # one part may go by several names
    for index, (name, part) in enumerate(archive.parts.items()):
        if not isinstance(name, str) or not isinstance(part, Part):
            raise TypeError(f"parts must map names to a Network or an Affine, not {name!r} to {type(part).__name__}")
        parts[name] = described[part] = described.get(part) or describer.part(part, f"parts/{index}")
    tensors = {name: f"tensors/{name}" for name in archive.tensors}
    named = describer.arrays | {tensors[name]: tensor for name, tensor in archive.tensors.items()}
    try:
        manifest = json.dumps({"parts": parts, "tensors": tensors, "notes": archive.notes}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise type(error)(f"the notes cannot be saved as JSON: {error}") from None
    try:
        _native.check_limits(manifest, to_buffers(named))
    except ValueError as error:
        raise ValueError(f"the model is not saved, since it could not be loaded: {error}") from None
    return MODEL.seal(manifest, named)


def digest_of(archive: Archive) -> str:
    """The checksum of its file."""
    return _native.ModelFile(io.BytesIO(sealed(archive))).digest


class ModelFile:
    """A file that has passed every check, as the native loader holds it. See `read_archive` for the errors."""

    def __init__(self, path: PathLike, content: bytes | None = None) -> None:
        """`content` is that of a file which lies inside the one at `path`."""
        self._path = path
        with self.reading():
            if os.path.isdir(path):
                raise ValueError("it is a directory; give the path of a file that leanlstm.save wrote")
            with open(path, "rb") if content is None else io.BytesIO(content) as file:
                self.native = _native.ModelFile(file)
            self._manifest = json.loads(self.native.manifest)
        self.entries: dict[str, Entry] = self._manifest["parts"]
        self.notes: dict[str, Any] = self._manifest["notes"]

    @property
    def kinds(self) -> dict[str, Kind]:
        """Of its networks, by name."""
        return {name: kind_of(each["layers"][0][0]) for name, each in self.entries.items() if each["kind"] == "network"}

    def archive(self) -> Archive:
        parts = {}
        built: dict[str, Part] = {}
        with self.reading():
            arrays = from_buffers(self.native.arrays())
            for name, entry in self.entries.items():
                text = json.dumps(entry)
                parts[name] = built[text] = built.get(text) or Builder(arrays).part(entry)
            tensors = {name: tensor.copy() for name, tensor in self.tensors().items()}
        return Archive(parts, tensors, self.notes)

    def tensors(self) -> dict[str, Array]:
        """Read-only views, which keep the whole file in memory."""
        arrays = from_buffers(self.native.arrays())
        return {name: arrays[key] for name, key in self._manifest["tensors"].items()}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """What goes wrong inside it is the file's fault."""
        try:
            yield
        except (ValueError, TypeError, LookupError) as error:
            raise FormatError(f"cannot load {os.fspath(self._path)}: {error}") from None
        except RecursionError:
            raise FormatError(f"cannot load {os.fspath(self._path)}: its JSON is nested too deeply") from None


def read_archive(path: PathLike) -> Archive:
    """Reads what `write_archive` wrote, or raises `FormatError` with the reason. A missing file is an `OSError`."""
    return ModelFile(path).archive()
