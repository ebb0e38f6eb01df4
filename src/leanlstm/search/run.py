"""A search from start to end. From its first check on, there is always a result to return."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from leanlstm.adapters.errors import RecoveryError
from leanlstm.core import Plan
from leanlstm.core.plan import Choice
from leanlstm.search.candidates import candidates, planned
from leanlstm.search.clock import Clock
from leanlstm.search.conclusion import conclude
from leanlstm.search.frontier import Option, ladder
from leanlstm.search.host import Host, Trainer
from leanlstm.search.job import Job
from leanlstm.search.judge import ScoreError
from leanlstm.search.narrowing import find_widths, follow_widths, planned_widths
from leanlstm.search.progress import progress
from leanlstm.search.recovery import recover
from leanlstm.search.result import Result
from leanlstm.search.sensitivity import Sensitivities, shortlist
from leanlstm.search.sites import EXACT
from leanlstm.search.wording import INTERRUPTION
from leanlstm.search.workshop import Workshop

# The most of the time left that each stage may take.
TIMING_SHARE = 0.15
IMPORTANCE_SHARE = 0.02
SENSITIVITY_SHARE = 0.55
SENSITIVITY_RUNS_SHARE = 0.05  # for running the model; fitting and packing the forms come on top
LONGEST_SENSITIVITY_RUN = 0.3  # seconds; more samples would not change the order of the forms
TEACHER_ERROR, TEACHER_CHECKS = 0.02, 20


def optimize(host: Host, job: Job, clock: Clock) -> Result:
    with progress(clock) as announce:
        shop = Workshop(host, job, clock, announce)
        widths = {} if job.plan is None else planned_widths(shop, job.plan.widths)
        if job.plan is not None:
            planned(job.plan, shop.basis.sites, ())  # most mistakes show before anything is narrowed
        trainer = host.trainer(shop.samples.calibration, job.train, job.loss, job.seed, scored=job.score is not None)
        with _stopping_early(shop):
            shop.check(shop.basis.exact)
            shop.calibrate()
            if job.plan is None:
                _search(shop, trainer)
            else:
                _follow_plan(shop, trainer, job.plan, widths)
        announce("timing the result")
        return conclude(shop)


@contextmanager
def _stopping_early(shop: Workshop) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        shop.notes.append(INTERRUPTION)
    except ScoreError as error:
        shop.warn(f"The search stopped early, with the best that had been checked: {error}")
    except RecoveryError as error:
        shop.warn(f"Recovery stopped, and what had been checked before stands: {error}")


def _follow_plan(shop: Workshop, trainer: Trainer, plan: Plan, widths: Mapping[str, int]) -> None:
    weighed = widths or any(recipe.rank or recipe.density for recipe in plan.maps.values())
    can_train = _weigh_outputs(shop, trainer) if weighed else shop.has_training_data
    if widths:
        follow_widths(shop, trainer if can_train else None, widths)
        can_train = can_train and _weigh_outputs(shop, trainer)
    changed = [name for name, part in shop.basis.parts.items() if part is not shop.original.parts[name]]
    wanted = planned(plan, shop.basis.sites, changed)
    shop.announce("fitting and checking the plan")
    if not shop.judge.passes(shop.check(wanted)) and can_train:
        recover(shop, trainer, [Option(shop.basis.seconds(wanted), 0.0, wanted)], persist=True)


def _search(shop: Workshop, trainer: Trainer) -> None:
    can_train = _weigh_outputs(shop, trainer)
    if shop.layers or (can_train and shop.job.train is not None):
        _try_int8(shop, trainer)
    if shop.layers:
        shop.time_the_rest(shop.basis, shop.basis.exact)
        find_widths(shop, trainer if can_train else None)
        can_train = can_train and (shop.basis is shop.original or _weigh_outputs(shop, trainer))
    basis = shop.basis
    sensitivities = basis.sensitivities = Sensitivities(basis.sites, _time_shortlists(shop), basis.costs)
    _measure(shop, sensitivities, trainer if can_train and shop.job.score is not None else None)
    if shop.clock.fits("check", "check"):
        shop.time_the_rest(basis, ladder(sensitivities.groups(), 0.0)[-1].selection)
    faster = _bisect(shop, ladder(sensitivities.groups(), basis.fixed_seconds))
    if can_train:
        recover(shop, trainer, faster, persist=shop.job.train is not None)


def _try_int8(shop: Workshop, trainer: Trainer) -> None:
    """An early result worth having, and a quicker teacher, which can otherwise take most of a training step."""
    if shop.job.allows("precision") and shop.clock.left > TEACHER_CHECKS * shop.clock.longest("check"):
        sites = shop.basis.sites.items()
        selection = {name: Choice("int8") if site.checked and site.role != "output" else EXACT for name, site in sites}
        if (
            shop.judge.passes(trial := shop.check(selection))
            and trial.score is not None
            and shop.plain_error() < TEACHER_ERROR
        ):
            trainer.teacher = trial.parts


def _time_shortlists(shop: Workshop) -> dict[str, list[Choice]]:
    shortlists = {
        name: shortlist(site, candidates(site, shop.job), shop.basis.costs) for name, site in shop.basis.sites.items()
    }
    if shop.job.machine is None:
        shop.announce(f"timing {sum(map(len, shortlists.values()))} forms of {len(shortlists)} maps")
        end = shop.clock.left * (1 - TIMING_SHARE)
        for index, (name, site) in enumerate(shop.basis.sites.items()):
            spare = shop.clock.left - end
            if spare > shop.clock.longest("timing") and shop.basis.costs.is_used(site):
                with shop.clock.timing("timing"):
                    shop.basis.costs.measure(site, shortlists[name], spare / (len(shop.basis.sites) - index))
    return shortlists


def _weigh_outputs(shop: Workshop, trainer: Trainer) -> bool:
    """Returns whether the model can be trained at all."""
    if not shop.has_training_data or not shop.clock.fits("check", "check"):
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
    clock, end = shop.clock, shop.clock.left * (1 - SENSITIVITY_SHARE)
    seconds = min(SENSITIVITY_RUNS_SHARE * clock.left / sensitivities.count(), LONGEST_SENSITIVITY_RUN)
    distance: Callable[[], float] | None = None if trainer is None else trainer.divergence(shop.basis.parts, seconds)
    distance = distance or shop.distance(seconds)
    for selection in sensitivities.pending():
        if clock.left - end < clock.longest("sensitivity") or not clock.fits("sensitivity", "check"):
            shop.notes.append("There was no time to try every form of every map; more minutes may find a faster plan.")
            return
        with clock.timing("sensitivity"):
            try:
                shop.host.use(shop.basis.fitter.parts({**shop.basis.exact, **selection}))
            except ValueError as error:  # such as a weight beyond the range of float16
                if (note := f"A form is left out: {error}.") not in shop.notes:
                    shop.notes.append(note)
                continue
            sensitivities.record(selection, distance())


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
