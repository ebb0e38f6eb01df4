"""Tells the user where the samples show too little to be sure of a result."""

from leanlstm.search.evaluator import Evaluator
from leanlstm.search.log import Log
from leanlstm.search.sized_model import SizedModel
from leanlstm.search.wording import listed

ENOUGH_SAMPLES, LEAST_SAMPLES = 8, 3  # held back; with fewer than the second, no margin makes up for what is unknown


def weigh_evidence(original: SizedModel, evaluator: Evaluator, log: Log, *, lossy: bool) -> None:
    """Doubts about a `lossy` result are warnings as well as notes."""

    def doubt(message: str, *, grave: bool = True) -> None:
        log.warn(message) if lossy and grave else log.note(f"{message}.")

    host, judge, samples = evaluator.host, evaluator.judge, evaluator.samples
    if samples.repeats:
        log.note(f"{samples.repeats} of the samples repeat others, and were left out.")
    if judge.holds_error and 0 < (count := len(evaluator.held_back.samples)) < ENOUGH_SAMPLES:
        remedy = "allow more minutes" if count < len(samples.held_back) else "give a few dozen samples"
        effect = "may be over max_error on other inputs"
        if count >= LEAST_SAMPLES and evaluator.job.plan is None:
            effect = "had to keep a wide margin"
        few = "too few" if count < LEAST_SAMPLES else "few"
        doubt(f"The check had {few} samples, {count}, so the result {effect}; {remedy}", grave=count < LEAST_SAMPLES)
    if not samples.calibration:
        log.note("The one sample was kept for checking, so nothing was calibrated.")
    if not judge.holds_error:
        return
    if host.remembers and host.longest_stream > 1:
        log.note(
            "The model remembers a state, so the samples ran in their order as one stream. "
            f"The error was checked up to {host.longest_stream:,} calls into it, and may grow in a longer one."
        )
    elif host.remembers:
        doubt("The model remembers a state, which was not exercised; give samples that are consecutive calls")
    elif stepped := [name or "the model" for name in original.stepped]:
        doubt(
            f"A request runs {listed(stepped)} for one step, so errors that add up in the state were not checked; "
            "if calls follow each other, carry the state through whole clips with call= (for ONNX, state=)",
            grave=False,
        )
