"""The first checks of a search, which give it a good result early: plain int8, and float32 to fall back on."""

from contextlib import suppress

from leanlstm.core.plan import Choice
from leanlstm.search.clock import Clock, OutOfTimeError
from leanlstm.search.evaluator import Evaluator
from leanlstm.search.hosts.deadline import seconds_to_pack
from leanlstm.search.judge import Trial
from leanlstm.search.log import Log
from leanlstm.search.sites import EXACT, Site
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.stages.visibility import knock_out_all, knock_out_each

STEPS_TO_INT8 = 3  # the time of so many checks of float32 goes to knocking out, rounding and checking


def open_search(original: SizedModel, evaluator: Evaluator, clock: Clock, log: Log, *, real_values: bool) -> None:
    """`real_values` says whether the model is known to predict those, and not classes."""
    one_check = seconds_to_pack(clock, original.parts) + sum(evaluator.held_back.seconds) + clock.longest("score")
    if hurried := not clock.fits(STEPS_TO_INT8 * one_check) or evaluator.job.plan is not None:
        evaluator.check(original, original.exact)
    log.announce("finding out what the check can see")
    knock_out_all(original, evaluator, log, real_values=real_values)
    int8 = None
    with suppress(OutOfTimeError):
        int8 = check_int8(original, evaluator, log)
    if not hurried:
        evaluator.check(original, original.exact)
    knock_out_each(original.sites.values(), original, evaluator, clock, log)
    if int8 is not None and evaluator.judge.unseen_changes(int8):
        check_int8(original, evaluator, log)


def check_int8(original: SizedModel, evaluator: Evaluator, log: Log) -> Trial | None:
    """The likely winner; or else the same with the ends of the model in float32, as those round the worst."""
    job, judge, sites = evaluator.job, evaluator.judge, original.sites
    if job.plan is not None or job.standard_onnx or not job.allows("precision"):
        return None
    free = [site for site in sites.values() if original.costs.is_used(site) and site.name not in judge.blind]
    trial = None
    for rounded in dict.fromkeys([tuple(free), tuple(site for site in free if not _is_at_an_end(site))]):
        if rounded and (trial is None or not judge.passes(trial)):
            log.announce("checking int8")
            trial = evaluator.check(
                original, {n: Choice("int8") if site in rounded else EXACT for n, site in sites.items()}
            )
    return trial


def _is_at_an_end(site: Site) -> bool:
    return site.role == "output" or site.name.removeprefix(site.part).lstrip(".") in ("l0.input", "l0_reverse.input")
