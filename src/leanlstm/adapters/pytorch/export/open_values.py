"""Finds other values of a sample that a model accepts, since a trace shows only what the sample's own brought out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanlstm.adapters.onnx.agreement import mismatch
from leanlstm.adapters.onnx.variations import other_values
from leanlstm.core.arrays import Array

NUDGE = 1e-6  # relative; about ten times what rounding to float32 does


class Varied(NamedTuple):
    """Inputs that the model accepted, in which the values of the tensor at `place` are new."""

    place: int
    tensors: list[Tensor]
    outputs: list[Array]


def varied_samples(
    call: Callable[[list[Tensor]], list[Array]], tensors: Sequence[Tensor], places: Iterable[int]
) -> Iterator[Varied]:
    for place in places:
        for values in other_values(tensors[place].detach().clone().numpy()):
            if (accepted := _tried(call, tensors, place, values)) is None:
                continue
            if values.dtype.kind == "f":  # where rounding alone decides the outputs, no file can match them
                nudged = values * (1 + NUDGE * np.random.default_rng(0).random(values.shape))
                near = _tried(call, tensors, place, np.asarray(nudged, values.dtype))
                if near is not None and mismatch([""] * len(near.outputs), near.outputs, accepted.outputs):
                    continue
            yield accepted


def _tried(
    call: Callable[[list[Tensor]], list[Array]], tensors: Sequence[Tensor], place: int, values: Array
) -> Varied | None:
    changed = [*tensors[:place], torch.from_numpy(values), *tensors[place + 1 :]]
    try:
        outputs = call(changed)
    except Exception:  # a model may refuse a value in any way, of which NaN is one
        return None
    return None if any(np.isnan(each).any() for each in outputs) else Varied(place, changed, outputs)
