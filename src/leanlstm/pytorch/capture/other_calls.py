"""Calls that are unlike the sample, on which a captured graph is compared with its module."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from leanlstm.calls.other_values import other_values
from leanlstm.graph import Port

MOST_SHOWN = 8  # values of an input in a message


def other_calls(sample: Sequence[Tensor], ports: Sequence[Port]) -> Iterator[tuple[str, Sequence[Tensor]]]:
    """At other sizes and with other values, each with its name for a message."""
    for change in (2, -1):
        resized = [_resized(each, port, change) for each, port in zip(sample, ports, strict=True)]
        shapes = ", ".join(
            f"{port.name} of shape {tuple(each.shape)}" for each, port in zip(resized, ports, strict=True)
        )
        yield shapes, resized
        for place, port in enumerate(ports) if change > 0 else ():
            for values in other_values(resized[place].numpy()):
                is_short = values.size <= MOST_SHOWN
                shown = f"{port.name} = {values.tolist()}" if is_short else f"other values of {port.name}"
                yield f"{shown}, with {shapes}", [*resized[:place], torch.from_numpy(values), *resized[place + 1 :]]
    yield "the sample, after other calls", sample


def disturbed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Other values, even for a sample of zeros. Whole numbers only change places, so that they stay valid."""
    generator = torch.Generator().manual_seed(0)

    def other(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor + torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype)
        return tensor.roll(1, -1) if tensor.ndim > 1 else tensor

    return list(map(other, tensors))


def _resized(tensor: Tensor, port: Port, change: int) -> Tensor:
    """With its own values in their order, so that tokens stay valid and sorted lengths sorted."""
    for axis, (size, fixed) in enumerate(zip(tensor.shape, port.shape or (), strict=True)):
        if fixed is None and size and size + change > 0:
            tensor = tensor.index_select(axis, torch.arange(size + change) * size // (size + change))
    return tensor
