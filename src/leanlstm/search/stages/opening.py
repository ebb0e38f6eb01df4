"""The first checks of a search, which give it a good result early: plain int8, and float32 to fall back on."""

from contextlib import suppress

from leanlstm.core.plan import Choice
from leanlstm.search.clock import OutOfTimeError
from leanlstm.search.hosts.deadline import seconds_to_pack
from leanlstm.search.judge import Trial
from leanlstm.search.sites import EXACT, Site
from leanlstm.search.stages.visibility import knock_out_all, knock_out_each
from leanlstm.search.state import SearchState

STEPS_TO_INT8 = 3  # the time of so many checks of float32 goes to knocking out, rounding and checking


def open_search(search: SearchState) -> None:
    sized, clock = search.sized, search.clock
    one_check = seconds_to_pack(clock, sized.parts) + sum(search.judge.held_back.seconds) + clock.longest("score")
    if hurried := clock.left < STEPS_TO_INT8 * one_check or search.job.plan is not None:
        search.check(sized.exact)
    search.announce("finding out what the check can see")
    knock_out_all(search)
    search.keep_time_for_the_end()
    int8 = None
    with suppress(OutOfTimeError):
        int8 = check_int8(search)
    if not hurried:
        search.check(sized.exact)
    knock_out_each(search, sized.sites.values())
    if int8 is not None and search.judge.unseen_changes(int8):
        check_int8(search)


def check_int8(search: SearchState) -> Trial | None:
    """The likely winner; or else the same with the ends of the model in float32, as those round the worst."""
    job, judge, sites = search.job, search.judge, search.sized.sites
    if job.plan is not None or job.standard_onnx or not job.allows("precision"):
        return None
    free = [site for site in sites.values() if search.sized.costs.is_used(site) and site.name not in judge.blind]
    trial = None
    for rounded in dict.fromkeys([tuple(free), tuple(site for site in free if not _is_at_an_end(site))]):
        if rounded and (trial is None or not judge.passes(trial)):
            search.announce("checking int8")
            trial = search.check({name: Choice("int8") if site in rounded else EXACT for name, site in sites.items()})
    return trial


def _is_at_an_end(site: Site) -> bool:
    return site.role == "output" or site.name.removeprefix(site.part).lstrip(".") in ("l0.input", "l0_reverse.input")
