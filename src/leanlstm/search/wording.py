"""Figures and sentences that errors, notes, the printed result and the report have in common."""

import difflib
import math
from collections.abc import Collection
from typing import Any

SMALL_SHARE = 0.5
INTERRUPTION = "The search was interrupted; this is the best that had been checked."
UNCHECKED = "no held-back sample reaches it, so a change could not be checked"


def hint(name: object, known: Collection[str], kind: str) -> str:
    """For a name that is none of the model's `known` ones."""
    close = difflib.get_close_matches(str(name), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"its {kind} are {', '.join(known)}"


def finite(value: float | None) -> float | None:
    """None stands for a figure that is missing or not finite, as JSON has no word for those."""
    return float(value) if value is not None and math.isfinite(value) else None


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-5 else 0}f}"


def error_text(value: float | None) -> str:
    if (value := finite(value)) is None:
        return "-"
    if abs(value) >= 1e4:
        return f"{value:.1e}"
    return f"{value:.4f}" if abs(value) >= 5e-5 else f"{value:.0e}" if value else "0"


def share_sentence(share: dict[str, Any]) -> str:
    """For `measured["lstm_share"]`."""
    value = share["of_request"]
    amount = "under 1%" if value < 0.01 else "nearly all" if value > 0.99 else f"about {value:.0%}"
    how = "" if share["timed"] else " (an estimate, as there was no time to measure it)"
    return f"The LSTM layers take {amount} of the original's time for a request{how}."


def small_share_note(share: dict[str, Any]) -> str:
    return f"{share_sentence(share)} That is under half, which limits what faster LSTMs can gain."


def effort(measured: dict[str, Any]) -> str:
    fitted = f"Calibrated on {measured['calibration_samples']} samples"
    tuned = " and fine-tuned" if measured["recovered"] else ""
    return f"{fitted}{tuned}; {len(measured['trials'])} plans checked in {measured['seconds']:.0f} s."


def machine_text(machine: dict[str, Any]) -> str:
    return f"{machine['cpu']}, {machine['instruction_set']}, {machine['threads']} thread(s)"
