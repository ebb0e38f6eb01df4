"""The ways in which a cell of ONNX or Keras may differ from the plain one."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np

from leanlstm.core.arrays import Array, frozen

# By name, how many of alpha and beta it takes, and what it computes.
_DEFINITIONS: dict[str, tuple[int, Callable[[Array, float, float], Array]]] = {
    "sigmoid": (0, lambda x, a, b: 0.5 + 0.5 * np.tanh(0.5 * x)),
    "tanh": (0, lambda x, a, b: np.tanh(x)),
    "relu": (0, lambda x, a, b: np.maximum(x, 0)),
    "affine": (2, lambda x, a, b: a * x + b),
    "leakyrelu": (1, lambda x, a, b: np.where(x < 0, a * x, x)),
    "thresholdedrelu": (1, lambda x, a, b: np.where(x <= a, 0, x)),
    "scaledtanh": (2, lambda x, a, b: a * np.tanh(b * x)),
    "hardsigmoid": (2, lambda x, a, b: np.clip(a * x + b, 0, 1)),
    "elu": (1, lambda x, a, b: np.where(x < 0, a * np.expm1(np.minimum(x, 0)), x)),
    "softsign": (0, lambda x, a, b: x / (1 + np.abs(x))),
    "softplus": (0, lambda x, a, b: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))),
}

ACTIVATIONS = tuple(_DEFINITIONS)
PEEPHOLES = 3


def _number(value: object, what: str) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{what} must be a number, not {value!r}")
    if not abs(float(value)) <= float(np.finfo(np.float32).max):
        raise ValueError(f"{what} must be finite in float32, not {value!r}")
    return float(value)


@dataclass(frozen=True)
class Activation:
    """One of ONNX's, with its `alpha` and `beta` spelled out; those that it does not take are 0."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        if self.name not in ACTIVATIONS:
            raise ValueError(f"the activation {self.name!r} is not one of {', '.join(ACTIVATIONS)}")
        for index, field in enumerate(("alpha", "beta")):
            object.__setattr__(self, field, value := _number(getattr(self, field), f"the {field} of {self.name}"))
            if value and index >= _DEFINITIONS[self.name][0]:
                raise ValueError(f"{self.name} takes no {field}, but was given {value}")

    def __call__(self, x: Array) -> Array:
        return _DEFINITIONS[self.name][1](x, self.alpha, self.beta)


@dataclass(frozen=True, eq=False)
class Variant:
    """How a cell turns its gates into its new state, if not in the plain way. The meanings are ONNX Runtime's.

    >>> Variant((Activation("hardsigmoid", 0.2, 0.5), Activation("tanh"), Activation("tanh")), clip=3.0)

    Args:
        activations: as many as the kind has: of the gates, of the candidate, and of an LSTM's cell on its way out.
        clip: the limit on what the gates' and the candidate's activations are given, peepholes included.
        peepholes: of an LSTM; float32, (3, units), for the input, forget and output gates. The last sees the new cell.
        coupled: an LSTM's forget gate is 1 less the input gate.
    """

    activations: tuple[Activation, ...]
    clip: float | None = None
    peepholes: Array | None = None
    coupled: bool = False

    def __post_init__(self) -> None:
        given = self.activations
        if not isinstance(given, tuple | list) or {type(each) for each in given} != {Activation}:
            raise TypeError(f"a variant needs a tuple of Activation, not {given!r}")
        object.__setattr__(self, "activations", tuple(given))
        if self.clip is not None:
            object.__setattr__(self, "clip", _number(self.clip, "clip"))
            if self.clip <= 0:
                raise ValueError(f"clip must be positive, not {self.clip}")
        if self.peepholes is not None:
            object.__setattr__(self, "peepholes", frozen(self.peepholes, "the peepholes", ("float32",), 2))
            if len(self.peepholes) != PEEPHOLES:
                raise ValueError(f"the peepholes must have shape ({PEEPHOLES}, units), not {self.peepholes.shape}")
        if not isinstance(self.coupled, bool | np.bool_):
            raise TypeError(f"coupled must be true or false, not {self.coupled!r}")
        object.__setattr__(self, "coupled", bool(self.coupled))

    def activate(self, which: int, sums: Array) -> Array:
        """One of its activations, after the clip."""
        return self.activations[which](sums if self.clip is None else np.clip(sums, -self.clip, self.clip))

    def differences(self, plain: tuple[Activation, ...]) -> list[str]:
        """From the cell that has the `plain` activations and nothing else, as messages name them."""
        found = {
            f"the activations {', '.join(each.name for each in self.activations)}": self.activations != plain,
            "clipping": self.clip is not None,
            "peepholes": self.peepholes is not None,
            "coupled input and forget gates": self.coupled,
        }
        return [name for name, present in found.items() if present]
