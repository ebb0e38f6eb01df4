"""Tells the user where the samples show too little to be sure of a result."""

from leanlstm.search.state import ENOUGH_SAMPLES, SearchState
from leanlstm.search.wording import listed

LEAST_SAMPLES = 3  # held back; with fewer, no margin makes up for what is unknown


def weigh_evidence(search: SearchState, *, lossy: bool) -> None:
    """Doubts about a `lossy` result are warnings as well as notes."""

    def doubt(message: str, *, grave: bool = True) -> None:
        search.warn(message) if lossy and grave else search.notes.append(f"{message}.")

    judge, samples = search.judge, search.samples
    if samples.repeats:
        search.notes.append(f"{samples.repeats} of the samples repeat others, and were left out.")
    if judge.holds_error and 0 < (count := len(judge.held_back.samples)) < ENOUGH_SAMPLES:
        remedy = "allow more minutes" if count < len(samples.held_back) else "give a few dozen samples"
        effect = "may be over max_error on other inputs"
        if count >= LEAST_SAMPLES and search.job.plan is None:
            effect = "had to keep a wide margin"
        few = "too few" if count < LEAST_SAMPLES else "few"
        doubt(f"The check had {few} samples, {count}, so the result {effect}; {remedy}", grave=count < LEAST_SAMPLES)
    if not samples.calibration:
        search.notes.append("The one sample was kept for checking, so nothing was calibrated.")
    if not judge.holds_error:
        return
    if search.host.remembers and search.host.longest_stream > 1:
        search.notes.append(
            "The model remembers a state, so the samples ran in their order as one stream. "
            f"The error was checked up to {search.host.longest_stream:,} calls into it, and may grow in a longer one."
        )
    elif search.host.remembers:
        doubt("The model remembers a state, which was not exercised; give samples that are consecutive calls")
    elif stepped := [name or "the model" for name in search.original.parts if name in search.stepped]:
        doubt(
            f"A request runs {listed(stepped)} for one step, so errors that add up in the state were not checked; "
            "if calls follow each other, carry the state through whole clips with call= (for ONNX, state=)",
            grave=False,
        )
