"""What `optimize` returns, and how it prints."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from leanlstm.core import Plan
from leanlstm.core.text import columns

PER_MAP = "A map's time is in the engine, first in float32 and then in its form; its error is that of its own outputs."


@dataclass(frozen=True, repr=False)
class Result:
    """Print it for a table of the maps, and the whole model's time and quality before and after.

    Attributes:
        model: the optimised model.
        plan: the form of each map, and all that was measured.
    """

    model: Any
    plan: Plan

    @property
    def notes(self) -> list[str]:
        """Why the search fell back or stopped where it did."""
        return list(self.plan.measured["notes"])

    def __repr__(self) -> str:
        return "\n\n".join(self._sections(self.plan.measured))

    def _sections(self, measured: dict[str, Any]) -> Iterator[str]:
        machine = measured["machine"]
        yield f"{machine['cpu']}, {machine['instruction_set']}, {machine['threads']} thread(s)"
        if maps := measured["maps"]:
            header = ["map", "shape", "form", "bound by", "request µs", "error", "largest sample µs", "error"]
            rows = [_row(name, str(self.plan.maps.get(name, "")), entry) for name, entry in maps.items()]
            estimates = any(not entry[key]["timed"] for entry in maps.values() for key in ("request", "largest"))
            yield f"{columns([header, *rows])}\n{PER_MAP}{' A time with ~ is an estimate.' if estimates else ''}"
        yield columns([["whole model", "before", "after", ""], *_whole_model(measured)])
        fitted = f"Calibrated on {measured['calibration_samples']} samples"
        fitted += f"{' and fine-tuned' if measured['recovered'] else ''}; {len(measured['trials'])} plans checked"
        skipped = [f"Left as it is: {name or 'the model'}, which {why}." for name, why in measured["skipped"].items()]
        layers = [(name, each) for name, each in measured["layers"].items() if each["after"] < each["before"]]
        narrowed = [f"Narrowed: {name}, from {each['before']} to {each['after']} units." for name, each in layers]
        yield "\n".join([f"{fitted} in {measured['seconds']:.0f} s.", *narrowed, *measured["notes"], *skipped])


def _whole_model(measured: dict[str, Any]) -> Iterator[list[str]]:
    names = {"request": "request", "largest": "largest sample"}
    for key, name in names.items():
        before, after = measured[key]["seconds_before"], measured[key]["seconds_after"]
        yield [f"{name}, µs", _microseconds(before), _microseconds(after), f"{before / after:.1f}x as fast"]
    for key, name in names.items():
        yield [f"{name}, error", "0", _error(measured[key]["error"]), ""]
    if maps := list(measured["maps"].values()):
        moved = [sum(entry["bytes_moved"][key] for entry in maps) for key in ("before", "after")]
        work = [entry["multiply_adds"]["after"] for entry in maps]
        share = sum(count * entry["at_four_bits"] for count, entry in zip(work, maps, strict=True)) / (sum(work) or 1)
        yield [
            "request, kB of weights read",
            *(f"{each / 1e3:,.0f}" for each in moved),
            f"{share:.0%} of the work at 4 bits",
        ]
    held_back, score = measured["held_back"], measured["score"]
    limit = "" if held_back["max_error"] is None else f"at most {held_back['max_error']:g}"
    yield [f"{held_back['samples']} held back, error", "0", _error(held_back["error"]), limit]
    if score is not None:
        least = score["before"] - score["max_drop"]
        yield ["score", f"{score['before']:.5g}", f"{score['after']:.5g}", f"at least {least:.5g}"]


def _row(name: str, form: str, entry: dict[str, Any]) -> list[str]:
    shape = "{} x {}".format(*entry["shape"])
    return [name, shape, form, entry["regime"], *_cells(entry["request"]), *_cells(entry["largest"])]


def _cells(cell: dict[str, Any]) -> list[str]:
    times = f"{_microseconds(cell['seconds_before'])} -> {_microseconds(cell['seconds_after'])}"
    return [times if cell["timed"] else f"~{times}", _error(cell["error"])]


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-5 else 0}f}"


def _error(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if value >= 5e-5 else f"{value:.0e}" if value else "0"
