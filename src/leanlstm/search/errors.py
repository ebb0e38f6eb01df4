"""How far one set of outputs is from another, and how far it may be on other inputs of the same kind."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from leanlstm.calls.outputs import Outputs
from leanlstm.core.arrays import Array
from leanlstm.core.confidence import student_factor

LEAST_MARGIN = 1.1  # held-back samples are closer kin to the calibration's than later inputs will be
MOST_MARGIN = 3.0  # beyond this a margin only forbids everything; the user is told that the samples are too few
# A few samples that agree may do so by luck. So their spread is pooled with that of two imagined ones.
USUAL_SPREAD, IMAGINED_SAMPLES = 0.5, 2


class Error(NamedTuple):
    """Of a whole model or of one output.

    Attributes:
        value: as `max_error` defines it.
        guarded: the same with the guards applied: no less, and also counting decisions and what a size hides.
        bound: what `guarded` is unlikely to exceed on other inputs.
        output: the one that `bound` comes from.
    """

    value: float
    guarded: float
    bound: float
    output: str = ""

    @classmethod
    def exactly(cls, value: float) -> "Error":
        return cls(value, value, value)


class Tally:
    """Sums up the differences of each output, sample by sample."""

    def __init__(self) -> None:
        self._rows: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self.decisions: set[str] = set()

    def add(self, references: Outputs, outputs: Outputs) -> None:
        for name in {**references, **outputs}:
            reference, output = references.get(name), outputs.get(name)
            arrays = [each for each in (reference, output) if each is not None]
            comparable = reference is not None and output is not None and reference.shape == output.shape
            if any(each.dtype.kind == "f" for each in arrays):
                self._rows[name].append(_squares(*arrays) if comparable else (math.inf, 0.0))
                continue
            self.decisions.add(name)
            count = max(each.size for each in arrays)
            self._rows[name].append((int(np.sum(reference != output)) if comparable else count, count))

    def changed(self, name: str) -> float:
        """How many of that output's decisions differ."""
        return sum(difference for difference, _ in self._rows[name])

    def errors(self, magnified: Mapping[str, float] | None = None) -> dict[str, Error]:
        """Relative L2 for floating-point outputs, and the share that differs for decisions."""
        found = {}
        for name, rows in self._rows.items():
            value, bound = (_share if name in self.decisions else _relative)(np.array(rows, np.float64))
            factor = (magnified or {}).get(name, 1.0)
            found[name] = Error(value, factor * value, factor * bound, name)
        return found

    def error(self, magnified: Mapping[str, float] | None = None) -> Error:
        """At the worst output. Decisions count in its `value` only if there is nothing else."""
        errors = self.errors(magnified)
        if not errors:
            return Error.exactly(0.0)
        floating = [each.value for name, each in errors.items() if name not in self.decisions]
        worst = max(errors.values(), key=lambda each: each.bound)
        value = max(floating or [each.value for each in errors.values()])
        return Error(value, max(each.guarded for each in errors.values()), worst.bound, worst.output)


def error_between(references: Iterable[Outputs], outputs: Iterable[Outputs]) -> float:
    tally = Tally()
    for pair in zip(references, outputs, strict=True):
        tally.add(*pair)
    return tally.error().value


def largest_of(errors: Sequence[float]) -> Error:
    """For the user's own measure, which is held at its worst sample."""
    worst = max(errors)
    if not 0 < worst < math.inf:
        return Error.exactly(worst)
    finite = np.maximum(errors, -worst)
    return Error(worst, worst, worst * margin(float(np.sum(np.square((finite - finite.mean()) / worst))), len(errors)))


def margin(squares: float, count: int) -> float:
    """The factor by which an error may grow. `squares` is the sum of the samples' squared relative deviations."""
    degrees = IMAGINED_SAMPLES + count - 1
    spread = math.sqrt((IMAGINED_SAMPLES * USUAL_SPREAD**2 + squares) / degrees / count)
    return min(max(math.exp(min(student_factor(degrees) * spread, 9.0)), LEAST_MARGIN), MOST_MARGIN)


def _squares(reference: Array, output: Array) -> tuple[float, float]:
    """The squared norms of the difference and of the reference. Masked outputs, such as -inf, must match."""
    finite = np.isfinite(reference)
    if not finite.all():
        if not np.array_equal(reference[~finite], output[~finite], equal_nan=True):
            return math.inf, 0.0
        reference, output = reference[finite], output[finite]
    wide = reference.astype(np.float64).ravel()
    difference = output.ravel() - wide
    return float(difference @ difference), float(wide @ wide)


def _relative(rows: Array) -> tuple[float, float]:
    differences, norms = rows.T
    if not np.isfinite(differences).all():
        return math.inf, math.inf
    total = norms.sum() or 1.0
    if not (ratio := differences.sum() / total):
        return 0.0, 0.0
    # Each sample's pull on the ratio, halved for the root.
    deviations = (differences - ratio * norms) / (2 * differences.mean())
    return math.sqrt(ratio), math.sqrt(ratio) * margin(float(deviations @ deviations), len(rows))


def _share(rows: Array) -> tuple[float, float]:
    """Changed decisions come by chance, and in bursts: one wrong token can change all that follow it."""
    changed, counts = rows.T
    total = counts.sum() or 1.0
    spread = max(math.sqrt(changed.sum()), float(np.linalg.norm(changed - changed.sum() / total * counts)))
    return changed.sum() / total, (changed.sum() + 2 * spread) / total
