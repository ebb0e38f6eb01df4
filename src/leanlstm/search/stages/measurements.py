"""What a search measured, as plain JSON values. docs/optimize.md lists the fields."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from leanlstm.core import Affine, Part, maps_of, reference
from leanlstm.core.arrays import Array
from leanlstm.core.plan import Choice
from leanlstm.machine import Gain
from leanlstm.machine.cost_model import DYNAMIC_SHARE
from leanlstm.search.clock import OutOfTimeError
from leanlstm.search.comparison import Comparison
from leanlstm.search.costs import Costs, sketch_of
from leanlstm.search.frontier import pareto
from leanlstm.search.judge import REQUEST, Trial
from leanlstm.search.sites import EXACT, Selection, Site
from leanlstm.search.stages.final_race import Standings, Timing, is_a_gain, race_models
from leanlstm.search.stages.recurrent_share import Share
from leanlstm.search.state import SearchState
from leanlstm.search.wording import UNCHECKED, UNSEEN, finite

SHOWN_ROWS = 32  # of a map's inputs, on which its own error is found
SECONDS_PER_WEIGHT = 1e-7  # a guess at the time to find a map's own time and error


@dataclass
class Details:
    """What is measured only to be shown, as far as time allows. All go by "request" or "largest", and then by map."""

    timings: dict[str, Timing] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    costs: dict[str, Costs] = field(default_factory=dict)
    map_errors: dict[str, dict[str, float | None]] = field(default_factory=dict)


def add_details(search: SearchState, winner: Trial | None, details: Details) -> None:
    host, sized, inputs = (
        search.host,
        search.sized,
        dict(zip(("request", "largest"), search.timed_samples, strict=False)),
    )
    selection, parts = ({}, {}) if winner is None else (winner.selection, winner.parts)
    for key, sample in inputs.items():
        if key == "largest":
            found = race_models(search, sample, [] if winner is None else [winner], search.race_seconds / 2, rounds=1)
            timing = details.timings[key] = Standings(found).timing(winner)
            if is_a_gain(Gain(1 / timing.gain.ratio, timing.gain.noise)):
                search.notes.append(
                    "The largest sample is slower than before. If such inputs matter, give one as request=."
                )
        host.use({})
        if not (shown := Comparison(host, [sample], 0, search.job.error)).samples:
            raise OutOfTimeError
        host.use_as_result(parts)
        details.errors[key] = shown.error().value
    for key, sample in inputs.items() if selection and not search.job.standard_onnx else ():
        host.use(sized.parts if sized.is_resized else {})
        captured = host.capture(sample)
        costs = sized.costs if key == "request" else Costs(search.machine, sized.sites, captured)
        details.costs[key], errors = costs, details.map_errors.setdefault(key, {})
        with search.clock.step("observing", guess=2 * search.clock.longest("packing", "call")):
            rows = sized.observer.rows(captured)
        for name, choice in selection.items():
            site = sized.sites[name]
            with search.clock.step("showing", site.original.inputs * site.original.outputs, SECONDS_PER_WEIGHT):
                if search.job.machine is None and costs.is_used(site) and not costs.is_timed(site):
                    costs.measure(site, [EXACT, choice], search.race_seconds / 4 / len(selection))
                errors[name] = _own_error(site, parts, rows.get(name))


def measurements(
    search: SearchState, winner: Trial | None, standings: Standings, details: Details, share: Share
) -> dict[str, Any]:
    judge, job = search.judge, search.job
    selection, parts = ({}, {}) if winner is None else (winner.selection, winner.parts)
    shown = {} if job.standard_onnx else selection  # the engine's figures for a map would not be the file's
    maps = {name: _map(search, search.sized.sites[name], choice) for name, choice in shown.items()}
    whole: dict[str, Any] = {}
    for key, timing in ({"request": standings.timing(winner)} | details.timings).items():
        whole[key] = _cell(timing.before, timing.after, details.errors.get(key, None if winner else 0.0))
        whole[key] |= {"noise": timing.gain.noise, "reliable": timing.gain.reliable}
        if (costs := details.costs.get(key, search.sized.costs if key == "request" else None)) is not None:
            for name, cell in _map_cells(search, shown, costs, timing, details.map_errors.get(key, {})).items():
                maps[name][key] = cell
    for entry in (whole, *maps.values()):
        entry.setdefault("largest", entry["request"])

    held_back = {"samples": len(judge.held_back.samples), "error": finite(winner.error.value if winner else 0.0)}
    held_back["guarded_error"] = finite(winner.error.guarded if winner else 0.0)
    beyond = {name: finite(winner.beyond.get(name, 0.0) if winner else 0.0) for name in judge.beyond if name != REQUEST}
    score = {"before": judge.original_score, "after": winner.score if winner else judge.original_score}
    return {
        "model": search.host.name,
        "machine": {key: getattr(search.machine, key) for key in ("cpu", "instruction_set", "threads")},
        **whole,
        "lstm_share": share._asdict(),
        "held_back": held_back | {"max_error": job.max_error if judge.holds_error else None},
        "variations": beyond,
        "score": None if judge.original_score is None else score | {"max_drop": job.max_drop},
        "calibration_samples": search.calibrated,
        "recovered": bool(winner and winner.recovered),
        "seconds": search.clock.elapsed,
        "notes": list(search.notes),
        "skipped": {name: why for name, why in search.host.skipped.items() if name not in parts},
        "layers": {name: _layer(search, name) for name in search.original.widths},
        "maps": maps,
        "original_bytes_moved": _original_bytes_moved(search, {search.sized.sites[name].part for name in shown}),
        "trials": [
            _trial(search, trial, standings.seconds(trial, winner)) | {"won": trial is winner} for trial in judge.trials
        ],
    }


def _original_bytes_moved(search: SearchState, parts: set[str]) -> int:
    """The maps' own figures start from the narrowed model, and lack the layers that were dropped."""
    original = search.original
    return sum(original.costs.bytes_moved(site, EXACT) for site in original.sites.values() if site.part in parts)


