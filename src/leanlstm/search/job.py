"""What the user asked for, checked before any work is done."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from leanlstm.core import Plan
from leanlstm.core.errors import refuse_class

TECHNIQUES = ("precision", "svd", "cp", "width", "depth", "sparsity", "activations")


@dataclass(frozen=True, kw_only=True)
class Job:
    """The arguments of `leanlstm.optimize`, and one more.

    Attributes:
        standard_onnx: whether the result is to run in ONNX Runtime's own operators.
    """

    samples: Iterable[Any]
    request: Any = None
    max_error: float = 0.02
    error: Callable[[Any, Any], Any] | None = None
    score: Callable[[Any], Any] | None = None
    max_drop: float = 0.0
    train: Iterable[Any] | None = None
    loss: Callable[[Any, Any], Any] | None = None
    techniques: Iterable[str] | None = None
    plan: Plan | None = None
    minutes: float = 2
    seed: int = 0
    threads: int = 1
    standard_onnx: bool = False

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_data()
        forms = {"error": "error(reference, output)", "score": "score(model)", "loss": "loss(output, target)"}
        for name, form in forms.items():
            if (function := getattr(self, name)) is not None and not callable(function):
                raise TypeError(f"{name}= must be a function, {form}, not {type(function).__name__}")
        refuse_class(self.loss)
        if self.max_drop and self.score is None:
            raise ValueError("max_drop is in the units of score=, and none was given; without one, set max_error")
        if self.plan is not None and not isinstance(self.plan, Plan):
            raise TypeError(f"plan= must be a Plan or the path of a saved one, not {type(self.plan).__name__}")
        if self.plan is not None and self.techniques is not None:
            raise ValueError("techniques= limits a search, and plan= takes the place of one; pass only one of them")
        object.__setattr__(self, "techniques", _techniques(self.techniques))

    def allows(self, technique: str) -> bool:
        return technique in (self.techniques or ())

    def _check_numbers(self) -> None:
        for name in ("max_error", "max_drop", "minutes"):
            value: Any = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{name} must be a number, not {value!r}")
            if not 0 <= float(value) < math.inf or (name == "minutes" and not value):
                raise ValueError(f"{name} must be finite and {'above' if name == 'minutes' else 'at least'} 0: {value}")
            object.__setattr__(self, name, float(value))
        if not isinstance(self.seed, Integral) or not 0 <= self.seed < 2**32:
            raise ValueError(f"seed must be a whole number from 0 to 2**32 - 1, not {self.seed!r}")
        object.__setattr__(self, "seed", int(self.seed))

    def _check_data(self) -> None:
        if isinstance(self.samples, str | bytes | Mapping) or not _is_iterable(self.samples):
            found = type(self.samples).__name__
            raise TypeError(f"samples must be an iterable of inputs to the model, such as a list, not a {found}")
        if self.train is None and self.loss is not None:
            raise ValueError("loss= is for the batches of train=, and none were given")
        if isinstance(self.train, Iterator):
            raise TypeError(
                "train= is an iterator, which is exhausted after one pass; "
                "pass something that can be iterated again, such as a list or a DataLoader"
            )
        if self.train is not None and not _is_iterable(self.train):
            raise TypeError(f"train= must be an iterable of batches, not {type(self.train).__name__}")


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _techniques(given: Iterable[str] | None) -> tuple[str, ...]:
    if given is None:
        return TECHNIQUES
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if unknown := [name for name in names if name not in TECHNIQUES]:
        raise ValueError(f"there is no technique {unknown[0]!r}; choose among {', '.join(TECHNIQUES)}")
    return names
