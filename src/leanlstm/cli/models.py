"""Tells the kinds of model file apart, and opens them. Only a file that needs an optional package imports it."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from leanlstm.cli.common import NOTHING_DONE, CommandError
from leanlstm.core import Network, Part
from leanlstm.core.files import read_archive
from leanlstm.core.format.container import SIZE_BYTES

if TYPE_CHECKING:
    from leanlstm.adapters.onnx import Session

Kind = Literal["onnx", "keras", "leanlstm"]


def kind_of(path: Path) -> Kind:
    """ONNX has no signature, so it is whatever is nothing else; its reader says what is wrong with the rest."""
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
        raise CommandError(f"{path} {problem}; MODEL is an ONNX file, a Keras file, or one that leanlstm saved")
    with path.open("rb") as file:
        head = file.read(SIZE_BYTES + 1)
    if head.startswith(b"\x89HDF") or (head.startswith(b"PK") and _is_keras_zip(path)):
        return "keras"
    if path.name.endswith("weights.json") and head.lstrip().startswith(b"{"):  # the index of sharded weights
        return "keras"
    if head[SIZE_BYTES:] == b"{" and int.from_bytes(head[:SIZE_BYTES], "little") < path.stat().st_size:
        return "leanlstm"
    return "onnx"


def _is_keras_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "config.json" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError):
        return path.suffix == ".keras"  # whose reader names the damage


def open_saved(path: Path, threads: int) -> "Session | dict[str, Part]":
    """A whole session, if the file was saved from one."""
    archive = read_archive(path)
    if "onnx" not in archive.notes:
        return archive.parts
    from leanlstm.adapters.onnx import from_archive

    return from_archive(archive, None, threads=threads)


def open_keras(path: Path) -> tuple[dict[str, Network], dict[str, str]]:
    """Its recurrent layers, and the reasons for those left out."""
    from leanlstm.adapters.keras import read_keras

    networks = read_keras(path)
    return dict(networks), dict(networks.skipped)


def require_lstm(path: Path, found: Mapping[str, object], skipped: Mapping[str, str]) -> None:
    if not found:
        reasons = [f"; {name} {reason}" for name, reason in skipped.items()]
        more = f" (and {len(reasons) - 1} more; see leanlstm inspect)" if reasons[1:] else ""
        raise CommandError(f"{path} has no LSTM that can be converted{''.join(reasons[:1])}{more}", NOTHING_DONE)
