"""Chooses how each map is stored: orders whole plans by time, checks them, and trains the lossy ones."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

from leanlstm.core import Part, qualified
from leanlstm.core.network import networks_in
from leanlstm.search.candidates import TABLE, candidates, has_table
from leanlstm.search.clock import Clock, OutOfTimeError
from leanlstm.search.evaluator import Evaluator
from leanlstm.search.frontier import WORTHWHILE, Option, ladder
from leanlstm.search.judge import Trial
from leanlstm.search.log import Log
from leanlstm.search.loop import Best, Candidate, Loop
from leanlstm.search.sites import EXACT, Selection
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.stages.sensitivity import Sensitivities, shortlist
from leanlstm.search.timer import Timer
from leanlstm.search.training import CAUTION, Training
from leanlstm.search.wording import OUT_OF_TIME

LONGEST_RUN = 0.3  # seconds for one form's distance; more samples would not change their order
HARMLESS = 0.25  # of a plan's own distance; adding that much to it moves its error by a tenth
ROUNDS, PATIENCE = 8, 0.95
STRIDE = 4.0  # the most by which a round of training aims to multiply the distance of the best so far
MOST_SETBACKS = 2  # rounds that do harm
SETBACKS = "Fine-tuning made the plans worse, even at a lower rate, so it was stopped."


def rank_forms(
    sized: SizedModel, evaluator: Evaluator, timer: Timer, training: Training, clock: Clock, log: Log
) -> list[Option]:
    """For each time, the plan that is expected to do the least harm. They get faster."""
    job, shortlists = evaluator.job, {}
    is_whole = sized.costs.has_ids = timer.has_graph or (evaluator.host.whole and job.train is not None)
    for site in sized.sites.values():
        with clock.step("shortlist"):
            # A whole model looks its rows up by their ids, which is exact and next to free.
            looked_up = is_whole and has_table(site) and not job.standard_onnx
            shortlists[site] = [EXACT, TABLE] if looked_up else shortlist(site, candidates(site, job), sized.costs)
    log.announce(f"timing {sum(map(len, shortlists.values()))} ways to store {len(shortlists)} matrices")
    with clock.stage("timing"):
        timer.time_forms(sized.costs, shortlists)

    log.announce("measuring how sensitive each matrix is")
    measured = Sensitivities(sized.sites, {site.name: each for site, each in shortlists.items()}, sized.costs)
    sized.sensitivities, seconds = measured, min(clock.allowance("distances") / measured.count(), LONGEST_RUN)
    by_loss = training.is_possible and not evaluator.judge.holds_error
    measure = (by_loss and training.trainer.divergence(sized.parts, seconds)) or evaluator.distance(
        sized.parts, seconds
    )

    def distance(selection: Selection) -> float:
        clock.require(clock.longest("distance"))
        evaluator.host.use(sized.fitter.parts({**sized.exact, **selection}))
        with clock.step("distance"):
            return measure()

    with clock.keeping(clock.longest("check")), clock.stage("sensitivity"):
        for selection in measured.pending():
            try:
                measured.record(selection, distance(selection))
            except OutOfTimeError:  # a later form may be quicker to fit
                log.note(OUT_OF_TIME)
            except ValueError as error:  # such as a weight beyond the range of float16
                log.note(f"One way to store a matrix was left out: {error}.")
    with suppress(OutOfTimeError), clock.keeping(clock.longest("check", "check")):
        timer.time_the_rest(sized, ladder(measured.groups(), 0.0)[-1].selection)
    rungs = ladder(measured.groups(), sized.workload.fixed_seconds)
    with suppress(OutOfTimeError):
        if job.allows("activations") and not job.standard_onnx:
            return _with_fast_activations(sized, rungs, distance)
    return rungs


def _with_fast_activations(
    sized: SizedModel, rungs: list[Option], distance: Callable[[Selection], float]
) -> list[Option]:
    """Each rung takes them if they gain enough, and harm it little."""
    networks = networks_in(sized.parts)
    cells = {qualified(name, key, "recurrent"): cell for name, each in networks.items() for key, cell in each.cells()}
    names = [name for name, cell in cells.items() if cell.variant is None and sized.sites[name].checked]

    def faster(selection: Selection) -> Selection:
        return {**selection, **{name: replace(selection.get(name, EXACT), activations="fast") for name in names}}

    saved = sized.seconds(sized.exact) - sized.seconds(faster(sized.exact))
    if saved < WORTHWHILE * rungs[-1].seconds:
        return rungs
    added = distance(faster(sized.exact))
    changed = [Option(each.seconds - saved, each.distance + added, faster(each.selection)) for each in rungs]
    # The rungs that are too accurate to hide it in are followed by the fastest of them with it.
    plain = sum(not added <= HARMLESS * each.distance for each in rungs)
    return rungs[:plain] + changed[max(plain - 1, 0) :]


def check_forms(sized: SizedModel, rungs: list[Option], evaluator: Evaluator, clock: Clock, log: Log) -> Best:
    """The fastest rung that passes as it is."""

    def check(rung: Option, _: float) -> Trial:
        log.announce(f"checking a plan of about {rung.seconds * 1e6:,.0f} us")
        return evaluator.check(sized, rung.selection)

    loop = Loop(evaluator.judge, clock, Best(sized.seconds(sized.exact)))
    loop.run([lambda _: [Candidate(r.seconds, partial(check, r)) for r in rungs if r.selection != sized.exact]])
    return loop.best


def train_forms(
    sized: SizedModel,
    rungs: list[Option],
    start: Best,
    evaluator: Evaluator,
    training: Training,
    clock: Clock,
    log: Log,
) -> None:
    """Spends the time that is left on the rungs beyond `start`. Without `train`, each has only one round."""
    recovery, trains_on = _Recovery(sized, evaluator, training, log), evaluator.job.train is not None

    def within_reach(best: Best) -> list[Candidate]:
        faster = [rung for rung in rungs if rung.seconds < (1 - 2 * WORTHWHILE) * best.cost]
        if not faster or recovery.is_stopped:
            return []
        source = None if best is start else best.trial
        # What is left of the harm after training is about in proportion to the distance before it.
        stride = 1 / max(0 if source is None else evaluator.judge.excess(source), 1 / STRIDE)
        reach = faster[0].distance * (stride**2 if trains_on else stride)
        return [recovery.candidate(rung, source, trains_on=trains_on) for rung in faster if rung.distance <= reach]

    Loop(evaluator.judge, clock, start).run(
        [within_reach], rounds=ROUNDS, patience=PATIENCE, step=training.step_seconds(sized)
    )


def train_plan(
    sized: SizedModel, wanted: Selection, evaluator: Evaluator, training: Training, clock: Clock, log: Log
) -> None:
    """Until the user's own plan passes."""
    only = _Recovery(sized, evaluator, training, log).candidate(
        Option(sized.seconds(wanted), 0.0, wanted), None, trains_on=True
    )
    loop = Loop(evaluator.judge, clock, Best(2 * only.cost))
    loop.run([lambda _: [only]], rounds=ROUNDS, step=training.step_seconds(sized))


