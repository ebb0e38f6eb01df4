"""Tells the kinds of model file apart."""

import zipfile
from pathlib import Path
from typing import Literal

from leanlstm.core.format.container import SIZE_BYTES, is_safetensors

Kind = Literal["onnx", "keras", "leanlstm"]


def kind_of_file(path: Path) -> Kind:
    """ONNX has no signature, so it is whatever is nothing else; its reader says what is wrong with the rest."""
    with path.open("rb") as file:
        head = file.read(SIZE_BYTES + 1)
    if head.startswith(b"\x89HDF") or (head.startswith(b"PK") and _is_keras_zip(path)):
        return "keras"
    if path.name.endswith("weights.json") and head.lstrip().startswith(b"{"):  # the index of sharded weights
        return "keras"
    if is_safetensors(path):
        return "leanlstm"
    return "onnx"


def _is_keras_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "config.json" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError):
        return path.suffix == ".keras"  # whose reader names the damage
