"""Opens each kind of model file. Only a file that needs an optional package imports it."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from leanlstm import api, sources
from leanlstm.cli.common import NOTHING_DONE, CommandError
from leanlstm.core import Network, Part
from leanlstm.core.files import ModelFile
from leanlstm.core.format.container import FormatError
from leanlstm.formats.file_kinds import Kind, kind_of_file

if TYPE_CHECKING:
    from leanlstm.formats.onnx import Session


def kind_of(path: Path) -> Kind:
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
        raise CommandError(f"{path} {problem}; a model is an ONNX file, a Keras file, or one that leanlstm saved")
    return kind_of_file(path)


def open_saved(path: Path, threads: int) -> "Session | api.Model | dict[str, Part]":
    """A session or a Model, if the file was saved from one."""
    file = ModelFile(path)
    whole = sources.saved_whole(file, api.Model, threads)
    return file.archive().parts if whole is None else whole


def whole_keras(path: Path, threads: int = 1) -> api.Model | str:
    """The whole model, or why there can be none."""
    try:
        return api.Model(path, threads=threads)
    except FormatError:
        raise
    except ValueError as error:
        return str(error)


def open_keras(path: Path) -> tuple[dict[str, Network], dict[str, str]]:
    """Its recurrent layers, and the reasons for those left out."""
    from leanlstm.formats.keras import read_keras

    networks = read_keras(path)
    return dict(networks), dict(networks.skipped)


def require_lstm(path: Path, found: Mapping[str, object], skipped: Mapping[str, str]) -> None:
    if not found:
        reasons = [f"; {name} {reason}" for name, reason in skipped.items()]
        more = f" (and {len(reasons) - 1} more; see leanlstm inspect)" if reasons[1:] else ""
        raise CommandError(f"{path} has no LSTM that can be converted{''.join(reasons[:1])}{more}", NOTHING_DONE)
