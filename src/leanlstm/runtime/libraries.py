"""The native libraries and the C header that the package carries."""

import sys
from pathlib import Path

from leanlstm import _native

EXTENSION = Path(_native.__file__)
FOLDER = EXTENSION.parent
HEADERS = FOLDER / "include"
IMPORT_LIBRARY = FOLDER / "leanlstm.lib"  # on Windows
OPERATOR_LIBRARY = FOLDER / {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so").format(
    "leanlstm_onnxruntime"
)
