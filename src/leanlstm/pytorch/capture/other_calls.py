"""Calls that are unlike the sample, on which a captured graph is compared with its module."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from leanlstm.calls.other_values import other_values
from leanlstm.graph import Port

OTHER_STEPS = (1, 2, 7, 130)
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


def other_lengths(
    sample: Sequence[Tensor], axes: Collection[tuple[int, int]], steps: int
) -> Iterator[tuple[str, Sequence[Tensor]]]:
    """Along those of its axes, by input, over which a loop takes so many steps. Axes of like size go with them."""
    sizes = {sample[at].shape[axis] for at, axis in axes if at < len(sample)}
    for wanted in OTHER_STEPS:
        new = {size: max(1, size * wanted // max(steps, 1)) for size in sizes}
        yield f"about {wanted} steps", [with_sizes(each, [new.get(n, n) for n in each.shape]) for each in sample]


def with_sizes(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
    """With its own values in their order, so that tokens stay valid and sorted lengths sorted."""
    for axis, (size, wanted) in enumerate(zip(tensor.shape, sizes, strict=True)):
        if size and wanted > 0 and wanted != size:
            tensor = tensor.index_select(axis, torch.arange(wanted) * size // wanted)
    return tensor


def disturbed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Other values, even for a sample of zeros. Whole numbers only change places, so that they stay valid."""
    generator = torch.Generator().manual_seed(0)

    def other(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor + torch.rand(tensor.shape, generator=generator, dtype=tensor.dtype)
        return tensor.roll(1, -1) if tensor.ndim > 1 else tensor

    return list(map(other, tensors))


def _resized(tensor: Tensor, port: Port, change: int) -> Tensor:
    sizes = zip(tensor.shape, port.shape or (), strict=True)
    return with_sizes(tensor, [size + change * (fixed is None) for size, fixed in sizes])
