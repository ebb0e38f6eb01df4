"""Other ways to read samples that the model does not take as they stand, such as a loader's batches with labels."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from leanlstm.pytorch.samples import parameters_of

FORMS = (
    "a sample is the input of one call, without a label: a tensor, a tuple of positional arguments or a dict of "
    "keywords. For anything else, pass call=, a function of (model, sample)"
)


class SampleError(ValueError, TypeError, RuntimeError):
    """It stands for the model's own error, which programs may catch as any of these."""


class Reading(NamedTuple):
    """`meaning` ends a sentence that begins "Each sample"."""

    apply: Callable[[Any], Any]
    meaning: str


def readings(model: Any, sample: Any) -> Iterator[Reading]:
    """The likeliest first."""
    if isinstance(sample, np.ndarray):
        yield Reading(torch.tensor, "was made a tensor")
    elif isinstance(sample, Mapping):
        taken = [name for name in sample if name in parameters_of(model)]
        if 0 < len(taken) < len(sample):
            meaning = f"was passed as the keywords {', '.join(taken)}, without its other fields"
            yield Reading(lambda each: {name: each[name] for name in taken}, meaning)
        yield Reading(lambda each: (each,), "was passed as one argument")
    elif isinstance(sample, list | tuple) and not isinstance(sample, PackedSequence) and sample:
        if isinstance(sample, list):
            yield Reading(tuple, "was passed as positional arguments")
        for count in range(len(sample) - 1, 1, -1):
            yield Reading(_first(count), f"has {len(sample)} fields, of which the first {count} were taken as inputs")
        if sample[1:]:
            yield Reading(lambda each: each[0], f"has {len(sample)} fields, of which the first was taken as the input")
        yield Reading(lambda each: (each,), "was passed as one argument")


def with_batch_axis(sample: Tensor | np.ndarray[Any, Any]) -> list[Reading]:
    """For the rows of one stacked tensor."""

    def reading(axis: int) -> Reading:
        shape = (*sample.shape[:axis], 1, *sample.shape[axis:])
        meaning = f"is a row of the tensor that was given, and was passed in the shape {shape}"
        return Reading(lambda each: torch.as_tensor(each).unsqueeze(axis), meaning)

    return [reading(axis) for axis in range(min(2, sample.ndim + 1))]


def _first(count: int) -> Callable[[Any], Any]:
    return lambda each: tuple(each[:count])
