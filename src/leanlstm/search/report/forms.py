"""The plan: each map's form, and each layer's width."""

from typing import Any

from leanlstm.core import Plan
from leanlstm.search.report.markup import Markup, aside, joined, name, section, table, tag
from leanlstm.search.wording import error_text

EXPLANATION = (
    "The weights of each matrix are counted first in float32 and then as they are stored, both at its final width. "
    "Its error is the relative error of its own outputs, not the model's."
)


def forms(plan: Plan) -> Markup:
    return section("The plan", _maps(plan), _layers(plan))


def _maps(plan: Plan) -> Markup:
    if not plan.maps:
        return tag("p", "No matrix was changed.")
    if not (entries := plan.measured.get("maps")):
        return table(["Matrix", "Stored as"], ([name(key), str(form)] for key, form in plan.maps.items()), "plain")
    rows = (_row(key, str(form), entries.get(key)) for key, form in plan.maps.items())
    return joined(
        [table(["Matrix", "Stored as", "Shape", "Weights, kB", "Error", "Why"], rows, "maps"), aside(EXPLANATION)]
    )


def _row(key: str, form: str, entry: dict[str, Any] | None) -> list[str]:
    if entry is None:  # added to the plan after the search
        return [name(key), tag("b", form), "-", "-", "-", "not measured"]
    sizes = (entry["bytes"][when] / 1e3 for when in ("before", "after"))
    weights = " → ".join(f"{size:,.{1 if size < 10 else 0}f}" for size in sizes)
    why = joined([entry["reason"], tag("small", f"bound by {entry['regime']}")])
    shape = "{} x {}".format(*entry["shape"])
    return [name(key), tag("b", form), shape, weights, error_text(entry["request"]["error"]), why]


def _layers(plan: Plan) -> Markup:
    rows = [[name(key), _units(each), each["reason"]] for key, each in plan.measured.get("layers", {}).items()]
    rows = rows or [[name(key), str(width), "as the plan asks"] for key, width in plan.widths.items()]
    return table(["Layer", "Units", "Why no fewer"], rows, "layers") if rows else Markup()


def _units(layer: dict[str, Any]) -> str:
    narrowed = layer["after"] < layer["before"]
    return tag("b", f"{layer['before']} → {layer['after']}") if narrowed else str(layer["after"])
