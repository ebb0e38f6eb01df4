"""Fourier transforms, and the operators on complex tensors. The graph holds those with a last axis of two."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from leanlstm.graph import layers, signals
from leanlstm.pytorch.capture.aten import movement
from leanlstm.pytorch.capture.values import Translation, Value


def _parts(t: Translation, x: Value) -> list[Value]:
    return [t("gather", x, at, -1) for at in range(2)]


def _complex(t: Translation, real: Any, imaginary: Any) -> Value:
    return t("concatenate", -1, *(t("unsqueeze", t("expand", each, t.shape), [-1]) for each in (real, imaginary)))


def _is_complex(x: Any) -> bool:
    if isinstance(x, complex):
        raise TypeError
    return isinstance(x, Value) and x.like.is_complex()


def _as_factor(t: Translation, x: Any) -> Value:
    """Of a real value, for both parts."""
    return t("unsqueeze", t.cast(x, real=True), [-1])


def _multiply(t: Translation, a: Any, b: Any) -> Value:
    if not (_is_complex(a) and _is_complex(b)):
        return t("multiply", *(each if _is_complex(each) else _as_factor(t, each) for each in (a, b)))
    (p, q), (r, s) = _parts(t, a), _parts(t, b)
    real = t("subtract", t("multiply", p, r), t("multiply", q, s))
    return _complex(t, real, t("add", t("multiply", p, s), t("multiply", q, r)))


def _divide(t: Translation, a: Any, b: Any) -> Value:
    if _is_complex(b):
        raise ValueError("the engine divides only by real numbers")
    return t("divide", a, _as_factor(t, b))


def _sum(op: str) -> Callable[..., Value]:
    return lambda t, a, b: t(
        op, *(each if _is_complex(each) else _complex(t, t.cast(each, real=True), 0.0) for each in (a, b))
    )


def _conjugate(t: Translation, x: Value) -> Value:
    real, imaginary = _parts(t, x)
    return _complex(t, real, t("multiply", imaginary, -1.0))


def _size(t: Translation, x: Value) -> Value:
    return t("sqrt", t("add", *(t("multiply", each, each) for each in _parts(t, x))))


def _window(t: Translation, size: Any, length: Any, window: Value | None) -> Value:
    """In the middle of a frame of that size."""
    length = size if length is None else length
    window = t("expand", 1.0, [length]) if window is None else window
    return t("pad", window, [(size - length) // 2, (size - length + 1) // 2], None)


def _short_time_fourier(
    t: Translation,
    x: Value,
    size: Any,
    hop: Any = None,
    length: Any = None,
    window: Value | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    *_: Any,
) -> Value:
    """torch.stft has padded its input already."""
    if _is_complex(x) or _is_complex(window):
        raise ValueError("the engine has it only for real signals")
    rows, window = t.reshaped(x, [*(x.shape[:-1] or [1]), -1, 1]), _window(t, size, length, window)
    window = t("divide", window, size**0.5) if normalized else window
    y = t.layer(signals.short_time_fourier, rows, window, t.number(hop or size // 4), one_sided=onesided is not False)
    y = t("transpose", y, [0, 2, 1, 3])
    return y if x.ndim > 1 else t("squeeze", y, [0])


def _inverse_short_time_fourier(
    t: Translation,
    x: Value,
    size: Any,
    hop: Any = None,
    length: Any = None,
    window: Value | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    samples: Any = None,
    return_complex: bool = False,
) -> Value:
    if return_complex or not isinstance(size, int) or not isinstance(hop or 0, int):
        raise ValueError("the engine has it only for real signals, and for frames of a fixed size")
    spectra = t("transpose", x if x.ndim > 2 else t("unsqueeze", x, [0]), [0, 2, 1, 3])
    window, hop = _window(t, size, length, window), hop or size // 4
    frames = t.layer(signals.real_signal, spectra, t.number([size]))
    frames = t("multiply", frames, t("multiply", window, size**0.5) if normalized else window)
    squares = t("expand", t("multiply", window, window), [1, x.shape[-1], 1])
    first = size // 2 * center
    end = first + samples if samples is not None else -first or layers.LAST
    y, weights = (
        t("slice", t.layer(signals.overlap_add, each, size, hop), [first], [end], [1], None)
        for each in (frames, squares)
    )
    y = t("divide", y, weights)
    y = y if samples is None else t.layer(signals.fitted, y, -1, t.number([samples]))
    return y if x.ndim > 2 else t("squeeze", y, [0])


def _along(t: Translation, x: Value, dim: int, norm: str | None, transform: Callable[[Value], Value]) -> Value:
    """The transform works on the last axis."""
    if norm not in (None, "backward"):
        raise ValueError("the engine has it only with the usual norm")
    order = list(range(x.ndim))
    order[dim], order[-1] = order[-1], order[dim]
    y = transform(movement.moved(t, x, order + [x.ndim] * _is_complex(x)))
    return movement.moved(t, y, order + [x.ndim] * t.result.is_complex())


def _real_fourier(t: Translation, x: Value, size: Any = None, dim: int = -1, norm: str | None = None) -> Value:
    def transform(signal: Value) -> Value:
        signal = signal if size is None else t.layer(signals.fitted, signal, -1, t.number([size]))
        return t.layer(signals.fourier, _as_factor(t, signal), one_sided=True)

    return _along(t, x, dim, norm, transform)


def _real_signal(t: Translation, x: Value, _: Any = None, dim: int = -1, norm: str | None = None) -> Value:
    return _along(t, x, dim, norm, lambda each: t.layer(signals.real_signal, each, t.number([t.shape[dim]])))


def _moving(name: str, *axes: int) -> Callable[..., Any]:
    """As for a real tensor. `axes` are the places of the arguments that may count an axis from the end."""

    def translate(t: Translation, x: Value, *given: Any) -> Any:
        rank = x.ndim + (name == "unsqueeze")
        given = tuple(each % rank if at in axes else each for at, each in enumerate(given))
        return movement.TRANSLATIONS[name](t, replace(x, like=torch.empty([0] * (x.ndim + 1))), *given)

    return translate


def _joined(t: Translation, pieces: Sequence[Value], dim: int = 0) -> Value:
    if not all(map(_is_complex, pieces)):
        raise TypeError
    return t("concatenate", dim % t.result.ndim, *pieces)


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        ["view_as_real", "view_as_complex", "clone", "contiguous", "alias", "detach", "resolve_conj"],
        lambda t, x, **_: x,
    ),
    **dict.fromkeys(["conj", "_conj", "conj_physical"], _conjugate),
    "complex": _complex,
    "polar": lambda t, size, angle: _complex(t, *(t("multiply", size, t(op, angle)) for op in ("cos", "sin"))),
    "abs": _size,
    "angle": lambda t, x: t("atan2", *_parts(t, x)[::-1]),
    "mul": _multiply,
    "div": _divide,
    "add": _sum("add"),
    "sub": _sum("subtract"),
    **dict.fromkeys(
        ["view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze"],
        lambda t, x, *_: t.reshaped(x, [*t.shape, 2]),
    ),
    "permute": lambda t, x, order: movement.moved(t, x, [*(axis % x.ndim for axis in order), x.ndim]),
    "transpose": _moving("transpose", 0, 1),
    **{name: _moving(name, 0) for name in ("slice", "select", "unsqueeze")},
    "cat": _joined,
    "stft": _short_time_fourier,
    "istft": _inverse_short_time_fourier,
    "fft_rfft": _real_fourier,
    "fft_irfft": _real_signal,
}
TRANSFORMS = frozenset({"stft", "istft", "fft_rfft", "fft_irfft"})