def _map_cells(
    search: SearchState, selection: Selection, costs: Costs, whole: Timing, errors: Mapping[str, float | None]
) -> dict[str, dict[str, Any]]:
    """Maps are timed apart from the model and at other moments, so their sum is scaled down if it exceeds the whole."""
    sites = {name: search.sized.sites[name] for name in selection}
    times = {name: (costs.seconds(site, EXACT), costs.seconds(site, selection[name])) for name, site in sites.items()}
    scale = min(whole.after / (sum(after for _, after in times.values()) or 1), 1.0)
    return {
        name: _cell(scale * before, scale * after, errors.get(name)) | {"timed": costs.is_timed(sites[name])}
        for name, (before, after) in times.items()
    }


def _cell(before: float, after: float, error: float | None) -> dict[str, Any]:
    return {"seconds_before": before, "seconds_after": after, "error": finite(error)}


def _trial(search: SearchState, trial: Trial, seconds: float) -> dict[str, Any]:
    return {
        "widths": dict.fromkeys(search.original.widths.keys() - trial.sized.widths.keys(), 0) | trial.sized.narrowed,
        "forms": sorted({str(choice) for choice in trial.selection.values()}),
        "expected_seconds": seconds,
        "error": finite(trial.error.value),
        "score": finite(trial.score),
        "recovered": trial.recovered,
        "passed": search.judge.passes(trial),
    }


def _layer(search: SearchState, name: str) -> dict[str, Any]:
    before, after = search.original.widths[name], search.sized.widths.get(name, 0)
    if not after:
        return {"before": before, "after": 0, "reason": "the layers below it are enough"}
    if search.job.plan is not None:
        untried = "as the plan asks" if search.job.plan.widths.get(name, before) == after else "the plan failed"
    elif search.job.allows("width"):
        untried = "the search ended before it came to this layer"
    else:
        untried = "'width' is not among the techniques"
    return {"before": before, "after": after, "reason": search.width_reasons.get(name, untried)}


def _map(search: SearchState, site: Site, choice: Choice) -> dict[str, Any]:
    before, after = sketch_of(site, EXACT), sketch_of(site, choice)
    cut, level = search.sized.costs.regime(site)
    return {
        "shape": [site.original.outputs, site.original.inputs],
        "regime": f"{cut} ({level})",
        "reason": _reason(search, site, choice),
        "bytes": {"before": before.nbytes, "after": after.nbytes},
        "at_four_bits": _at_four_bits(site, choice),
        "bytes_moved": {
            key: search.sized.costs.bytes_moved(site, each) for key, each in (("before", EXACT), ("after", choice))
        },
        "multiply_adds": {"before": before.multiply_adds, "after": after.multiply_adds},
    }


def _at_four_bits(site: Site, choice: Choice) -> float:
    """The share of the map's multiply-adds."""
    blocks = sketch_of(site, choice).blocks
    shares = {"int4": 1.0, "dynamic": site.at_four_bits.get(replace(choice, activations="exact"), DYNAMIC_SHARE)}
    return sum(b.multiply_adds * shares.get(b.precision, 0.0) for b in blocks) / sum(b.multiply_adds for b in blocks)


def _reason(search: SearchState, site: Site, choice: Choice) -> str:
    if search.job.plan is not None:
        return (
            "as the plan asks" if Choice.of(search.job.plan.maps.get(site.name, EXACT)) == choice else "the plan failed"
        )
    if not search.sized.costs.is_used(site):
        return "the request does not use it"
    if not site.reached:
        return UNCHECKED
    if site.name in search.judge.blind:
        return UNSEEN
    if (sensitivities := search.sized.sensitivities) is None:
        if any(trial.sized.sensitivities is not None for trial in search.judge.trials):
            return "the options were compared at another width, but this plan won the last race"
        return "the search ended before it came to this matrix"
    if choice.shared:
        return f"one projection of h serves this matrix and {site.partner}"
    if choice.table:
        return "its inputs are rows of a small embedding, so their results are looked up"
    options = sensitivities.options(site)
    own = next(
        (option for option in options if option.selection[site.name] == replace(choice, activations="exact")), None
    )
    if own is None or not math.isfinite(own.distance):
        return "a plan with int8 for all cells won the last race"
    faster = [option for option in pareto(options) if option.seconds < own.seconds]
    if not faster:
        return "the fastest option that was tried"
    rival = faster[0]
    harm = f" for {math.sqrt(rival.distance / own.distance):,.1f} times the error" if own.distance else ""
    saved = (own.seconds - rival.seconds) * 1e6
    return f"{rival.selection[site.name]} would save {saved:,.1f} us{harm}, which the budget does not cover"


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
