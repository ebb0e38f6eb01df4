"""Finds the smallest float32 model that keeps to the budget: by cutting units from the best so far, or afresh."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from leanlstm.compress.narrow import afresh
from leanlstm.core import Network, Part
from leanlstm.core.embedded import EmbeddedNetwork
from leanlstm.core.network import networks_in
from leanlstm.core.plan import Choice
from leanlstm.search.candidates import TABLE, has_table
from leanlstm.search.clock import Clock, OutOfTimeError
from leanlstm.search.evaluator import Evaluator
from leanlstm.search.judge import Trial
from leanlstm.search.log import Log
from leanlstm.search.loop import Best, Candidate, Loop
from leanlstm.search.sized_model import SizedModel, layer_widths
from leanlstm.search.stages.calibration import calibrate
from leanlstm.search.stages.narrowing import NO_TIME, Layers
from leanlstm.search.stages.tracing import Layer, layers_of
from leanlstm.search.stages.units import narrow
from leanlstm.search.timer import Timer
from leanlstm.search.training import CAUTION, Training

# Whole vectors. The machine's profile cannot tell widths this small apart from its noise.
SMALL_WIDTHS = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128)
CUTS, FRESH = (3 / 4, 1 / 2, 3 / 8, 1 / 4), 1 / 4  # of the best so far. Training starts with a half
LATENCY_WIDTH = 48  # however narrow a layer is, a step waits about as long as the products of so many units take
LAYERS_FOR_LABELS = 2  # a single one finds an alignment too slowly
ERROR_SHARE = 0.5  # of max_error. Errors add in squares, so most is left for precision, which gains more
ROUNDS, PATIENCE = 24, 0.65
WORTHWHILE = 1.15  # times as fast as the best so far; a smaller model risks more on new data
CUT_RATE_SCALE = 0.6  # of the rate of a fresh student
# The size of a fresh student's embedding. Rows that began as noise keep most of it, and a student would learn that too.
FAINT = 0.04

Sizing = Mapping[str, int]
"""Widths by layer, or depths by network."""


class Sizes:
    def __init__(
        self, layers: Layers, evaluator: Evaluator, timer: Timer, training: Training, clock: Clock, log: Log
    ) -> None:
        self.layers, self._evaluator, self._timer, self._training = layers, evaluator, timer, training
        self._job, self._clock, self._log = evaluator.job, clock, log

    def smallest(self, original: SizedModel) -> SizedModel:
        """Without training, only units that are idle or that repeat others can go."""
        judge, reasons = self._evaluator.judge, self._log.width_reasons
        reasons |= self.layers.leave_out_unchecked(original)
        if not self.layers.traced:
            return original
        reasons |= dict.fromkeys(self.layers.traced, NO_TIME)
        loop, checked = Loop(judge, self._clock, Best(_cost(original.widths)), ERROR_SHARE), len(judge.trials)

        def ladder(propose: Callable[[SizedModel], list[Candidate]]) -> Callable[[Best], list[Candidate]]:
            return lambda best: propose(original if best.trial is None else best.trial.sized)

        with suppress(OutOfTimeError):
            loop.run([ladder(self._plain_cuts)], patience=PATIENCE)
            if self._training.is_possible and self._job.train is not None:
                ladders, step = [ladder(self._trained_cuts), ladder(self._fresh)], self._training.step_seconds(original)
                small = _cost(dict.fromkeys(original.widths, SMALL_WIDTHS[-1]))
                loop.run(ladders, rounds=ROUNDS, patience=PATIENCE, step=step, small=small)
        best = original if loop.best.trial is None else loop.best.trial.sized
        if not self._job.allows("width"):
            reasons.clear()
        elif not self._plain_cuts(best):
            reasons |= dict.fromkeys(self.layers.traced, "no narrower layer is faster")
        elif not all(judge.passes(trial, ERROR_SHARE) for trial in judge.trials[checked:]):
            reasons |= dict.fromkeys(self.layers.traced, "no narrower one that was tried kept to the budget")
        return best

    def as_planned(self, original: SizedModel, widths: Sizing, depths: Sizing) -> SizedModel:
        """It trains for half the time if it does not pass as it is."""
        self._log.announce(f"narrowing to {_described(widths)}" if widths else "dropping layers")
        judge, clock, widths = self._evaluator.judge, self._clock, dict(widths)
        for name, depth in depths.items():  # the last layer that stays takes the place of the last of all
            own = list(layer_widths({name: original.parts[name]}))
            widths |= dict.fromkeys(own[depth:], widths.get(own[depth - 1], original.widths[own[depth - 1]]))
        sized = original.resized(self._parts(original, widths, depths))
        trials = [self._evaluator.check(sized, sized.exact)]
        if not judge.passes(trials[0]) and self._training.is_possible:
            student = Candidate(1, self._student(original, widths, depths, if_faster=False))
            step = self._training.step_seconds(original)
            Loop(judge, clock, Best(2)).run([lambda _: [student]], rounds=2, patience=PATIENCE, step=step)
            trials += student.trials
        return min(trials, key=judge.excess).sized

    def _plain_cuts(self, parent: SizedModel) -> list[Candidate]:
        def check(widths: Sizing, _: float) -> Trial:
            self._log.announce(f"checking {_described(widths)}")
            sized = parent.resized(self._parts(parent, widths, {}))
            return self._evaluator.check(sized, sized.exact)

        return [Candidate(_cost(parent.widths | each), partial(check, each)) for each in self._cuts(parent, CUTS)[:1]]

    def _trained_cuts(self, parent: SizedModel) -> list[Candidate]:
        cuts = self._cuts(parent, CUTS)
        return [Candidate(_cost(parent.widths | each), self._student(parent, each, {}), True) for each in cuts]

    def _fresh(self, parent: SizedModel) -> list[Candidate]:
        """Only a small one learns enough from scratch in the time."""
        own = {name: parent.widths[name] for name in self._traced(parent)}
        small = [{name: min(width, most) for name, width in own.items()} for most in SMALL_WIDTHS[::-1]]
        sizes = [*self._cuts(parent, [FRESH]), *small] if self._job.allows("width") else [own]
        found = {each.cost: each for widths in sizes if (each := self._afresh(parent, widths))}
        return [found[cost] for cost in sorted(found, reverse=True)]

    def _afresh(self, parent: SizedModel, widths: Sizing) -> Candidate | None:
        """With a layer fewer where that can be."""
        depths, left = {}, parent.widths | dict(widths)
        for name in {layer.part for layer in self.layers.traced.values()}:
            network = networks_in(parent.parts)[name]
            own = list(layer_widths({name: network}))
            alike = widths.keys() >= set(own) and len({widths[key] for key in own}) == 1
            if alike and all(cell.gate is None for _, cell in network.cells()):
                least = min(len(own), LAYERS_FOR_LABELS) if self._afresh_by_labels else 1
                depths[name] = max(len(own) - (name in self.layers.shallow), least)
                left = {key: width for key, width in left.items() if key not in own[depths[name] :]}
        return Candidate(_cost(left), self._student(parent, widths, depths), True) if depths else None

    @property
    def _afresh_by_labels(self) -> bool:
        """Where the loss leaves the outputs open, a small student finds its own sooner than it can copy another's."""
        return self._training.trainer.leaves_outputs_open and not self._evaluator.judge.holds_error

    def _student(
        self, parent: SizedModel, widths: Sizing, depths: Sizing, *, if_faster: bool = True
    ) -> Callable[[float], Trial | None]:
        """The networks in `depths` start from random weights. A round that does harm is undone, and the rate falls."""
        parts: dict[str, Part] = {}
        rate_scale, least_harm = 1.0 if depths else CUT_RATE_SCALE, math.inf
        by_labels = parent.by_labels or (bool(depths) and self._afresh_by_labels)

        def one_round(seconds: float) -> Trial | None:
            nonlocal rate_scale, least_harm
            if not parts:
                parts.update(self._parts(parent, widths, depths, regrow=not depths))
                parts.update(self._with_embeddings(parts))
                if if_faster and self._gain(parent.resized(parts), parent) < WORTHWHILE:
                    return None
            self._log.announce(f"training {_described(layer_widths(parts))}{' afresh' if depths else ''}")
            taught = {name: part for name, part in parts.items() if if_faster or part is not parent.parts[name]}
            trained = parts | self._training.trainer.distil(taught, seconds, rate_scale=rate_scale, by_labels=by_labels)
            sized = parent.resized(trained, trained=True, fresh=bool(depths), by_labels=by_labels)
            trial = self._evaluator.check(sized, sized.exact)
            if (harm := self._evaluator.judge.harm(trial)) <= least_harm:
                parts.update(trained)
                least_harm = harm
            else:
                rate_scale /= CAUTION
            return trial

        return one_round

    def _gain(self, sized: SizedModel, parent: SizedModel) -> float:
        """In the forms that they are likely to end in. The narrowest layers are fastest in float32."""
        precisions = ("int8", "float32") if self._job.allows("precision") else ("float32",)
        models = [
            (each, {name: TABLE if has_table(site) else Choice(precision) for name, site in each.sites.items()})
            for precision in precisions
            for each in (sized, parent)
        ]
        laps = self._timer.requests(models)
        own, theirs = (min(range(first, len(models), 2), key=laps.median) for first in (0, 1))
        return laps.gain(own, theirs).ratio

    def _parts(self, parent: SizedModel, widths: Sizing, depths: Sizing, *, regrow: bool = False) -> dict[str, Part]:
        """With `regrow`, the gradient chooses some of the units."""
        evaluator, clock = self._evaluator, self._clock
        if parent.calibrated is None:
            calibrate(parent, evaluator, clock, self._log)
        pulls = partial(self._training.trainer.pulls, seconds=clock.allowance("race")) if regrow else None
        with clock.step("narrowing", sum(parent.widths[name] ** 3 for name in widths)):
            parts = narrow(parent, self._traced(parent), widths, pulls)
        parts = self._with_embeddings(parts) if depths else parts
        rng = np.random.default_rng(self._job.seed)
        for name, depth in depths.items():
            network = networks_in(parts)[name]
            if isinstance(network, EmbeddedNetwork):
                rows = network.rows * np.float32(FAINT / (np.sqrt(np.square(network.rows).mean()) or 1))
                network = replace(network, rows=rows)
            parts[name] = afresh(network, depth, rng)
        return parts

    def _with_embeddings(self, parts: Mapping[str, Part]) -> dict[str, Part]:
        """Each network that has an embedding to itself brings it along."""
        joined, rows = dict(parts), self._evaluator.host.free_embeddings
        for name, embedding in self.layers.embeddings.items():
            if type(network := parts.get(name)) is Network:
                joined[name] = EmbeddedNetwork.of(network, embedding, rows[embedding])
        return joined

    def _traced(self, sized: SizedModel) -> dict[str, Layer]:
        return layers_of(sized.parts, self.layers.traced)

    def _cuts(self, parent: SizedModel, shares: Iterable[float]) -> list[dict[str, int]]:
        """Those that differ from the parent and from each other."""
        cuts = [{name: parent.widths[name] for name in self._traced(parent)}]
        for share in shares if self._job.allows("width") else ():
            if (widths := {name: self._good_width(width, share) for name, width in cuts[0].items()}) != cuts[-1]:
                cuts.append(widths)
        return cuts[1:]

    def _good_width(self, width: int, share: float) -> int:
        """The first from that share of `width` up that is worth having on this machine, or else the next below."""
        if (least := math.ceil(share * width)) <= SMALL_WIDTHS[-1]:
            narrower = [each for each in SMALL_WIDTHS if each < width] or [width]
            return next((each for each in narrower if each >= least), narrower[-1])
        return self._timer.good_width(least, width) or min(width, least + -least % SMALL_WIDTHS[0])


def _cost(widths: Sizing) -> int:
    return sum(width**2 + LATENCY_WIDTH**2 for width in widths.values())


def _described(widths: Sizing) -> str:
    return f"a width of {' and '.join(map(str, dict.fromkeys(widths.values())))}"
