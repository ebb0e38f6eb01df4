"""The whole model before and after, and what the search had to say."""

from collections.abc import Iterator
from typing import Any

from leanlstm.core import Plan
from leanlstm.search.report.markup import Markup, aside, duration, joined, name, score_text, section, tag
from leanlstm.search.wording import effort, error_text, machine_text


def headline(plan: Plan) -> Markup:
    measured = plan.measured
    title = f"{_gain(measured['request'])} as fast" if plan.maps else "The original model was kept"
    cards = (
        tag("div", tag("dt", label), tag("dd", figure, class_="figure"), tag("dd", detail, class_="aside"))
        for label, figure, detail in _cards(measured)
    )
    setting = aside(tag("bdi", machine_text(measured["machine"])), f". {effort(measured)}")
    return tag("header", tag("h1", title), setting, tag("dl", *cards, class_="cards"))


def remarks(plan: Plan) -> Markup:
    notes = [tag("li", note) for note in plan.measured.get("notes", [])]
    skipped = [tag("li", name(module), f", which {why}.") for module, why in plan.measured.get("skipped", {}).items()]
    lists = {"Notes": notes, "Left as it is": skipped}
    return joined(section(title, tag("ul", *items)) for title, items in lists.items() if items)


def _cards(measured: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    yield _timing("Request", measured["request"])
    if measured["largest"] != measured["request"]:
        yield _timing("Largest sample", measured["largest"])
    if (score := measured["score"]) is not None:
        before, after, least = map(score_text, (score["before"], score["after"], score["before"] - score["max_drop"]))
        yield "Score", f"{before} → {after}", f"at least {least} was asked"
    held_back = measured["held_back"]
    limit = "" if held_back["max_error"] is None else f"; at most {held_back['max_error']:g} was asked"
    yield "Error", f"0 → {error_text(held_back['error'])}", f"on {held_back['samples']} held-back sample(s){limit}"


def _timing(label: str, cell: dict[str, Any]) -> tuple[str, str, str]:
    figure = f"{duration(cell['seconds_before'])} → {duration(cell['seconds_after'])}"
    return label, figure, f"{_gain(cell)} as fast, error {error_text(cell['error'])}"


def _gain(cell: dict[str, Any]) -> str:
    gain = cell["seconds_before"] / cell["seconds_after"]
    return f"{gain:.{2 if gain < 2 else 1}f}x"
