"""PyTorch's operators in terms of ours. Each takes a Translation and then the operator's own arguments.

One raises ValueError or TypeError for what it cannot give exactly. An operator that is not here is taken apart by
PyTorch's own decomposition, if it has one.
"""

from collections.abc import Callable
from typing import Any

from leanlstm.pytorch.capture.aten import arithmetic, movement, reductions, spectra, weights

TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **arithmetic.TRANSLATIONS,
    **movement.TRANSLATIONS,
    **reductions.TRANSLATIONS,
    **weights.TRANSLATIONS,
}
# Those for an operator that takes or gives a complex tensor.
OF_COMPLEX = spectra.TRANSLATIONS
KNOWN = frozenset({*TRANSLATIONS, *OF_COMPLEX})
# These treat every value alike, whatever the shape.
ELEMENTWISE = frozenset({*arithmetic.TRANSLATIONS, *movement.UNCHANGED})
# And these every row, so they may work on the data of a packed sequence.
ROWWISE = ELEMENTWISE | {"copy_", "embedding", "layer_norm", "linear", "leanlstm.affine"}
# These may take nothing but its shape from a tensor.
READS_ONLY_SHAPES = frozenset(
    {"copy", "copy_", "fill", "zero", *(n for n in TRANSLATIONS if n.endswith(("_like", "_as")))}
)
# ONNX has an operator for each of these, which its runtimes run better than what we compose.
IN_ONNX = (
    frozenset(name for name in TRANSLATIONS if name.startswith("conv") or "_pool" in name or "atan" in name)
    | spectra.TRANSFORMS
)
