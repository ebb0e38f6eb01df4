"""Builds HTML in which a plain string is always text, so that no name from a model can become markup."""

import html
import re
from collections.abc import Iterable, Sequence

# Controls, marks that would reorder the text around them, and halves of pairs that UTF-8 cannot hold.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


class Markup(str):
    """HTML that is ready for the page."""


def escaped(text: str) -> str:
    if isinstance(text, Markup):
        return text
    return html.escape(UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text))


def joined(children: Iterable[str]) -> Markup:
    return Markup("".join(map(escaped, children)))


def tag(element: str, *children: str, **attributes: str | float) -> Markup:
    """An attribute's underscores stand for hyphens, except a last one, as in `class_`."""
    pairs = (f' {key.rstrip("_").replace("_", "-")}="{escaped(str(value))}"' for key, value in attributes.items())
    return Markup(f"<{element}{''.join(pairs)}>{joined(children)}</{element}>")


def name(text: str) -> Markup:
    """A name from the model. A long path breaks after a separator, where it can."""
    pieces = re.split(r"(?<=[./])(?=[^./])", text or "the model")
    return tag("bdi", Markup("<wbr>".join(map(escaped, pieces))), class_="name")


def aside(*children: str) -> Markup:
    return tag("p", *children, class_="aside")


def section(title: str, *children: str) -> Markup:
    return tag("section", tag("h2", title), *children)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], kind: str) -> Markup:
    """Each cell carries its heading, which a narrow window shows in place of the header."""
    body = (
        tag("tr", *(tag("td", cell, data_label=label) for label, cell in zip(header, row, strict=True))) for row in rows
    )
    head = tag("tr", *(tag("th", label, scope="col") for label in header))
    return tag("table", tag("thead", head), tag("tbody", *body), class_=kind)


def percent(share: float) -> str:
    """Drawings are laid out in percentages, so that they follow the window while their text keeps its size."""
    return f"{share * 100:.2f}%"


def bar(segments: Iterable[tuple[float, str, str]], kind: str = "bar") -> Markup:
    """Each segment is a share of the whole width, a class and a tooltip."""
    start, shapes = 0.0, []
    for share, colour, label in segments:
        place = {"x": percent(start), "width": percent(share), "height": "100%"}
        shapes.append(tag("rect", tag("title", label), class_=colour, **place))
        start += share
    return tag("svg", *shapes, class_=kind, aria_hidden="true")


def legend(entries: Iterable[tuple[Markup, str]]) -> Markup:
    """Each entry is a shape about the origin, and what it stands for."""
    keys = (tag("li", tag("svg", shape, viewBox="-9 -9 18 18", aria_hidden="true"), label) for shape, label in entries)
    return tag("ul", *keys, class_="legend")


def swatch(colour: str) -> Markup:
    return tag("rect", x=-6, y=-6, width=12, height=12, class_=colour)


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.9995 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    value = seconds * scale
    return f"{value:,.0f}\xa0{unit}" if value >= 100 else f"{round(value, 2):.3g}\xa0{unit}"


def score_text(value: float) -> str:
    """Zeros at the end stay, so that scores which are close can be compared digit by digit."""
    return f"{value:#.5g}".removesuffix(".")
