"""ONNX's operators in terms of ours. Each raises ValueError for what it cannot give exactly.

An operator that is not here is taken apart by the standard's own definition of it, if that has one.
"""

from leanlstm.formats.onnx.translations import arithmetic, movement, reductions, sequences, signals, weights
from leanlstm.formats.onnx.translations.node import DTYPES, Translation, Translator, array_of, dtype_of

TRANSLATIONS: dict[str, Translator] = {
    name: each
    for kind in (arithmetic, movement, reductions, sequences, signals, weights)
    for name, each in kind.TRANSLATIONS.items()
}

__all__ = ["DTYPES", "TRANSLATIONS", "Translation", "array_of", "dtype_of"]
