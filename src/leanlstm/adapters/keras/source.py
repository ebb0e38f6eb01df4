"""Opens either kind of Keras file: HDF5, or a zip archive that holds it."""

import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any, NamedTuple

from leanlstm.adapters.keras.hdf5 import Hdf5, most_unpacked
from leanlstm.core.atomic import PathLike

HDF5_MAGIC, ZIP_MAGIC = b"\x89HDF\r\n\x1a\n", b"PK\x03\x04"
WEIGHTS, CONFIG, METADATA = "model.weights.h5", "config.json", "metadata.json"
MOST_JSON_BYTES, MOST_MEMBER_BYTES = 64 << 20, 32 << 30


class Version(NamedTuple):
    major: int
    minor: int
    in_tensorflow: bool

    @classmethod
    def of(cls, text: object) -> "Version":
        found = re.match(r"([23])(?:\.(\d+)|$)", text) if isinstance(text, str) else None
        if found is None:
            raise ValueError(f"the Keras version is {text!r}, and only versions 2 and 3 are read")
        return cls(int(found[1]), int(found[2] or 15), found.string.endswith("-tf"))  # a bare 2 is its last release


class Source(NamedTuple):
    """A file of weights alone has no `config`, and may have no `version`."""

    weights: Hdf5
    config: Any
    version: Version | None


@contextmanager
def opened(file: IO[bytes]) -> Iterator[Source]:
    magic, size = file.read(len(HDF5_MAGIC)), os.fstat(file.fileno()).st_size
    with ExitStack() as stack:
        if magic == HDF5_MAGIC:
            weights = stack.enter_context(closing(Hdf5(file, size)))
            config, version = weights.text((), "model_config"), weights.text((), "keras_version")
        elif magic.startswith(ZIP_MAGIC):
            unpacked = stack.enter_context(tempfile.TemporaryFile())  # HDF5 seeks, which is slow within a zip
            config, version = _unzip(file, size, unpacked)
            weights = stack.enter_context(closing(Hdf5(unpacked, size)))
        else:
            raise ValueError("it is neither HDF5 (.h5) nor a zip archive (.keras)" if magic else "it is empty")
        yield Source(
            weights, None if config is None else _parsed(config), None if version is None else Version.of(version)
        )


def check_is_file(path: PathLike) -> None:
    if os.path.isdir(path):
        raise ValueError("it is a directory; save a SavedModel again as .keras or .h5, or convert it to ONNX")
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError("it is not a regular file")


def _unzip(file: IO[bytes], size: int, weights: IO[bytes]) -> tuple[str, Any]:
    """Returns the configuration and the version."""
    with zipfile.ZipFile(file) as archive:
        for name, limit in ((CONFIG, MOST_JSON_BYTES), (METADATA, MOST_JSON_BYTES), (WEIGHTS, MOST_MEMBER_BYTES)):
            if name not in archive.namelist():
                raise ValueError(f"it is a zip archive without {name}, so not a .keras file with HDF5 weights")
            member = archive.getinfo(name)
            if member.file_size > min(limit, most_unpacked(size)):
                raise ValueError(f"it is too large: {name} unpacks to {member.file_size:,} bytes")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack without a bound
                raise ValueError(f"{name} is compressed in a way that Keras does not use")
        with archive.open(WEIGHTS) as packed:
            shutil.copyfileobj(packed, weights)
        return _text_of(archive, CONFIG), _parsed(_text_of(archive, METADATA)).get("keras_version", "missing")


def _text_of(archive: zipfile.ZipFile, name: str) -> str:
    with archive.open(name) as member:
        return member.read(MOST_JSON_BYTES).decode()


def _parsed(text: str) -> Any:
    if len(text) > MOST_JSON_BYTES:
        raise ValueError(f"it is too large: its configuration has {len(text):,} characters")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is damaged: its configuration cannot be read as JSON ({error})") from None
