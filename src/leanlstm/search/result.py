"""What `optimize` returns, and how it prints."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from leanlstm.core import Plan
from leanlstm.core.format.atomic import PathLike, write_atomically
from leanlstm.core.text import columns, escaped
from leanlstm.search.report import page
from leanlstm.search.wording import (
    GUARDED,
    effort,
    error_text,
    gain_text,
    guarded_text,
    microseconds,
    setting_text,
    share_sentence,
)

PER_MAP = "Each matrix is timed alone, first in float32 and then as it is stored. Its error is that of its own outputs."


@dataclass(frozen=True, repr=False)
class Result:
    """Print it for a table of the weight matrices, and the whole model's time and quality before and after.

    Attributes:
        model: the optimised model.
        plan: how each matrix is stored, and all that was measured.
    """

    model: Any
    plan: Plan
    # As `optimize` was given them, for a Model of the result.
    _state: Any = None
    _dynamic_shapes: Any = None
    _whole: Any = None  # that Model itself, where only it has the gain

    @property
    def notes(self) -> list[str]:
        """Why the search fell back or stopped where it did."""
        return list(self.plan.measured["notes"])

    def report(self, path: PathLike) -> None:
        """Writes one HTML page that needs no other file: the plan, the candidates tried, and where the time goes."""
        write_atomically(path, page(self.plan).encode())

    def __repr__(self) -> str:
        return "\n\n".join(self._sections(self.plan.measured))

    def _sections(self, measured: dict[str, Any]) -> Iterator[str]:
        yield escaped(setting_text(measured))
        if maps := measured["maps"]:
            header = ["matrix", "shape", "stored as", "limited by", "request us", "error", "largest sample us", "error"]
            rows = [_row(name, str(self.plan.maps.get(name, "")), entry) for name, entry in maps.items()]
            estimates = any(not entry[key]["timed"] for entry in maps.values() for key in ("request", "largest"))
            yield f"{columns([header, *rows])}\n{PER_MAP}{' A time with ~ is an estimate.' if estimates else ''}"
        elif self.plan.maps:
            yield columns([["matrix", "stored as"], *([name, str(form)] for name, form in self.plan.maps.items())])
        yield columns([["whole model", "before", "after", ""], *_whole_model(measured)])
        share = [share_sentence(measured["lstm_share"])] if "lstm_share" in measured else []
        if share and any(note.startswith(share[0]) for note in measured["notes"]):
            share = []
        skipped = [f"Left as it is: {name or 'the model'}, which {why}." for name, why in measured["skipped"].items()]
        layers = [(name, each) for name, each in measured["layers"].items() if each["after"] < each["before"]]
        narrowed = [
            f"Narrowed: {name}, from {each['before']} to {each['after']} units."
            if each["after"]
            else f"Dropped: {name}."
            for name, each in layers
        ]
        yield "\n".join(map(escaped, [effort(measured), *share, *narrowed, *measured["notes"], *skipped]))


def _whole_model(measured: dict[str, Any]) -> Iterator[list[str]]:
    names = {"request": "request", "largest": "largest sample"}
    for key, name in names.items():
        before, after = measured[key]["seconds_before"], measured[key]["seconds_after"]
        yield [f"{name}, us", microseconds(before), microseconds(after), gain_text(measured[key])]
    for key, name in names.items():
        yield [f"{name}, error", "0", error_text(measured[key]["error"]), ""]
    if maps := list(measured["maps"].values()):
        moved = [sum(entry["bytes_moved"][key] for entry in maps) for key in ("before", "after")]
        moved[0] = measured.get("original_bytes_moved", moved[0])  # which older plans lack
        work = [entry["multiply_adds"]["after"] for entry in maps]
        share = sum(count * entry["at_four_bits"] for count, entry in zip(work, maps, strict=True)) / (sum(work) or 1)
        yield [
            "request, kB of weights read",
            *(f"{each / 1e3:,.0f}" for each in moved),
            f"{share:.0%} of the work at 4 bits",
        ]
    held_back, score = measured["held_back"], measured["score"]
    limit = "" if held_back["max_error"] is None else f"at most {held_back['max_error']:g}"
    yield [f"{held_back['samples']} held back, error", "0", error_text(held_back["error"]), limit]
    if guarded := guarded_text(held_back):
        yield [f"{held_back['samples']} held back, {GUARDED}", "0", guarded, limit]
    if variations := measured.get("variations"):  # which older plans lack
        worst = max(variations, key=lambda name: variations[name] or 0.0)
        yield [f"{len(variations)} variation(s), error", "0", error_text(variations[worst]), f"on {worst} samples"]
    if score is not None:
        least = score["before"] - score["max_drop"]
        yield ["score", f"{score['before']:.5g}", f"{score['after']:.5g}", f"at least {least:.5g}"]


def _row(name: str, form: str, entry: dict[str, Any]) -> list[str]:
    shape = "{} x {}".format(*entry["shape"])
    return [name, shape, form, entry["regime"], *_cells(entry["request"]), *_cells(entry["largest"])]


def _cells(cell: dict[str, Any]) -> list[str]:
    times = f"{microseconds(cell['seconds_before'])} -> {microseconds(cell['seconds_after'])}"
    return [times if cell["timed"] else f"~{times}", error_text(cell["error"])]
