"""What a search measured, as plain JSON values. docs/optimize.md lists the fields."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from leanlstm.core import Affine, Part, maps_of, reference
from leanlstm.core.arrays import Array
from leanlstm.core.plan import Choice
from leanlstm.machine import Gain
from leanlstm.machine.cost_model import DYNAMIC_SHARE
from leanlstm.search.clock import Clock, OutOfTimeError
from leanlstm.search.comparison import Comparison
from leanlstm.search.costs import Costs, sketch_of
from leanlstm.search.errors import Error
from leanlstm.search.evaluator import Evaluator
from leanlstm.search.frontier import Option, pareto
from leanlstm.search.judge import REQUEST, Trial
from leanlstm.search.log import Log
from leanlstm.search.sites import EXACT, Site
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.stages.final_race import Standings, Timing, is_a_gain
from leanlstm.search.stages.recurrent_share import Share
from leanlstm.search.timer import Timer
from leanlstm.search.wording import UNCHECKED, UNSEEN, finite

SHOWN_ROWS = 32  # of a map's inputs, on which its own error is found


class Measurements:
    """Of the `winner`, or else of the original. The details go by "request" or "largest", and then by map."""

    def __init__(self, winner: Trial | None, original: SizedModel, evaluator: Evaluator, log: Log) -> None:
        self._winner, self._original, self._evaluator, self._log = winner, original, evaluator, log
        self._job, self._judge = evaluator.job, evaluator.judge
        self.sized = original if winner is None else winner.sized
        self.selection, self.parts = ({}, {}) if winner is None else (winner.selection, winner.parts)
        self._shown = {} if self._job.standard_onnx else self.selection  # the engine's figures would not be the file's
        self._timings: dict[str, Timing] = {}
        self._errors: dict[str, float] = {}
        self._costs = {"request": self.sized.costs}
        self._map_errors: dict[str, dict[str, float | None]] = {"request": {}, "largest": {}}

    def add_details(self, timer: Timer, clock: Clock) -> None:
        """What is measured only to be shown, as far as time allows."""
        host, samples, sized, winner = self._evaluator.host, self._evaluator.samples, self.sized, self._winner
        inputs = {"request": samples.request} | (
            {} if samples.largest is samples.request else {"largest": samples.largest}
        )
        for key, sample in inputs.items():
            if key == "largest":
                found = timer.race(sample, [] if winner is None else [winner], timer.race_seconds / 2, 1)
                timing = self._timings[key] = Standings(found).timing(winner)
                if is_a_gain(Gain(1 / timing.gain.ratio, timing.gain.noise)):
                    self._log.note(
                        "The largest sample is slower than before. If such inputs matter, give one as request=."
                    )
            host.use({})
            if not (shown := Comparison(host, [sample], 0, self._job.error)).samples:
                raise OutOfTimeError
            host.use_as_result(self.parts)
            self._errors[key] = shown.error().value
        for key, sample in inputs.items() if self._shown else ():
            host.use(sized.parts if sized.is_resized else {})
            captured = host.capture(sample)
            costs = self._costs.setdefault(key, Costs(timer.machine, sized.sites, captured))
            with clock.step("observing", guess=2 * clock.longest("packing", "call")):
                rows = sized.observer.rows(captured)
            for name, choice in self._shown.items():
                site = sized.sites[name]
                with clock.step("showing", site.original.inputs * site.original.outputs):
                    if not costs.is_timed(site):
                        timer.time_forms(costs, {site: [EXACT, choice]}, timer.race_seconds / 4 / len(self._shown))
                    self._map_errors[key][name] = _own_error(site, self.parts, rows.get(name))

    def as_json(self, standings: Standings, share: Share, seconds: float) -> dict[str, Any]:
        job, judge, evaluator, winner, original = self._job, self._judge, self._evaluator, self._winner, self._original
        maps = {name: self._map(self.sized.sites[name], choice) for name, choice in self._shown.items()}
        whole: dict[str, Any] = {}
        for key, timing in ({"request": standings.timing(winner)} | self._timings).items():
            whole[key] = _cell(timing.before, timing.after, self._errors.get(key, None if winner else 0.0))
            whole[key] |= {"noise": timing.gain.noise, "reliable": timing.gain.reliable}
            for name, cell in self._map_cells(key, timing).items() if key in self._costs else ():
                maps[name][key] = cell
        for entry in (whole, *maps.values()):
            entry.setdefault("largest", entry["request"])

        error, beyond = (Error.exactly(0.0), {}) if winner is None else (winner.error, winner.beyond)
        score = {"before": judge.original_score, "after": winner.score if winner else judge.original_score}
        # The maps' own figures start from the narrowed model, and lack the layers that were dropped.
        parts = {self.sized.sites[name].part for name in self._shown}
        moved = sum(original.costs.bytes_moved(site, EXACT) for site in original.sites.values() if site.part in parts)
        return {
            "model": evaluator.host.name,
            "machine": {key: getattr(original.workload.machine, key) for key in ("cpu", "instruction_set", "threads")},
            **whole,
            "lstm_share": share._asdict(),
            "held_back": {
                "samples": len(evaluator.held_back.samples),
                "error": finite(error.value),
                "guarded_error": finite(error.guarded),
                "max_error": job.max_error if judge.holds_error else None,
            },
            "variations": {name: finite(beyond.get(name, 0.0)) for name in evaluator.beyond if name != REQUEST},
            "score": None if judge.original_score is None else score | {"max_drop": job.max_drop},
            "calibration_samples": self.sized.calibrated or original.calibrated or 0,
            "recovered": bool(winner and winner.recovered),
            "seconds": seconds,
            "notes": list(self._log.notes),
            "skipped": {name: why for name, why in evaluator.host.skipped.items() if name not in self.parts},
            "layers": {name: self._layer(name) for name in original.widths},
            "maps": maps,
            "original_bytes_moved": moved,
            "trials": [self._trial(trial, standings.seconds(trial, winner)) for trial in judge.trials],
        }

    def _map_cells(self, key: str, whole: Timing) -> dict[str, dict[str, Any]]:
        """Maps are timed apart from the model and at other moments, so their sum is scaled down to fit the whole."""
        costs, errors, sites = self._costs[key], self._map_errors[key], self.sized.sites
        times = {name: [costs.seconds(sites[name], each) for each in (EXACT, own)] for name, own in self._shown.items()}
        scale = min(whole.after / (sum(after for _, after in times.values()) or 1), 1.0)
        return {
            name: _cell(scale * before, scale * after, errors.get(name)) | {"timed": costs.is_timed(sites[name])}
            for name, (before, after) in times.items()
        }

    def _trial(self, trial: Trial, seconds: float) -> dict[str, Any]:
        return {
            "widths": dict.fromkeys(self._original.widths.keys() - trial.sized.widths.keys(), 0) | trial.sized.narrowed,
            "forms": sorted({str(choice) for choice in trial.selection.values()}),
            "expected_seconds": seconds,
            "error": finite(trial.error.value),
            "score": finite(trial.score),
            "recovered": trial.recovered,
            "passed": self._judge.passes(trial),
            "won": trial is self._winner,
        }

    def _layer(self, name: str) -> dict[str, Any]:
        before, after, plan = self._original.widths[name], self.sized.widths.get(name, 0), self._job.plan
        if not after:
            return {"before": before, "after": 0, "reason": "the layers below it are enough"}
        if plan is not None:
            untried = "as the plan asks" if plan.widths.get(name, before) == after else "the plan failed"
        elif self._job.allows("width"):
            untried = "the search ended before it came to this layer"
        else:
            untried = "'width' is not among the techniques"
        return {"before": before, "after": after, "reason": self._log.width_reasons.get(name, untried)}

    def _map(self, site: Site, choice: Choice) -> dict[str, Any]:
        before, after, costs = sketch_of(site, EXACT), sketch_of(site, choice), self.sized.costs
        return {
            "shape": [site.original.outputs, site.original.inputs],
            "regime": "{} ({})".format(*costs.regime(site)),
            "reason": self._reason(site, choice),
            "bytes": {"before": site.groups * before.nbytes, "after": site.groups * after.nbytes},
            "at_four_bits": _at_four_bits(site, choice),
            "bytes_moved": {"before": costs.bytes_moved(site, EXACT), "after": costs.bytes_moved(site, choice)},
            "multiply_adds": {"before": site.groups * before.multiply_adds, "after": site.groups * after.multiply_adds},
        }

    def _reason(self, site: Site, choice: Choice) -> str:
        if (plan := self._job.plan) is not None:
            return "as the plan asks" if Choice.of(plan.maps.get(site.name, EXACT)) == choice else "the plan failed"
        if not self.sized.costs.is_used(site):
            return "the request does not use it"
        if not site.reached:
            return UNCHECKED
        if site.name in self._judge.blind:
            return UNSEEN
        if self.sized.sensitivities is not None:
            return _reason_among(self.sized.sensitivities.options(site), site, choice)
        if any(trial.sized.sensitivities is not None for trial in self._judge.trials):
            return "the options were compared at another width, but this plan won the last race"
        return "the search ended before it came to this matrix"


def _cell(before: float, after: float, error: float | None) -> dict[str, Any]:
    return {"seconds_before": before, "seconds_after": after, "error": finite(error)}


def _at_four_bits(site: Site, choice: Choice) -> float:
    """The share of the map's multiply-adds."""
    blocks = sketch_of(site, choice).blocks
    shares = {"int4": 1.0, "dynamic": site.at_four_bits.get(replace(choice, activations="exact"), DYNAMIC_SHARE)}
    return sum(b.multiply_adds * shares.get(b.precision, 0.0) for b in blocks) / sum(b.multiply_adds for b in blocks)


def _reason_among(options: list[Option], site: Site, choice: Choice) -> str:
    if choice.shared:
        return f"one projection of h serves this matrix and {site.partner}"
    if choice.table:
        return "its inputs are rows of a small embedding, so their results are looked up"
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
