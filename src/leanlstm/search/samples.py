"""Divides the user's samples between fitting and checking."""

import hashlib
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from leanlstm.calls.outputs import first_non_finite, non_finite_error
from leanlstm.search.clock import within
from leanlstm.search.hosts.protocol import Host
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
    repeats: int = 0  # that were left out


def read(host: Host, job: Job, seconds: float) -> tuple[list[Any], Any]:
    """The samples and the request, as the model takes them."""
    samples: list[Any] = []
    for index, given in enumerate(within(seconds, islice(job.samples, MOST_SAMPLES))):
        if not samples:
            as_input = host.reading(given, is_a_row=hasattr(job.samples, "shape") and hasattr(given, "shape"))
        sample = host.keep(as_input(given))  # a generator may fill the same buffer again
        check(host, sample, f"sample {index}")
        samples.append(sample)
    if not samples:
        raise ValueError("there are no samples: the iterable is empty, or is an iterator that was already exhausted")
    if job.request is None:
        return samples, samples[0]
    return samples, as_request(host, job.request, "the request")


def as_request(host: Host, given: Any, label: str) -> Any:
    """It may have another form than the samples: a bare input beside batches with labels, say."""
    notes = host.notes
    request = host.keep(host.reading(given, is_a_row=False)(given))
    host.notes = notes
    check(host, request, label)
    return request


def check(host: Host, sample: Any, label: str) -> None:
    """NaN may stand for missing values, if the model fills them in before they reach a layer of ours."""
    host.check_sample(sample, label)
    if (flaw := first_non_finite(host.arrays(sample))) is not None:
        reached = [call for calls in host.capture(sample).values() for call in calls]
        if not all(np.isfinite(each).all() for call in reached for each in (call.x, *(call.state or ()))):
            raise non_finite_error(label, flaw)


def divide(host: Host, samples: list[Any], request: Any, seed: int) -> Samples:
    """The calls of a model that remembers a state stay in their order, and the last of them are held back."""
    largest = max([request, *samples], key=host.size)
    if host.remembers:
        first = len(samples) - _held_back(samples)
        return Samples(samples[:first], samples[first:], request, largest)
    # A sample that is also calibrated on proves nothing, and copies of one would pass for agreement.
    distinct = list({_content(host, sample) or index: sample for index, sample in enumerate(samples)}.values())
    # Shuffled, since neighbours tend to be alike, and so that any leading share of a list is a fair one.
    shuffled = [distinct[index] for index in np.random.default_rng(seed).permutation(len(distinct))]
    held = _held_back(distinct)
    return Samples(shuffled[held:], shuffled[:held], request, largest, len(samples) - len(distinct))


def _held_back(samples: list[Any]) -> int:
    return max(1, round(HELD_BACK_SHARE * len(samples)))


def _content(host: Host, sample: Any) -> bytes | None:
    """A digest, unless the sample shows no array: it may then be a name, or an opaque object."""
    arrays = host.arrays(sample)
    if all(array.dtype == object for array in arrays.values()):
        return None
    digest = hashlib.sha1(usedforsecurity=False)
    for name, array in arrays.items():
        digest.update(repr((name, array.shape)).encode())
        digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return digest.digest()
