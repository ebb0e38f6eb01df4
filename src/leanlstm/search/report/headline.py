"""The whole model before and after, and what the search had to say."""

from collections.abc import Iterator
from typing import Any

from leanlstm.core import Plan
from leanlstm.search.report.markup import Markup, aside, duration, joined, name, score_text, section, tag
from leanlstm.search.wording import GUARDED, effort, error_text, gain_text, guarded_text, setting_text


def headline(plan: Plan) -> Markup:
    measured = plan.measured
    title = gain_text(measured["request"]) if plan.maps else "The original model was kept"
    cards = (
        tag("div", tag("dt", label), tag("dd", figure, class_="figure"), tag("dd", detail, class_="aside"))
        for label, figure, detail in _cards(measured)
    )
    setting = aside(tag("bdi", setting_text(measured)), f". {effort(measured)}")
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
    guarded = f"; the {GUARDED} is {text}" if (text := guarded_text(held_back)) else ""
    detail = f"on {held_back['samples']} held-back sample(s){guarded}{limit}"
    yield "Error", f"0 → {error_text(held_back['error'])}", detail


def _timing(label: str, cell: dict[str, Any]) -> tuple[str, str, str]:
    figure = f"{duration(cell['seconds_before'])} → {duration(cell['seconds_after'])}"
    return label, figure, f"{gain_text(cell)}, error {error_text(cell['error'])}"
