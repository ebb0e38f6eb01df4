"""What a search measured, as plain JSON values. docs/optimize.md lists the fields."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from leanlstm.core import Affine, Part, maps_of, reference
from leanlstm.core.arrays import Array
from leanlstm.core.plan import Choice
from leanlstm.machine.cost_model import DYNAMIC_SHARE
from leanlstm.search.costs import Costs, sketch_of
from leanlstm.search.frontier import pareto
from leanlstm.search.judge import Trial
from leanlstm.search.share import Share
from leanlstm.search.sites import EXACT, Site
from leanlstm.search.wording import UNCHECKED, finite
from leanlstm.search.workshop import Workshop

INPUTS = ("request", "largest")
SHOWN_ROWS = 32  # of a map's inputs, on which its own error is found


class Timing(NamedTuple):
    before: float
    after: float


def findings(shop: Workshop, winner: Trial | None, timings: list[Timing], share: Share) -> dict[str, Any]:
    selection, parts = ({}, {}) if winner is None else (winner.selection, winner.parts)
    maps = {name: _map(shop, shop.basis.sites[name], choice) for name, choice in selection.items()}
    whole: dict[str, Any] = {}
    shop.host.use(shop.basis.parts if shop.basis.narrowed else {})
    captures = [shop.host.capture(sample) for sample in shop.timed_samples]
    shop.host.use(parts)
    for key, captured, shown, timing in zip(INPUTS, captures, shop.shown, timings, strict=False):
        whole[key] = _cell(timing, shown.error().value)
        costs = shop.basis.costs if key == "request" else Costs(shop.machine, shop.basis.sites, captured)
        rows = shop.basis.observer.rows(captured)
        for name, choice in selection.items():
            site = shop.basis.sites[name]
            if shop.job.machine is None and costs.is_used(site) and not costs.is_timed(site) and _has_time(shop):
                costs.measure(site, [EXACT, choice], shop.race_seconds / len(selection))
            took = Timing(costs.seconds(site, EXACT), costs.seconds(site, choice))
            maps[name][key] = _cell(took, _own_error(site, parts, rows.get(name))) | {"timed": costs.is_timed(site)}
    for entry in (whole, *maps.values()):
        entry.setdefault("largest", entry["request"])

    judge, job = shop.judge, shop.job
    held_back = {"samples": len(judge.held_back.samples), "error": finite(winner.error.value if winner else 0.0)}
    score = {"before": judge.original_score, "after": winner.score if winner else judge.original_score}
    return {
        "machine": {key: getattr(shop.machine, key) for key in ("cpu", "instruction_set", "threads")},
        **whole,
        "lstm_share": share._asdict(),
        "held_back": held_back | {"max_error": job.max_error if job.score is None else None},
        "score": None if job.score is None else score | {"max_drop": job.max_drop},
        "calibration_samples": shop.calibrated,
        "recovered": bool(winner and winner.recovered),
        "seconds": shop.clock.elapsed,
        "notes": list(shop.notes),
        "skipped": {name: why for name, why in shop.host.skipped.items() if name not in parts},
        "layers": {name: _layer(shop, name) for name in shop.original.widths},
        "maps": maps,
        "trials": [_trial(shop, trial) | {"won": trial is winner} for trial in judge.trials],
    }


def _has_time(shop: Workshop) -> bool:
    return shop.clock.total - shop.clock.elapsed > shop.clock.longest("timing", "packing", "packing")


def _cell(timing: Timing, error: float | None) -> dict[str, Any]:
    return {"seconds_before": timing.before, "seconds_after": timing.after, "error": finite(error)}


def _trial(shop: Workshop, trial: Trial) -> dict[str, Any]:
    return {
        "widths": trial.basis.narrowed,
        "forms": sorted({str(choice) for choice in trial.selection.values()}),
        "expected_seconds": trial.seconds,
        "error": finite(trial.error.value),
        "score": finite(trial.score),
        "recovered": trial.recovered,
        "passed": shop.judge.passes(trial),
    }


def _layer(shop: Workshop, name: str) -> dict[str, Any]:
    before, after = shop.original.widths[name], shop.basis.widths[name]
    if shop.job.plan is not None:
        untried = "as the plan asks" if shop.job.plan.widths.get(name, before) == after else "the plan failed"
    elif shop.job.allows("width"):
        untried = "the search ended before it came to this layer"
    else:
        untried = "'width' is not among the techniques"
    return {"before": before, "after": after, "reason": shop.width_reasons.get(name, untried)}


def _map(shop: Workshop, site: Site, choice: Choice) -> dict[str, Any]:
    before, after = sketch_of(site, EXACT), sketch_of(site, choice)
    cut, level = shop.basis.costs.regime(site)
    return {
        "shape": [site.original.outputs, site.original.inputs],
        "regime": f"{cut} ({level})",
        "reason": _reason(shop, site, choice),
        "bytes": {"before": before.nbytes, "after": after.nbytes},
        "at_four_bits": _at_four_bits(site, choice),
        "bytes_moved": {
            key: shop.basis.costs.bytes_moved(site, each) for key, each in (("before", EXACT), ("after", choice))
        },
        "multiply_adds": {"before": before.multiply_adds, "after": after.multiply_adds},
    }


def _at_four_bits(site: Site, choice: Choice) -> float:
    """The share of the map's multiply-adds."""
    blocks = sketch_of(site, choice).blocks
    shares = {"int4": 1.0, "dynamic": site.at_four_bits.get(choice, DYNAMIC_SHARE)}
    return sum(b.multiply_adds * shares.get(b.precision, 0.0) for b in blocks) / sum(b.multiply_adds for b in blocks)


def _reason(shop: Workshop, site: Site, choice: Choice) -> str:
    if shop.job.plan is not None:
        return (
            "as the plan asks" if Choice.of(shop.job.plan.maps.get(site.name, EXACT)) == choice else "the plan failed"
        )
    if not shop.basis.costs.is_used(site):
        return "the request does not use it"
    if not site.checked:
        return UNCHECKED
    if (sensitivities := shop.basis.sensitivities) is None:
        if any(trial.basis.sensitivities is not None for trial in shop.judge.trials):
            return "forms were compared at another width, but this plan won the last race"
        return "the search ended before it came to this map"
    if choice.shared:
        return f"one projection of h serves this map and {site.partner}"
    if choice.table:
        return "its inputs are rows of a small embedding, so their results are looked up"
    options = sensitivities.options(site)
    own = next((option for option in options if option.selection[site.name] == choice), None)
    if own is None or not math.isfinite(own.distance):
        return "a plan with int8 for all cells won the last race"
    faster = [option for option in pareto(options) if option.seconds < own.seconds]
    if not faster:
        return "the fastest form that was tried"
    rival = faster[0]
    harm = f" for {math.sqrt(rival.distance / own.distance):,.1f} times the error" if own.distance else ""
    saved = (own.seconds - rival.seconds) * 1e6
    return f"{rival.selection[site.name]} would save {saved:,.1f} µs{harm}, which the budget does not cover"


def _own_error(site: Site, parts: Mapping[str, Part], rows: Array | None) -> float | None:
    """The relative error of the map's own outputs, on inputs that the original gave it."""
    if rows is None or not len(rows):
        return None
    x = rows[:: math.ceil(len(rows) / SHOWN_ROWS)].astype(np.float64)
    part, expected = parts[site.part], reference.apply_map(site.original, x)
    if isinstance(part, Affine) and part.preview is not None:
        found = reference.apply_affine(replace(part, units=None), x) - (0 if part.bias is None else part.bias)
    else:
        found = reference.apply_map(maps_of(part, site.part)[site.name], x)
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))
