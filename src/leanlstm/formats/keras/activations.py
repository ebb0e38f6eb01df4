"""Keras's activations, as functions and as layers."""

from collections.abc import Callable
from typing import Any

from leanlstm.formats.keras.flows import Flow, Translator, Use
from leanlstm.formats.keras.settings import HARD_SIGMOID_SLOPES, UnsupportedError, activation_name
from leanlstm.graph import layers


def activated(use: Use, x: int, activation: Any) -> int:
    g = use.g
    functions: dict[str, Callable[[], int]] = {
        "linear": lambda: x,
        "relu": lambda: g("maximum", x, 0.0),
        "relu6": lambda: g("minimum", g("maximum", x, 0.0), 6.0),
        "sigmoid": lambda: g("sigmoid", x),
        "log_sigmoid": lambda: layers.negative(g, layers.softplus(g, layers.negative(g, x))),
        "tanh": lambda: g("tanh", x),
        "hard_tanh": lambda: g("minimum", g("maximum", x, -1.0), 1.0),
        "tanh_shrink": lambda: g("subtract", x, g("tanh", x)),
        "exponential": lambda: g("exp", x),
        "softmax": lambda: g("softmax", x, g.constant(-1)),
        "log_softmax": lambda: layers.log_softmax(g, x, -1),
        "leaky_relu": lambda: g("leaky_relu", x, 0.2),
        "hard_sigmoid": lambda: layers.hard_sigmoid(g, x, HARD_SIGMOID_SLOPES[use.version.major], 0.5),
        **dict.fromkeys(["elu", "celu"], lambda: layers.elu(g, x, 1.0)),
        "selu": lambda: g("multiply", layers.elu(g, x, layers.SELU[0]), layers.SELU[1]),
        "gelu": lambda: layers.gelu(g, x),
        "softplus": lambda: layers.softplus(g, x),
        "softsign": lambda: g("divide", x, g("add", layers.absolute(g, x), 1.0)),
        "mish": lambda: g("multiply", x, g("tanh", layers.softplus(g, x))),
        **dict.fromkeys(["silu", "swish"], lambda: g("multiply", x, g("sigmoid", x))),
        **dict.fromkeys(["hard_silu", "hard_swish"], lambda: g("multiply", x, layers.hard_sigmoid(g, x, 1 / 6, 0.5))),
    }
    try:
        return functions[activation_name(activation, functions)]()
    except UnsupportedError as reason:
        use.obstacles.append(str(reason))
        return x


def _relu(use: Use, *, max_value: float | None = None, negative_slope: float = 0.0, threshold: float = 0.0) -> Flow:
    use.require("threshold", threshold, 0.0)
    g, x = use.g, use.real
    y = g("leaky_relu", x, float(negative_slope)) if negative_slope else g("maximum", x, 0.0)
    return use.keeping(y if max_value is None else g("minimum", y, float(max_value)))


def _leaky_relu(use: Use, *, negative_slope: float | None = None, alpha: float = 0.3) -> Flow:
    return _relu(use, negative_slope=alpha if negative_slope is None else negative_slope)


ACTIVATIONS: dict[str, Translator] = {
    "Activation": lambda use, *, activation: use.keeping(activated(use, use.real, activation)),
    "ReLU": _relu,
    "LeakyReLU": _leaky_relu,
    "PReLU": lambda use, *, shared_axes=None: use.keeping(use.g("leaky_relu", use.real, use.weight())),
    "ELU": lambda use, *, alpha=1.0: use.keeping(layers.elu(use.g, use.real, alpha)),
}
