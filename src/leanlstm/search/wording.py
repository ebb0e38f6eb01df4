"""Figures and sentences that errors, notes, the printed result and the report have in common."""

import difflib
import math
from collections.abc import Collection
from typing import Any

from leanlstm.core.text import without_controls

SMALL_SHARE = 0.5
MOST_LISTED = 6
INTERRUPTION = "The search was interrupted; this is the best that had been checked."
UNRELIABLE = "The timing is unreliable, since {}; time the result yourself before you count on its speed."
OUT_OF_TIME = "The search ran out of time; more minutes may find a faster plan."
AS_A_MODEL = "As leanlstm.Model(result, request), without PyTorch, a request takes {} us: about {:.1f}x as fast."
ONLY_AS_A_MODEL = (
    "The module runs its own cell in Python, so result.model is the original. The gain is in leanlstm.Model(result), "
    "where a request takes {} us: about {:.1f}x as fast."
)
GUARDED = "error in ids or in what can change"
UNCHECKED = "no held-back sample reaches it, so a change could not be checked"
UNSEEN = "the check hardly notices if it is gone, so a change could not be checked"


def hint(name: object, known: Collection[str], kind: str) -> str:
    """For a name that is none of the model's `known` ones."""
    close = difflib.get_close_matches(str(name), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"its {kind} are {', '.join(known)}"


def listed(names: list[str], word: str = "and") -> str:
    if len(names) > MOST_LISTED:
        names = [*names[: MOST_LISTED - 1], f"{len(names) - MOST_LISTED + 1} other matrices"]
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]])) or "the model"


def output_name(path: str) -> str:
    return f"the output {path}" if path else "the output"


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


def guarded_text(held_back: dict[str, Any]) -> str | None:
    """For `measured["held_back"]`, if the guards found more than the plain error shows."""
    text = error_text(held_back.get("guarded_error", held_back["error"]))
    return None if held_back["max_error"] is None or text == error_text(held_back["error"]) else text


def gain_text(cell: dict[str, Any]) -> str:
    """For `measured["request"]` and its like."""
    gain = cell["seconds_before"] / cell["seconds_after"]
    return f"{gain:.{2 if gain < 2 else 1}f}x as fast{'' if cell.get('reliable', True) else ' (unreliable)'}"


def layers_name(share: dict[str, Any]) -> str:
    return f"{share.get('cells', 'LSTM')} layers"


def share_sentence(share: dict[str, Any]) -> str:
    """For `measured["lstm_share"]`. It is rounded up, so that it never seems too small for the gain beside it."""
    if share.get("whole"):
        return "The engine can run the whole graph, and not only its recurrent layers."
    value, with_linear = share["of_request"], share.get("with_linear")
    amount = "under 1%" if value < 0.01 else "nearly all" if value > 0.99 else f"about {math.ceil(100 * value)}%"
    how = "" if share["timed"] else " (an estimate, which was not measured apart)"
    more = "" if with_linear is None else f" With the converted linear layers, they take {with_linear:.0%} or more."
    return f"The {layers_name(share)} take {amount} of the original's time for a request{how}.{more}"


def is_small(share: dict[str, Any]) -> bool:
    return not share.get("whole") and (share.get("with_linear") or share["of_request"]) < SMALL_SHARE


def small_share_note(share: dict[str, Any]) -> str:
    return f"{share_sentence(share)} That share is under half, which limits what faster layers can gain."


def effort(measured: dict[str, Any]) -> str:
    fitted = f"Calibrated on {measured['calibration_samples']} samples"
    tuned = " and fine-tuned" if measured["recovered"] else ""
    return f"{fitted}{tuned}; {len(measured['trials'])} plans checked in {measured['seconds']:.0f} s."


def setting_text(measured: dict[str, Any]) -> str:
    """Plans of the first release do not name their model."""
    machine = "{cpu}, {instruction_set}, {threads} thread(s)".format(**measured["machine"])
    return without_controls(f"{measured['model']} on {machine}") if "model" in measured else machine
