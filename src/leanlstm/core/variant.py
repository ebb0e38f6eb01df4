"""The ways in which a cell of ONNX or Keras may differ from the plain one."""

from dataclasses import dataclass

from leanlstm.core.arrays import Array

ACTIVATIONS = (
    *("sigmoid", "tanh", "relu", "affine", "leakyrelu", "thresholdedrelu"),
    *("scaledtanh", "hardsigmoid", "elu", "softsign", "softplus"),
)


@dataclass(frozen=True)
class Activation:
    """One of ONNX's, with its `alpha` and `beta` spelled out; those that it does not take are 0."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0


PLAIN_ACTIVATIONS = Activation("sigmoid"), Activation("tanh"), Activation("tanh")


@dataclass(frozen=True, eq=False)
class Variant:
    """Args:
    activations: of the three gates, of the candidate, and of the cell on its way out.
    clip: the limit on what the gates' and the candidate's activations are given, peepholes included.
    peepholes: float32, (3, units), for the input, forget and output gates. The last sees the new cell.
    coupled: the forget gate is 1 less the input gate.
    """

    activations: tuple[Activation, Activation, Activation] = PLAIN_ACTIVATIONS
    clip: float | None = None
    peepholes: Array | None = None
    coupled: bool = False
