"""A search from start to end. From its first check on, there is always a result to return."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from leanlstm.adapters.errors import RecoveryError
from leanlstm.core import Network, Plan
from leanlstm.core.plan import Choice
from leanlstm.search.calibration import find_tables
from leanlstm.search.candidates import candidates, planned
from leanlstm.search.clock import Clock, OutOfTimeError
from leanlstm.search.conclusion import conclude
from leanlstm.search.costs import sketch_of
from leanlstm.search.frontier import Option, ladder
from leanlstm.search.host import Host, Trainer
from leanlstm.search.job import Job
from leanlstm.search.judge import ScoreError
from leanlstm.search.narrowing import find_layers, find_widths, follow_widths, planned_widths
from leanlstm.search.opening import check_int8, open_search
from leanlstm.search.progress import progress
from leanlstm.search.recovery import can_afford_training, recover
from leanlstm.search.result import Result
from leanlstm.search.sensitivity import Sensitivities, shortlist
from leanlstm.search.sites import Selection
from leanlstm.search.visibility import knock_out_each
from leanlstm.search.wording import INTERRUPTION, OUT_OF_TIME
from leanlstm.search.workshop import Workshop

# The most of the time left that each stage may take.
TIMING_SHARE = 0.15
IMPORTANCE_SHARE = 0.02
SENSITIVITY_SHARE = 0.55
SENSITIVITY_RUNS_SHARE = 0.05  # for running the model; fitting and packing the forms come on top
LONGEST_SENSITIVITY_RUN = 0.3  # seconds; more samples would not change the order of the forms
TEACHER_ERROR = 0.02
TIMING_SECONDS_PER_WEIGHT = 2e-8  # a guess at the time to make up and pack one form of a map


def optimize(host: Host, job: Job, clock: Clock) -> Result:
    with progress(clock) as announce:
        shop = Workshop(host, job, clock, announce)
        shop.keep_time_for_the_end()
        with _stopping_early(shop):
            _run_stages(shop)
        announce("timing the result")
        return conclude(shop)


@contextmanager
def _stopping_early(shop: Workshop) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        shop.notes.append(INTERRUPTION)
    except OutOfTimeError:
        shop.note_once(OUT_OF_TIME)
    except ScoreError as error:
        if shop.judge.original_score is None:
            raise
        shop.warn(f"The search stopped early, with the best that had been checked: {error}")
    except RecoveryError as error:
        shop.warn(f"Recovery stopped, and what had been checked before stands: {error}")


def _run_stages(shop: Workshop) -> None:
    job, plan = shop.job, shop.job.plan
    if plan is not None:  # most mistakes show before any work
        shop.take_up({name: part for name, part in shop.host.small_parts.items() if name in plan.maps})
        planned(plan, shop.basis.sites, (), tables=False)
    shop.judge.try_original()
    with shop.clock.timing("batch"):
        trainer = shop.host.trainer(shop.samples.calibration, job.train, job.loss, job.seed, scored=bool(job.score))
    open_search(shop)

    earlier = shop.basis.sites
    find_layers(shop)
    knock_out_each(shop, [site for name, site in shop.basis.sites.items() if name not in earlier])
    if shop.host.embeddings():
        with shop.clock.step("observing", guess=2 * shop.clock.longest("packing", "call")):
            find_tables(shop.host, shop.basis.sites, shop.basis.observer.rows(shop.captured))
    shop.calibrate()
    if plan is None:
        _search(shop, trainer)
    else:
        _follow_plan(shop, trainer, plan)


def _follow_plan(shop: Workshop, trainer: Trainer, plan: Plan) -> None:
    widths = planned_widths(shop, plan.widths)
    planned(plan, shop.basis.sites, ())
    weighed = widths or any(recipe.rank or recipe.density for recipe in plan.maps.values())
    can_train = _weigh_outputs(shop, trainer) if weighed else shop.has_training_data
    if widths:
        follow_widths(shop, trainer if can_train else None, widths)
        can_train = can_train and _weigh_outputs(shop, trainer)
    changed = [name for name, part in shop.basis.parts.items() if part is not shop.original.parts[name]]
    wanted = planned(plan, shop.basis.sites, changed)
    shop.announce("fitting and checking the plan")
    first = len(shop.judge.trials)
    try:
        if not shop.judge.passes(shop.check(wanted)) and can_train:
            recover(shop, trainer, [Option(shop.basis.seconds(wanted), 0.0, wanted)], persist=True)
    finally:
        shop.planned = shop.judge.trials[first:]


def _search(shop: Workshop, trainer: Trainer) -> None:
    if all(trial.is_lossless or not shop.judge.passes(trial) for trial in shop.judge.trials):
        check_int8(shop)  # calibration may have mended it
    can_train = _weigh_outputs(shop, trainer)
    if can_train and not shop.judge.holds_error:
        _choose_teacher(shop, trainer)
    if shop.layers:
        shop.time_the_rest(shop.basis, shop.basis.exact)
        with suppress(OutOfTimeError):
            find_widths(shop, trainer if can_train else None)
        can_train = can_train and (shop.basis is shop.original or _weigh_outputs(shop, trainer))
    basis = shop.basis
    sensitivities = basis.sensitivities = Sensitivities(basis.sites, _time_shortlists(shop), basis.costs)
    _measure(shop, sensitivities, trainer if can_train and not shop.judge.holds_error else None)
    if shop.clock.fits("check", "check"):
        shop.time_the_rest(basis, ladder(sensitivities.groups(), 0.0)[-1].selection)
    faster = _bisect(shop, ladder(sensitivities.groups(), basis.fixed_seconds))
    if can_train:
        recover(shop, trainer, faster, persist=shop.job.train is not None)


def _choose_teacher(shop: Workshop, trainer: Trainer) -> None:
    """A quicker one, since the teacher can otherwise take most of a training step."""
    for trial in shop.judge.trials:
        if not trial.is_lossless and shop.judge.passes(trial):
            cells = {name: part for name, part in trial.parts.items() if isinstance(part, Network)}
            if shop.plain_error(shop.host.parts | cells) < TEACHER_ERROR:
                trainer.teacher = shop.host.parts | cells
            return


def _time_shortlists(shop: Workshop) -> dict[str, list[Choice]]:
    sites, costs, clock = shop.basis.sites, shop.basis.costs, shop.clock
    shortlists = {}
    for name, site in sites.items():
        with clock.step("shortlist"):
            shortlists[name] = shortlist(site, candidates(site, shop.job), costs)
    if shop.job.machine is None:
        shop.announce(f"timing {sum(map(len, shortlists.values()))} forms of {len(shortlists)} maps")
        with clock.at_most(TIMING_SHARE):
            for index, (name, site) in enumerate(sites.items()):
                work = sum(sketch_of(site, choice).multiply_adds for choice in shortlists[name])
                if costs.is_used(site) and work * TIMING_SECONDS_PER_WEIGHT < clock.left:
                    costs.measure(site, shortlists[name], clock.left / (len(sites) - index))
    return shortlists


def _weigh_outputs(shop: Workshop, trainer: Trainer) -> bool:
    """Returns whether the model can be trained at all."""
    if not shop.has_training_data or not can_afford_training(shop):
        return False
    try:
        for name, importance in trainer.importance(shop.basis.parts, IMPORTANCE_SHARE * shop.clock.left).items():
            site = shop.basis.sites[name]
            site.importance = importance if len(importance) == site.original.outputs else None
    except RecoveryError as error:
        if shop.job.train is None:
            shop.notes.append(f"There was no recovery: {error}.")
        else:
            shop.warn(f"There was no recovery: {error}")
        return False
    return True


def _measure(shop: Workshop, sensitivities: Sensitivities, trainer: Trainer | None) -> None:
    shop.announce("measuring how sensitive each map is")
    clock, complete = shop.clock, True
    seconds = min(SENSITIVITY_RUNS_SHARE * clock.left / sensitivities.count(), LONGEST_SENSITIVITY_RUN)
    distance: Callable[[], float] | None = None if trainer is None else trainer.divergence(shop.basis.parts, seconds)
    distance = distance or shop.distance(seconds)
    with clock.at_most(min(SENSITIVITY_SHARE, 1 - clock.longest("check") / max(clock.left, 1e-9))):
        for selection in sensitivities.pending():
            try:
                if _use_form(shop, selection):
                    with clock.step("distance"):
                        sensitivities.record(selection, distance())
            except OutOfTimeError:  # a later form may be quicker to fit
                complete = False
                if not clock.fits("packing", "distance"):
                    break
    if not complete:
        shop.note_once(OUT_OF_TIME)


def _use_form(shop: Workshop, selection: Selection) -> bool:
    try:
        shop.host.use(shop.basis.fitter.parts({**shop.basis.exact, **selection}))
    except ValueError as error:  # such as a weight beyond the range of float16
        shop.note_once(f"A form is left out: {error}.")
        return False
    return True


def _bisect(shop: Workshop, rungs: list[Option]) -> list[Option]:
    """Finds the fastest rung that passes as it is, and returns those beyond it."""
    passed, failed = (0 if rungs[0].selection == shop.basis.exact else -1), len(rungs)
    while failed - passed > 1 and shop.clock.fits("check"):
        middle = (passed + failed) // 2
        shop.announce(f"checking a plan of about {rungs[middle].seconds * 1e6:,.0f} µs")
        if shop.judge.passes(shop.check(rungs[middle].selection)):
            passed = middle
        else:
            failed = middle
    return rungs[passed + 1 :]
