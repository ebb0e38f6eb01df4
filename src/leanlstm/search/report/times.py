"""Where a request's time goes, in the original and in the result."""

from collections.abc import Iterator
from typing import Any

from leanlstm.core import Plan
from leanlstm.search.report.markup import Markup, aside, bar, duration, joined, legend, name, section, swatch, tag
from leanlstm.search.wording import is_small, layers_name, share_sentence, small_share_note

REST = "Everything else"
PER_MAP = (
    "Each matrix is timed alone in the engine, at its final width, so its first bar is not its time in the original. "
    "Everything else is what the matrices leave of the request: gates, other layers and calls."
)


def times(plan: Plan) -> Markup:
    measured = plan.measured
    maps = {key: entry["request"] for key, entry in measured["maps"].items()}
    share, request = measured.get("lstm_share"), measured["request"]
    parts = [_share(share), _original(request["seconds_before"], share)]
    if maps:
        parts += [_result(request["seconds_after"], maps), *_per_map(request["seconds_after"], maps)]
    return section("Where the time goes", *parts)


def _share(share: dict[str, Any] | None) -> Markup:
    if share is None:
        return aside("This plan does not record the share of the recurrent layers in the original.")
    if is_small(share):
        return tag(
            "p",
            tag("b", f"The {layers_name(share)} are a small share of the time. "),
            small_share_note(share),
            class_="callout",
        )
    return tag("p", share_sentence(share))


def _original(seconds: float, share: dict[str, Any] | None) -> Markup:
    title = f"Before: {duration(seconds)}"
    if share is None or share.get("whole"):
        return tag("h3", title)
    inside = share["of_request"]
    return _split(title, seconds, ("before", layers_name(share)), {layers_name(share): inside}, "The rest of the model")


def _result(seconds: float, maps: dict[str, dict[str, Any]]) -> Markup:
    total = sum(cell["seconds_after"] for cell in maps.values())
    shares = {key: cell["seconds_after"] / max(total, seconds) for key, cell in maps.items()}
    split = _split(f"After: {duration(seconds)}", seconds, ("after", "The matrices below"), shares, REST)
    if total <= 1.001 * seconds:
        return split
    excess = (
        f"One by one, the matrices come to {duration(total)}, more than the whole request; the rest is lost in that."
    )
    return joined([split, aside(excess)])


def _split(title: str, seconds: float, key: tuple[str, str], shares: dict[str, float], rest: str) -> Markup:
    """One request as a bar of the full width. `key` is the class and the label of the `shares`."""
    (colour, label), inside = key, min(sum(shares.values()), 1.0)
    segments = [(share, colour, f"{each}: {share:.0%}") for each, share in shares.items()]
    totals = [(colour, label, inside), ("rest", rest, 1 - inside)]
    keys = ((swatch(kind), f"{text}: {duration(share * seconds)}, {share:.0%}") for kind, text, share in totals)
    return tag("figure", tag("h3", title), bar([*segments, (1 - inside, "rest", rest)], "bar whole"), legend(keys))


def _per_map(seconds: float, maps: dict[str, dict[str, Any]]) -> Iterator[Markup]:
    rest = max(seconds - sum(cell["seconds_after"] for cell in maps.values()), 0.0)
    longest = max(rest, *(cell[f"seconds_{when}"] for cell in maps.values() for when in ("before", "after"))) or 1.0

    def row(label: str, mark: str, **lengths: float) -> Markup:
        bars = (bar([(length / longest, colour, duration(length))]) for colour, length in lengths.items())
        figures = mark + " → ".join(map(duration, lengths.values()))
        return tag("li", tag("span", label), tag("span", *bars), tag("span", figures))

    rows = [
        row(name(key), "" if cell["timed"] else "~", before=cell["seconds_before"], after=cell["seconds_after"])
        for key, cell in maps.items()
    ]
    yield tag("h3", "By matrix")
    yield legend([(swatch("before"), "In float32"), (swatch("after"), "As stored")])
    yield tag("ul", *rows, row(REST, "", rest=rest) if rest else "", class_="times")
    estimates = not all(cell["timed"] for cell in maps.values())
    yield aside(PER_MAP, " A time with ~ is an estimate from the cost model." if estimates else "")
