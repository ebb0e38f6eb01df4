"""A search from start to end. From its first check on, there is always a result to return."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from leanlstm.core import Network, Plan
from leanlstm.core.errors import RecoveryError
from leanlstm.core.plan import Choice
from leanlstm.search.candidates import TABLE, candidates, has_table, planned
from leanlstm.search.clock import Clock, OutOfTimeError
from leanlstm.search.costs import sketch_of
from leanlstm.search.frontier import Option, ladder
from leanlstm.search.hosts.protocol import Host, Trainer
from leanlstm.search.job import Job
from leanlstm.search.judge import ScoreError
from leanlstm.search.progress import progress
from leanlstm.search.result import Result
from leanlstm.search.sites import EXACT, Selection
from leanlstm.search.stages.activations import with_fast_activations
from leanlstm.search.stages.calibration import find_tables
from leanlstm.search.stages.conclusion import conclude
from leanlstm.search.stages.narrowing import find_layers, find_sizes, follow_sizes, planned_depths, planned_widths
from leanlstm.search.stages.opening import check_int8, open_search
from leanlstm.search.stages.recovery import can_afford_training, recover
from leanlstm.search.stages.sensitivity import Sensitivities, shortlist
from leanlstm.search.stages.visibility import knock_out_each
from leanlstm.search.state import SearchState
from leanlstm.search.wording import INTERRUPTION, OUT_OF_TIME

# The most of the time left that each stage may take.
TIMING_SHARE = 0.15
IMPORTANCE_SHARE = 0.02
SENSITIVITY_SHARE = 0.55
SENSITIVITY_RUNS_SHARE = 0.05  # for running the model; fitting and packing the forms come on top
LONGEST_SENSITIVITY_RUN = 0.3  # seconds; more samples would not change the order of the forms
TEACHER_ERROR = 0.02
GRAPH_FROM, CALLS_PER_GRAPH = 45, 400  # seconds, and calls, that must be left to spare a tenth for capturing the graph
TIMING_SECONDS_PER_WEIGHT = 2e-8  # a guess at the time to make up and pack one form of a map


def optimize(host: Host, job: Job, clock: Clock) -> Result:
    with progress(clock) as announce:
        search = SearchState(host, job, clock, announce)
        search.keep_time_for_the_end()
        with _stopping_early(search):
            _run_stages(search)
        announce("timing the result")
        return conclude(search)


@contextmanager
def _stopping_early(search: SearchState) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        search.notes.append(INTERRUPTION)
    except OutOfTimeError:
        search.note_once(OUT_OF_TIME)
    except ScoreError as error:
        if search.judge.original_score is None:
            raise
        search.warn(f"The search stopped early, with the best that had been checked: {error}")
    except RecoveryError as error:
        search.warn(f"Fine-tuning stopped, and what had been checked before stands: {error}")


def _run_stages(search: SearchState) -> None:
    job, plan = search.job, search.job.plan
    if plan is not None:  # most mistakes show before any work
        search.take_up({name: part for name, part in search.host.small_parts.items() if name in plan.maps})
        planned(plan, search.sized.sites, (), tables=False)
    search.judge.try_original()
    with search.clock.timing("batch"):
        trainer = search.host.trainer(search.samples.calibration, job.train, job.loss, job.seed, scored=bool(job.score))
    search.judge.reads_logits = job.score is not None and trainer.reads_logits
    search.judge.predicts_values = job.score is not None and trainer.predicts_values
    if job.score is None:
        search.vary_samples()
    open_search(search)

    earlier = search.sized.sites
    find_layers(search)
    knock_out_each(search, [site for name, site in search.sized.sites.items() if name not in earlier])
    if search.host.embeddings():
        with search.clock.step("observing", guess=2 * search.clock.longest("packing", "call")):
            find_tables(search.host, search.sized.sites, search.sized.observer.rows(search.captured))
    search.calibrate()
    if plan is None:
        _search(search, trainer)
    else:
        _follow_plan(search, trainer, plan)


def _follow_plan(search: SearchState, trainer: Trainer, plan: Plan) -> None:
    widths, depths = planned_widths(search, plan.widths), planned_depths(search, plan.depths)
    planned(plan, search.sized.sites, ())
    weighed = widths or depths or any(recipe.rank or recipe.density for recipe in plan.maps.values())
    can_train = _weigh_outputs(search, trainer) if weighed else search.has_training_data
    if widths or depths:
        follow_sizes(search, trainer if can_train else None, widths, depths)
        can_train = can_train and _weigh_outputs(search, trainer)
    changed = [name for name, part in search.sized.parts.items() if part is not search.original.parts[name]]
    wanted = planned(plan, search.sized.sites, changed)
    search.announce("fitting and checking the plan")
    first = len(search.judge.trials)
    try:
        if not search.judge.passes(search.check(wanted)) and can_train:
            recover(search, trainer, [Option(search.sized.seconds(wanted), 0.0, wanted)], persist=True)
    finally:
        search.planned = search.judge.trials[first:]


def _search(search: SearchState, trainer: Trainer) -> None:
    if all(trial.is_lossless or not search.judge.passes(trial) for trial in search.judge.trials):
        check_int8(search)  # calibration may have mended it
    if search.job.machine is None and search.clock.left > max(
        GRAPH_FROM, CALLS_PER_GRAPH * search.clock.longest("call")
    ):
        search.announce("capturing the whole model")
        search.has_graph = search.host.take_graph(search.samples.request)
    can_train = _weigh_outputs(search, trainer)
    if can_train and not search.judge.holds_error:
        _choose_teacher(search, trainer)
    if search.layers:
        search.time_the_rest(search.sized, search.sized.exact)
        with suppress(OutOfTimeError):
            find_sizes(search, trainer if can_train else None)
        can_train = can_train and (search.sized is search.original or _weigh_outputs(search, trainer))
    sized = search.sized
    sensitivities = sized.sensitivities = Sensitivities(sized.sites, _time_shortlists(search), sized.costs)
    distance = _measure(search, sensitivities, trainer if can_train and not search.judge.holds_error else None)
    if search.clock.fits("check", "check"):
        search.time_the_rest(sized, ladder(sensitivities.groups(), 0.0)[-1].selection)
    rungs = ladder(sensitivities.groups(), sized.fixed_seconds)
    with suppress(OutOfTimeError):
        rungs = with_fast_activations(search, rungs, distance)
    faster = _bisect(search, rungs)
    if can_train:
        recover(search, trainer, faster, persist=search.job.train is not None)


def _choose_teacher(search: SearchState, trainer: Trainer) -> None:
    """A quicker one, since the teacher can otherwise take most of a training step."""
    for trial in search.judge.trials:
        if not trial.is_lossless and search.judge.passes(trial):
            cells = {name: part for name, part in trial.parts.items() if isinstance(part, Network)}
            if search.plain_error(search.host.parts | cells) < TEACHER_ERROR:
                trainer.teacher = search.host.parts | cells
            return


def _time_shortlists(search: SearchState) -> dict[str, list[Choice]]:
    sites, costs, clock = search.sized.sites, search.sized.costs, search.clock
    shortlists = {}
    for name, site in sites.items():
        with clock.step("shortlist"):
            # A whole model looks its rows up by their ids, which is exact and next to free.
            looked_up = search.has_graph and has_table(site) and not search.job.standard_onnx
            shortlists[name] = [EXACT, TABLE] if looked_up else shortlist(site, candidates(site, search.job), costs)
    if search.job.machine is None:
        search.announce(f"timing {sum(map(len, shortlists.values()))} ways to store {len(shortlists)} matrices")
        with clock.at_most(TIMING_SHARE):
            for index, (name, site) in enumerate(sites.items()):
                work = sum(sketch_of(site, choice).multiply_adds for choice in shortlists[name])
                if costs.is_used(site) and work * TIMING_SECONDS_PER_WEIGHT < clock.left:
                    costs.measure(site, shortlists[name], clock.left / (len(sites) - index))
    return shortlists


def _weigh_outputs(search: SearchState, trainer: Trainer) -> bool:
    """Returns whether the model can be trained at all."""
    if not search.has_training_data or not can_afford_training(search):
        return False
    try:
        for name, importance in trainer.importance(search.sized.parts, IMPORTANCE_SHARE * search.clock.left).items():
            site = search.sized.sites[name]
            site.importance = importance if len(importance) == site.original.outputs else None
    except RecoveryError as error:
        if search.job.train is None:
            search.notes.append(f"There was no fine-tuning: {error}.")
        else:
            search.warn(f"There was no fine-tuning: {error}")
        return False
    return True


def _measure(search: SearchState, sensitivities: Sensitivities, trainer: Trainer | None) -> Callable[[], float]:
    """Returns the measure that it used."""
    search.announce("measuring how sensitive each matrix is")
    clock, complete = search.clock, True
    seconds = min(SENSITIVITY_RUNS_SHARE * clock.left / sensitivities.count(), LONGEST_SENSITIVITY_RUN)
    distance: Callable[[], float] | None = None if trainer is None else trainer.divergence(search.sized.parts, seconds)
    distance = distance or search.distance(seconds)
    with clock.at_most(min(SENSITIVITY_SHARE, 1 - clock.longest("check") / max(clock.left, 1e-9))):
        for selection in sensitivities.pending():
            try:
                if _use_form(search, selection):
                    with clock.step("distance"):
                        sensitivities.record(selection, distance())
            except OutOfTimeError:  # a later form may be quicker to fit
                complete = False
                if not clock.fits("packing", "distance"):
                    break
    if not complete:
        search.note_once(OUT_OF_TIME)
    return distance


def _use_form(search: SearchState, selection: Selection) -> bool:
    try:
        search.host.use(search.sized.fitter.parts({**search.sized.exact, **selection}))
    except ValueError as error:  # such as a weight beyond the range of float16
        search.note_once(f"One way to store a matrix was left out: {error}.")
        return False
    return True


def _bisect(search: SearchState, rungs: list[Option]) -> list[Option]:
    """Finds the fastest rung that passes as it is, and returns those beyond it."""
    passed, failed = (0 if rungs[0].selection == search.sized.exact else -1), len(rungs)
    while failed - passed > 1 and search.clock.fits("check"):
        middle = (passed + failed) // 2
        search.announce(f"checking a plan of about {rungs[middle].seconds * 1e6:,.0f} us")
        if search.judge.passes(search.check(rungs[middle].selection)):
            passed = middle
        else:
            failed = middle
    return rungs[passed + 1 :]
