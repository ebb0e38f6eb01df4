"""A search from start to end. From its first check on, there is always a result to return."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from leanlstm.core import Plan
from leanlstm.core.errors import RecoveryError
from leanlstm.search.candidates import planned
from leanlstm.search.clock import Clock, OutOfTimeError
from leanlstm.search.evaluator import Evaluator, ScoreError
from leanlstm.search.hosts.protocol import Host
from leanlstm.search.job import Job
from leanlstm.search.log import Log, logging
from leanlstm.search.result import Result
from leanlstm.search.sized_model import SizedModel, Workload
from leanlstm.search.stages.calibration import calibrate, find_tables, mark_reached
from leanlstm.search.stages.conclusion import conclude
from leanlstm.search.stages.forms import check_forms, rank_forms, train_forms, train_plan
from leanlstm.search.stages.narrowing import find_layers, planned_sizes
from leanlstm.search.stages.opening import check_int8, open_search
from leanlstm.search.stages.sizes import Sizes
from leanlstm.search.stages.visibility import knock_out_each
from leanlstm.search.timer import Timer
from leanlstm.search.training import Training
from leanlstm.search.wording import INTERRUPTION, OUT_OF_TIME


def optimize(host: Host, job: Job, clock: Clock, timer_class: type[Timer] = Timer) -> Result:
    with logging(clock) as log:
        copying = clock.elapsed  # the host has copied the model, and will again
        log.announce("running the original model")
        evaluator = Evaluator(host, job, clock)
        log.notes += host.notes
        log.announce("measuring this machine")
        timer = timer_class(evaluator, clock)
        workload = Workload(timer.machine, evaluator.captured, timer.machine.seconds_per_call)
        original = SizedModel(host.parts, workload, clock)
        with clock.stage("reading"):
            mark_reached(evaluator.host, original, evaluator.held_back.samples)
        timer.keep_time_for_the_end(copying)
        with _stopping_early(evaluator, log):
            training = _open(original, evaluator, clock, log)
            timer.keep_time_for_the_end(copying)  # by now, packing has been timed
            sizes = _survey(original, evaluator, timer, training, clock, log)
            if job.plan is None:
                _search(original, sizes, evaluator, timer, training, clock, log)
            else:
                _follow(job.plan, original, sizes, evaluator, training, clock, log)
        log.announce("timing the result")
        timer.release_that_time(copying, packs=bool(evaluator.judge.trials))
        return conclude(original, evaluator, timer, clock, log)


@contextmanager
def _stopping_early(evaluator: Evaluator, log: Log) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        log.note(INTERRUPTION)
    except OutOfTimeError:
        log.note(OUT_OF_TIME)
    except ScoreError as error:
        if evaluator.judge.original_score is None:
            raise
        log.warn(f"The search stopped early, with the best that had been checked: {error}")
    except RecoveryError as error:
        log.warn(f"Fine-tuning stopped, and what had been checked before stands: {error}")


def _open(original: SizedModel, evaluator: Evaluator, clock: Clock, log: Log) -> Training:
    """Shows the user's mistakes before any work, and then secures a first result."""
    host, job = evaluator.host, evaluator.job
    if job.plan is not None:
        original.add({name: part for name, part in host.small_parts.items() if name in job.plan.maps})
        mark_reached(host, original, [])
        planned(job.plan, original.sites, (), tables=False)
    evaluator.try_original()
    training = Training(evaluator, clock, log)
    if job.score is None:
        evaluator.vary_samples(original.parts)
    else:
        evaluator.reads_logits = training.trainer.reads_logits
    open_search(original, evaluator, clock, log, real_values=bool(job.score) and training.trainer.predicts_values)
    return training


def _survey(
    original: SizedModel, evaluator: Evaluator, timer: Timer, training: Training, clock: Clock, log: Log
) -> Sizes:
    """Finds out what reads each layer, and what each map is given."""
    plan = evaluator.job.plan
    if plan is None or plan.widths or plan.depths:
        timer.take_graph(log.announce)
    with clock.stage("tracing") if plan is None else nullcontext():
        layers = find_layers(original, evaluator, clock, log)
    if readers := {
        n: part for n, part in evaluator.host.small_parts.items() if n in layers.readers - original.parts.keys()
    }:
        original.add(readers)
        mark_reached(evaluator.host, original, [])
        knock_out_each([original.sites[name] for name in readers], original, evaluator, clock, log)
    find_tables(evaluator.host, original, clock)
    calibrate(original, evaluator, clock, log)
    return Sizes(layers, evaluator, timer, training, clock, log)


def _search(
    original: SizedModel, sizes: Sizes, evaluator: Evaluator, timer: Timer, training: Training, clock: Clock, log: Log
) -> None:
    judge = evaluator.judge
    if all(trial.is_lossless or not judge.passes(trial) for trial in judge.trials):
        check_int8(original, evaluator, log)  # calibration may have mended it
    training.weigh_outputs(original)
    training.choose_teacher()
    with clock.stage("sizes"):
        sized = sizes.smallest(original)
    if sized is not original:
        calibrate(sized, evaluator, clock, log)
        training.weigh_outputs(sized)
    rungs = rank_forms(sized, evaluator, timer, training, clock, log)
    best = check_forms(sized, rungs, evaluator, clock, log)
    if training.is_possible and not sized.by_labels:  # its score is too noisy to tell trained forms apart
        train_forms(sized, rungs, best, evaluator, training, clock, log)


def _follow(
    plan: Plan, original: SizedModel, sizes: Sizes, evaluator: Evaluator, training: Training, clock: Clock, log: Log
) -> None:
    widths, depths = planned_sizes(plan, original, sizes.layers, evaluator.job, log)
    planned(plan, original.sites, ())
    sized, judge = original, evaluator.judge
    if widths or depths or any(recipe.rank or recipe.density for recipe in plan.maps.values()):
        training.weigh_outputs(original)
    if widths or depths:
        sized = sizes.as_planned(original, widths, depths)
        calibrate(sized, evaluator, clock, log)
        training.weigh_outputs(sized)
    wanted = planned(
        plan, sized.sites, [name for name, part in sized.parts.items() if part is not original.parts[name]]
    )
    log.announce("fitting and checking the plan")
    first = len(judge.trials)
    try:
        if not judge.passes(evaluator.check(sized, wanted)) and training.is_possible:
            train_plan(sized, wanted, evaluator, training, clock, log)
    finally:
        judge.planned = judge.trials[first:]
