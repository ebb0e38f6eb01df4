"""Divides the user's samples between fitting and checking."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from leanlstm.search.clock import within
from leanlstm.search.host import Host
from leanlstm.search.job import Job

MOST_SAMPLES = 4096  # an iterable may have no end
HELD_BACK_SHARE = 1 / 3


@dataclass(frozen=True)
class Samples:
    """Nothing is fitted to `held_back`. A lone sample is held back, and leaves nothing to calibrate on."""

    calibration: list[Any]
    held_back: list[Any]
    request: Any
    largest: Any


def divide(host: Host, job: Job, seconds: float) -> Samples:
    """Samples that are in memory already are all read; a source that makes them gets `seconds`."""
    source = islice(job.samples, MOST_SAMPLES)
    samples = []
    for index, sample in enumerate(source if isinstance(job.samples, list | tuple) else within(seconds, source)):
        host.check_sample(sample, f"sample {index}")
        samples.append(host.keep(sample))  # a generator may fill the same buffer again
    if not samples:
        raise ValueError("there are no samples: the iterable is empty, or is an iterator that was already exhausted")
    if job.request is not None:
        host.check_sample(job.request, "the request")
    request = samples[0] if job.request is None else job.request
    # Shuffled, since neighbours tend to be alike, and so that any leading share of a list is a fair one.
    shuffled = [samples[index] for index in np.random.default_rng(job.seed).permutation(len(samples))]
    held = max(1, round(HELD_BACK_SHARE * len(samples)))
    return Samples(shuffled[held:], shuffled[:held], request, max([request, *samples], key=host.size))