class _Recovery:
    """Trains plans of one sized model. A round that leaves a plan worse than it was is undone."""

    def __init__(self, sized: SizedModel, evaluator: Evaluator, training: Training, log: Log) -> None:
        self._sized, self._evaluator, self._trainer, self._log = sized, evaluator, training.trainer, log
        self._latest: dict[float, Mapping[str, Part]] = {}  # of each rung, by its time
        self._setbacks = 0

    @property
    def is_stopped(self) -> bool:
        return self._setbacks == MOST_SETBACKS

    def candidate(self, rung: Option, source: Trial | None, *, trains_on: bool) -> Candidate:
        """It is cut from `source`, where that has enough left."""
        return Candidate(rung.seconds, partial(self._round, rung, source), trains_on)

    def _round(self, rung: Option, source: Trial | None, seconds: float) -> Trial | None:
        if self.is_stopped:
            return None
        self._log.announce(f"training a plan of about {rung.seconds * 1e6:,.0f} us")
        sized, evaluator, selection = self._sized, self._evaluator, rung.selection
        if rung.seconds in self._latest:
            parts = self._latest[rung.seconds]
        elif source is None:
            parts = sized.fitter.parts(_half_pruned(selection, {}))
        else:
            parts = sized.fitter.continued(source.parts, source.selection, _half_pruned(selection, source.selection))
        error, judge = min(evaluator.plain_error(parts), 1.0), evaluator.judge
        densities = {name: choice.density for name, choice in selection.items() if choice.density is not None}
        earlier = [each for each in judge.trials if each.sized is sized and each.selection == selection]
        trained = self._trainer.train(
            parts, seconds, error, densities, CAUTION**self._setbacks, by_labels=sized.by_labels
        )
        trial = evaluator.check(sized, selection, trained)
        if earlier:
            harmed = any(judge.harm(e) < judge.harm(trial) and judge.excess(e) < judge.excess(trial) for e in earlier)
        else:  # pruning does harm of its own, and labels may rightly lead away from the original
            harmed = judge.holds_error and not densities and evaluator.plain_error(trained) > error
        if judge.passes(trial) or not harmed:
            self._latest[rung.seconds] = trained
        else:
            self._setbacks += 1
        if self.is_stopped:
            self._log.note(SETBACKS)
        return trial


def _half_pruned(wanted: Selection, had: Selection) -> Selection:
    """Where a round starts. Training prunes the rest of the way, a little at a time."""
    return {
        name: choice
        if choice.density is None or had.get(name) == choice
        else replace(choice, density=choice.density**0.5)
        for name, choice in wanted.items()
    }
