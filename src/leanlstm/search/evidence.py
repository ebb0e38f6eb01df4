"""Tells the user where the samples show too little to be sure of a result."""

from leanlstm.search.wording import listed
from leanlstm.search.workshop import ENOUGH_SAMPLES, Workshop

LEAST_SAMPLES = 3  # held back; with fewer, no margin makes up for what is unknown


def weigh_evidence(shop: Workshop, *, lossy: bool) -> None:
    """Doubts about a `lossy` result are warnings as well as notes."""

    def doubt(message: str, *, grave: bool = True) -> None:
        shop.warn(message) if lossy and grave else shop.notes.append(f"{message}.")

    judge, samples = shop.judge, shop.samples
    if samples.repeats:
        shop.notes.append(f"{samples.repeats} of the samples repeat others, and were left out.")
    if judge.holds_error and 0 < (count := len(judge.held_back.samples)) < ENOUGH_SAMPLES:
        remedy = "allow more minutes" if count < len(samples.held_back) else "give a few dozen samples"
        effect = "may be over max_error on other inputs"
        if count >= LEAST_SAMPLES and shop.job.plan is None:
            effect = "had to keep a wide margin"
        few = "too few" if count < LEAST_SAMPLES else "few"
        doubt(f"The check had {few} samples, {count}, so the result {effect}; {remedy}", grave=count < LEAST_SAMPLES)
    if not samples.calibration:
        shop.notes.append("The one sample was kept for checking, so nothing was calibrated.")
    if not judge.holds_error:
        return
    if shop.host.remembers and shop.host.longest_stream > 1:
        shop.notes.append(
            "The model remembers a state, so the samples ran in their order as one stream. "
            f"The error was checked up to {shop.host.longest_stream:,} calls into it, and may grow in a longer one."
        )
    elif shop.host.remembers:
        doubt("The model remembers a state, which was not exercised; give samples that are consecutive calls")
    elif stepped := [name or "the model" for name in shop.original.parts if name in shop.stepped]:
        doubt(
            f"A request runs {listed(stepped)} for one step, so errors that add up in the state were not checked; "
            "if calls follow each other, carry the state through whole clips with call= (for ONNX, state=)",
            grave=False,
        )
