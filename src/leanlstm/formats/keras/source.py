"""Opens each kind of Keras file: HDF5, an index of its shards, or a zip archive that holds either."""

import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from leanlstm.core.format.atomic import PathLike
from leanlstm.formats.keras.hdf5 import Hdf5, most_unpacked
from leanlstm.formats.keras.index import Index

HDF5_MAGIC, ZIP_MAGIC = b"\x89HDF\r\n\x1a\n", b"PK\x03\x04"
WEIGHTS, INDEX, CONFIG, METADATA = "model.weights.h5", "model.weights.json", "config.json", "metadata.json"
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

    @property
    def release(self) -> tuple[int, int]:
        return self.major, self.minor

    @property
    def is_standalone(self) -> bool:
        """Whether it is of the time before Keras became a part of TensorFlow."""
        return self.release < (2, 4) and not self.in_tensorflow


class Source(NamedTuple):
    """A file of weights alone has no `config`, and may have no `version`. `indexed` weights are all of their shards."""

    weights: Hdf5
    config: Any
    version: Version | None
    indexed: bool


@contextmanager
def opened(file: IO[bytes], path: Path) -> Iterator[Source]:
    magic, size = file.read(len(HDF5_MAGIC)), os.fstat(file.fileno()).st_size
    config = version = index = None
    with ExitStack() as stack:
        if magic == HDF5_MAGIC:
            files = [file]
        elif magic.startswith(ZIP_MAGIC):
            with zipfile.ZipFile(file) as archive:
                config, version, index = _describe(archive, size)
                files = _unzip(archive, index.shards if index else [WEIGHTS], size, stack)
        elif magic.lstrip().startswith(b"{"):
            index = read_index(path)
            files = [stack.enter_context(_open_shard(path.with_name(name))) for name in index.shards]
            size = sum(os.fstat(each.fileno()).st_size for each in files)
        else:
            kinds = "HDF5 (.h5), a zip archive (.keras) nor an index of shards (.weights.json)"
            raise ValueError(f"it is neither {kinds}" if magic else "it is empty")
        weights = stack.enter_context(closing(Hdf5(files, size)))
        if index:
            index.check(weights)
        elif magic == HDF5_MAGIC:
            config, version = weights.text((), "model_config"), weights.text((), "keras_version")
        described = None if config is None else _parsed(config)
        yield Source(weights, described, None if version is None else Version.of(version), index is not None)


def read_index(path: Path) -> Index:
    if (size := path.stat().st_size) > MOST_JSON_BYTES:
        raise ValueError(f"it is too large: it has {size:,} bytes of JSON")
    return Index.of(_parsed(path.read_text("utf-8")))


def check_is_file(path: PathLike) -> None:
    if os.path.isdir(path):
        raise ValueError("it is a directory; save a SavedModel again as .keras or .h5, or convert it to ONNX")
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError("it is not a regular file")


def _open_shard(path: Path) -> IO[bytes]:
    if not path.is_file():
        raise ValueError(f"its shard {path.name!r} is not a file beside it")
    return path.open("rb")


def _describe(archive: zipfile.ZipFile, size: int) -> tuple[str, Any, Index | None]:
    """The configuration, the version, and the index if the weights are sharded."""
    is_sharded = INDEX in archive.namelist()
    for name in (CONFIG, METADATA, *[INDEX] * is_sharded):
        _check_members(archive, [name], min(MOST_JSON_BYTES, most_unpacked(size)))
    index = Index.of(_parsed(_text_of(archive, INDEX))) if is_sharded else None
    return _text_of(archive, CONFIG), _parsed(_text_of(archive, METADATA)).get("keras_version", "missing"), index


def _unzip(archive: zipfile.ZipFile, names: list[str], size: int, stack: ExitStack) -> list[IO[bytes]]:
    """HDF5 seeks, which is slow within a zip."""
    _check_members(archive, names, min(MOST_MEMBER_BYTES, most_unpacked(size)))
    files: list[IO[bytes]] = []
    for name in names:
        files.append(stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        with archive.open(name) as packed:
            shutil.copyfileobj(packed, files[-1])
    return files


def _check_members(archive: zipfile.ZipFile, names: list[str], room: int) -> None:
    present = set(archive.namelist())
    for name in names:
        if name not in present:
            raise ValueError(f"it is a zip archive without {name}, so not a .keras file with HDF5 weights")
        member = archive.getinfo(name)
        if (room := room - member.file_size) < 0:
            raise ValueError(f"it is too large: {name} unpacks to {member.file_size:,} bytes")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack without a bound
            raise ValueError(f"{name} is compressed in a way that Keras does not use")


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
