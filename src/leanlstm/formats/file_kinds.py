"""Tells the kinds of model file apart."""

import os
import zipfile
from pathlib import Path
from typing import Literal

from leanlstm.core.format.container import SIZE_BYTES, FormatError, is_safetensors

Kind = Literal["onnx", "keras", "nam", "leanlstm"]

ONLY_AS_MODELS = ("keras", "nam")  # they have no host of their own to run in
SEARCHED_BYTES = 1 << 16  # at each end of a JSON file, for the keys that tell whose it is
FLATBUFFERS = {
    b"TFL3": "a TensorFlow Lite model; pass the Keras file that it came from, or convert it to ONNX",
    b"ORTM": "a model in ONNX Runtime's own .ort format; pass the ONNX file that it came from",
}
NAM = "a Neural Amp Modeler (NAM) model; pass it to leanlstm.Model or leanlstm.optimize"
RTNEURAL = "an RTNeural model; pass the PyTorch model that it came from, or its ONNX export"
JSON_MODELS = {
    (b'"architecture"',): NAM,
    (b'"in_shape"',): RTNEURAL,
    (b'"model_data"', b'"state_dict"'): RTNEURAL,
}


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
    return "nam" if _foreign_format_of(path) == NAM else "onnx"


def foreign_format(head: bytes, tail: bytes = b"") -> str | None:
    """What a file that begins and ends so is, with the remedy, if it is a model that leanlstm does not read."""
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return next((name for keys, name in JSON_MODELS.items() if all(key in head + tail for key in keys)), None)
    return FLATBUFFERS.get(head[4:8])


def refuse_foreign(path: object) -> None:
    if not (isinstance(path, str | os.PathLike) and os.path.isfile(path)):
        return
    if (found := _foreign_format_of(Path(path))) is not None and not is_safetensors(path):
        raise FormatError(f"cannot read {os.fsdecode(path)}: it is {found}")


def _foreign_format_of(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(SEARCHED_BYTES)
        file.seek(max(os.path.getsize(path) - SEARCHED_BYTES, 0))
        return foreign_format(head, file.read())


def _is_keras_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "config.json" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError):
        return path.suffix == ".keras"  # whose reader names the damage
