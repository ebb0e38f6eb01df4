"""What a file records of the search that made it. See docs/file-format.md.

A model carries the record as plain JSON, which is checked only where it is shown or used. So a record that is damaged,
or that a later release wrote, never keeps a model from loading, and is saved again as it came.
"""

import sys
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, get_type_hints

from leanlstm.core.format.container import FormatError

NOTE = "provenance"
RELATIVE, CUSTOM = "relative", "custom"
MEASURES = {
    RELATIVE: "relative L2 error",
    "rms": "rms difference at the worst sample",
    "max": "largest difference",
    CUSTOM: "error by a function of its author's",
}
SOURCES = {
    "onnx": "an ONNX file",
    "keras": "a Keras file",
    "nam": "a Neural Amp Modeler file",
    "leanlstm": "a leanlstm file",
    "pytorch": "PyTorch weights",
}

Record: TypeAlias = Any
"""A `Provenance` as JSON, unchecked; or None."""


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """Where a model was searched, to what budget, and from what.

    Attributes:
        measure: what `max_error` and `error` measure: "relative", "rms", "max", or "custom" for a function.
        max_error: None if a score alone was the budget.
        error: on the `samples` that were held back; None if it was not finite.
        max_drop, score_before, score_after: None without a score.
        source: "onnx", "keras", "nam", "leanlstm" or "pytorch".
        source_sha256: of its file, or of a PyTorch model's weights.
        state: the input that each state output feeds in the next call.
    """

    cpu: str
    instruction_set: str
    threads: int
    measure: str
    max_error: float | None
    error: float | None
    samples: int
    max_drop: float | None
    score_before: float | None
    score_after: float | None
    source: str
    source_sha256: str
    state: dict[str, str]

    @classmethod
    def of(cls, record: Record) -> Self:
        """Raises `FormatError` if it is damaged. Fields that a later release added are passed over."""
        if not isinstance(record, dict):
            raise FormatError("its record of the search is damaged: it is not a JSON object")
        kinds = get_type_hints(cls)
        for name, kind in kinds.items():
            if name not in record or not _fits(record[name], kind) or (name == "max_error" and (record[name] or 0) < 0):
                problem = "is not valid" if name in record else "is missing"
                raise FormatError(f"its record of the search is damaged: {name!r} {problem}")
        return cls(**{name: record[name] for name in kinds})

    def sentences(self) -> list[str]:
        """They hold text from the file, so escape them."""
        measured = (
            f"{'not finite' if self.error is None else f'{self.error:.3g}'} on {self.samples} held-back sample(s)"
        )
        budget = "was not limited" if self.max_error is None else f"had a budget of {self.max_error:g}"
        lines = [
            f"Searched on {self.cpu}, {self.instruction_set}, {self.threads} thread(s).",
            f"Its {measure_name(self.measure)} {budget}, and was {measured}.",
        ]
        if None not in (self.max_drop, self.score_before, self.score_after):
            change = f"went from {self.score_before:.5g} to {self.score_after:.5g}"
            lines.append(f"Its score could fall by {self.max_drop:g}, and {change}.")
        if self.state:
            lines.append(f"Its state is {', '.join(map('='.join, self.state.items()))}.")
        return [*lines, f"Made from {SOURCES.get(self.source, self.source)} with SHA-256 {self.source_sha256}."]


def measure_name(measure: str) -> str:
    return MEASURES.get(measure, f"error by the measure {measure!r}")


def as_notes(record: Record) -> dict[str, Any]:
    return {} if record is None else {NOTE: record}


def with_state(record: Record, state: dict[str, str]) -> Record:
    """For a model that has gained that state since."""
    return record | {"state": dict(state)} if state and isinstance(record, dict) else record


def _fits(value: object, kind: object) -> bool:
    if kind == dict[str, str]:
        return isinstance(value, dict) and all(isinstance(each, str) for each in value.values())
    if kind == float | None:
        return value is None or (type(value) in (int, float) and abs(value) <= sys.float_info.max)  # type: ignore[arg-type]
    return type(value) is kind
