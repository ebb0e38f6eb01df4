"""The file format: safetensors with a version, a manifest and a checksum. See docs/file-format.md.

Reading parses JSON and copies numbers. It runs no code and needs no framework.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from leanlstm.core.arrays import Array
from leanlstm.core.atomic import PathLike, write_atomically
from leanlstm.core.container import Format, FormatError
from leanlstm.core.limits import check_growth
from leanlstm.core.manifest import Builder, Describer, check_fields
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
        check_growth([parts, tensors], {name: each for name, each in named.items() if hasattr(each, "nbytes")})
    except ValueError as error:
        raise ValueError(f"the model is not saved, since it could not be loaded: {error}") from None
    try:
        manifest = json.dumps({"parts": parts, "tensors": tensors, "notes": archive.notes}, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise type(error)(f"the notes cannot be saved as JSON: {error}") from None
    write_atomically(path, MODEL.seal(manifest, named))


def read_archive(path: PathLike) -> Archive:
    """Reads what `write_archive` wrote, or raises `FormatError` with the reason. A missing file is an `OSError`."""
    try:
        if os.path.isdir(path):
            raise ValueError("it is a directory; give the path of a file that leanlstm.save wrote")
        with open(path, "rb") as file:
            return _build(*MODEL.unseal(file))
    except (ValueError, TypeError) as error:
        raise FormatError(f"cannot load {os.fspath(path)}: {error}") from None
    except RecursionError:
        raise FormatError(f"cannot load {os.fspath(path)}: its JSON is nested too deeply") from None


def _build(manifest: Any, arrays: Mapping[str, Array]) -> Archive:
    sections = ("parts", "tensors", "notes")
    check_fields(manifest, "the manifest", required=sections)
    for section in sections:
        if not isinstance(manifest[section], dict):
            raise ValueError(f"the manifest's {section!r} must be a JSON object")
    check_growth([manifest["parts"], manifest["tensors"]], arrays)
    builder = Builder(arrays)
    parts = {}
    built: dict[str, Part] = {}
    for name, entry in manifest["parts"].items():
        try:
            text = json.dumps(entry)
            parts[name] = built[text] = built.get(text) or builder.part(entry)
        except (ValueError, TypeError) as error:
            raise ValueError(f"in part {name!r}, {error}") from None
    tensors = {name: builder.array(key).copy() for name, key in manifest["tensors"].items()}
    return Archive(parts, tensors, manifest["notes"])
