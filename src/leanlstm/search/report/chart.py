"""A scatter plot of quality against time, in SVG."""

import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from leanlstm.search.report.markup import Markup, duration, legend, percent, tag

BUDGETS_SHOWN = 6  # a candidate far beyond the budget would squeeze together those that matter
MOST_TICKS = 5  # as many as a narrow window has room for
MARGIN = 0.07
SHORTEST = 1e-8  # seconds; a logarithmic axis has no zero
FARTHEST = 1e300  # so that the length of an axis is still a finite number

# In the order in which they are drawn, the last on top.
KINDS = {
    "beyond": "Off the scale, or not finite",
    "failed": "Turned down",
    "passed": "Passed",
    "original": "The original",
    "won": "Chosen",
}


class Point(NamedTuple):
    seconds: float
    value: float | None
    kind: str
    label: str


class Budget(NamedTuple):
    """Quality may move from `original` by `allowed`, in the direction `worse`, which is 1 or -1."""

    measure: str
    original: float
    allowed: float
    worse: int

    def loss(self, value: float) -> float:
        return (value - self.original) * self.worse


class Axis(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, values: list[float], least_length: float) -> "Axis":
        low, high = min(values), max(values)
        margin = max(MARGIN * (high - low), (least_length - (high - low)) / 2)
        return cls(low - margin, high + margin)

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def chart(points: list[Point], budget: Budget) -> Markup:
    limit = budget.original + budget.worse * budget.allowed
    limits = [limit] if abs(limit) < FARTHEST else []
    shown = _on_the_scale(points, budget)
    values = [*shown, *limits]
    x = Axis.around([_log(point.seconds) for point in points], math.log10(4))
    y = Axis.around(values, 1e-9 * max(map(abs, values)) if min(values) < max(values) else abs(values[0]) / 50 or 1.0)
    worst = 0.0 if budget.worse > 0 else 1.0

    marks: dict[str, list[Markup]] = {kind: [] for kind in KINDS}
    for point in points:
        top = 1 - y.share(point.value) if point.value in shown and point.value is not None else None
        kind = "beyond" if top is None and point.kind == "failed" else point.kind
        place = {"x": percent(x.share(_log(point.seconds))), "y": percent(worst if top is None else top)}
        marks[kind].append(tag("svg", tag("g", tag("title", point.label), _shape(kind)), class_="point", **place))

    drawn = [_budget(1 - y.share(each), worst) for each in limits]
    drawn += [*_grid(x, y), *(mark for found in marks.values() for mark in found)]
    keys = [(_shape(kind), label) for kind, label in reversed(KINDS.items()) if marks[kind]]
    keys += [(tag("path", d="M-9 0H9", class_="budget"), f"Budget: {each:.5g}") for each in limits]
    title = f"{budget.measure}, {'lower' if budget.worse > 0 else 'higher'} is better"
    return tag(
        "figure",
        tag("h3", title),
        tag("div", tag("svg", *drawn, role="img", aria_label=f"{title}, against time"), class_="plot"),
        tag("p", "Estimated time of a request, on a logarithmic scale", class_="aside axis"),
        legend(keys),
    )


def _on_the_scale(points: list[Point], budget: Budget) -> list[float]:
    found = [(each.value, each.kind) for each in points if each.value is not None and abs(each.value) < FARTHEST]
    usual = statistics.median_low([budget.loss(value) for value, _ in found] or [0.0])
    reach = BUDGETS_SHOWN * max(budget.allowed, usual / 2) or math.inf
    return [value for value, kind in found if kind != "failed" or budget.loss(value) <= reach] or [0.0]


def _log(seconds: float) -> float:
    return math.log10(max(seconds, SHORTEST))


def _shape(kind: str) -> Markup:
    """Shapes differ as well as colours, for print and for the colour-blind."""
    paths = {
        "beyond": "M-5 4H5L0-5Z",
        "failed": "M-4-4L4 4M-4 4L4-4",
        "original": "M-5-5H5V5H-5Z",
        "won": "M0-9L9 0L0 9L-9 0Z",
    }
    return tag("path", d=paths[kind], class_=kind) if kind in paths else tag("circle", r=5, class_=kind)


def _budget(top: float, worst: float) -> Markup:
    over = tag("rect", y=percent(min(top, worst)), width="100%", height=percent(abs(top - worst)), class_="over")
    return tag("g", over, tag("line", x2="100%", y1=percent(top), y2=percent(top), class_="budget"))


def _grid(x: Axis, y: Axis) -> Iterator[Markup]:
    for seconds in _time_ticks(x):
        left = percent(x.share(_log(seconds)))
        yield tag("line", x1=left, x2=left, y2="100%", class_="grid")
        yield tag("text", duration(seconds), x=left, y="100%", dy=22, text_anchor="middle")
    for value in _value_ticks(y):
        top = percent(1 - y.share(value))
        yield tag("line", x2="100%", y1=top, y2=top, class_="grid")
        yield tag("text", f"{value:.6g}", x=-8, y=top, dy=4, text_anchor="end")


def _time_ticks(axis: Axis) -> list[float]:
    for leads in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        rounded = (lead * 10.0**power for power in range(math.floor(axis.low), math.ceil(axis.high)) for lead in leads)
        ticks = [tick for tick in rounded if tick >= SHORTEST and axis.low <= math.log10(tick) <= axis.high]
        if len(ticks) <= MOST_TICKS:
            break
    return ticks[:: math.ceil(len(ticks) / MOST_TICKS) or 1]


def _value_ticks(axis: Axis) -> list[float]:
    least = (axis.high - axis.low) / (MOST_TICKS + 1)
    power = 10.0 ** math.floor(math.log10(least))
    step = next(lead * power for lead in (1, 2, 5, 10, 20) if lead * power >= least)
    return [count * step for count in range(math.ceil(axis.low / step), math.floor(axis.high / step) + 1)]
