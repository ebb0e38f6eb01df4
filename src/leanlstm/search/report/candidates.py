"""Speed against quality, for every plan that the search checked."""

from typing import Any

from leanlstm.core import Plan
from leanlstm.search.report.chart import Budget, Point, chart
from leanlstm.search.report.markup import Markup, aside, duration, joined, name, score_text, section, table, tag
from leanlstm.search.wording import error_text, finite

TITLE = "Speed against quality"
ESTIMATES = (
    "The finalists' times are measured, and the others are estimated from those and from their matrices. "
    "A candidate inside the budget is turned down if it leaves too little margin for new data."
)
VERDICTS = {"won": "chosen", "passed": "passed", "failed": "turned down"}


def candidates(plan: Plan) -> Markup:
    measured = plan.measured
    trials, score = measured["trials"], measured["score"]
    if not trials:
        return section(TITLE, tag("p", "No candidate was checked."))
    if score is None:
        budget = Budget("Error", 0.0, measured["held_back"]["max_error"], worse=1)
    else:
        budget = Budget("Score", score["before"], score["max_drop"], worse=-1)
    winner, quality = _winner(plan), "error" if score is None else "score"
    points, rows = [], []
    for number, trial in enumerate(trials, 1):
        kind = "won" if trial is winner else "passed" if trial["passed"] else "failed"
        value, took = finite(trial[quality]), f"~{duration(trial['expected_seconds'])}"
        figures = [] if score is None else [_figure(trial["score"], scored=True)]
        figures.append(_figure(trial["error"], scored=False))
        label = f"Candidate {number}: {took}, {quality} {figures[0]}, {VERDICTS[kind]}"
        points.append(Point(trial["expected_seconds"], value, kind, label))
        rows.append([str(number), tag("span", VERDICTS[kind], class_=kind), took, *figures, _description(trial)])
    before = measured["request"]["seconds_before"]
    original = Point(before, budget.original, "original", f"The original: {duration(before)}")
    header = ["No.", "Verdict", "Time", *([] if score is None else ["Score"]), "Error", "What it was"]
    return section(TITLE, chart([original, *points], budget), aside(ESTIMATES), table(header, rows, "trials"))


def _winner(plan: Plan) -> dict[str, Any] | None:
    """Older plans do not mark it, but there too it is the trial whose error became the result's."""
    error = plan.measured["held_back"]["error"]
    alike = (
        trial
        for trial in reversed(plan.measured["trials"])
        if trial.get("won", bool(plan.maps) and trial["passed"] and trial["error"] == error)
    )
    return next(alike, None)


def _figure(value: float | None, *, scored: bool) -> str:
    value = finite(value)
    return "not finite" if value is None else score_text(value) if scored else error_text(value)


def _description(trial: dict[str, Any]) -> Markup:
    forms = ["; ".join(trial.get("forms", [])), "fine-tuned" if trial["recovered"] else ""]
    widths = [
        joined([", " if index else "", name(layer), f" at {width}"])
        for index, (layer, width) in enumerate(trial.get("widths", {}).items())
    ]
    text = "; ".join(filter(None, forms))
    return joined([text, tag("small", *widths) if widths else "" if text else "-"])
