"""ONNX files in and out. Importing this package imports onnx, onnx_ir and onnxruntime, and never torch."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read as ONNX Runtime loads

try:
    import onnx as _onnx  # noqa: F401
    import onnx_ir as _onnx_ir  # noqa: F401
    import onnxruntime as _onnxruntime
except ModuleNotFoundError as error:
    message = f"ONNX files need {error.name}: pip install onnx onnx-ir onnxruntime"
    raise ModuleNotFoundError(message, name=error.name) from None

from leanlstm.formats.onnx.conversion import accelerate, inspect
from leanlstm.formats.onnx.export import export_network, export_session
from leanlstm.formats.onnx.operator_export import export_with_operator
from leanlstm.formats.onnx.session import Session, check_options
from leanlstm.formats.onnx.standard import restore
from leanlstm.formats.onnx.storage import from_archive, to_archive
from leanlstm.formats.onnx.whole import checked_graph

_onnxruntime.disable_telemetry_events()

__all__ = [
    "Session",
    "accelerate",
    "check_options",
    "checked_graph",
    "export_network",
    "export_session",
    "export_with_operator",
    "from_archive",
    "inspect",
    "restore",
    "to_archive",
]
