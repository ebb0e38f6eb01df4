"""A copy of the user's model on another device, such as a GPU, for fine-tuning there."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import product
from typing import Any

import torch
from torch import nn

from leanlstm.core import Part
from leanlstm.pytorch.copying import copy_model
from leanlstm.pytorch.samples import bind, moved, private_copy
from leanlstm.pytorch.side_effects import Memory, seeded
from leanlstm.pytorch.stock import LAYERS
from leanlstm.pytorch.traversal import find_modules


def usable_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:  # a build without CUDA asserts
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device={device!r} cannot be used ({reason}); leave it out to fine-tune on the CPU") from None


class ModelOnDevice:
    """It computes with the original weights whatever parts it is told to use, which only speed up a CPU's teacher.

    Args:
        model: with stock modules, in eval mode.
        sample: on which it finds out how the model wants its inputs.
    """

    def __init__(self, model: Any, call: Callable[[Any, Any], Any] | None, device: torch.device, sample: Any) -> None:
        self.device, self._call = device, call
        self._model = copy_model(model, remedy="leave out device= to fine-tune on the CPU", device=device)
        self.modules: dict[str, nn.Module] = {names[0]: each for each, names in find_modules(self._model).items()}
        for module in self.modules.values():
            if type(module) in LAYERS:  # cuDNN has a backward pass only in training mode
                vars(module).update(training=True, dropout=0.0)
        self._memory = Memory(self._model, [each for each in self.modules.values() if isinstance(each, LAYERS)])
        errors = []
        # A model that was written for a CPU makes its own tensors there, and one that packs wants its lengths there.
        for self._is_default, self._leaves_lengths in product((False, True), repeat=2):
            try:
                with torch.no_grad(), self.calling(sample):
                    return
            except Exception as error:
                errors.append(error)
        raise ValueError(
            f"the model does not run on {device} ({type(errors[0]).__name__}: {errors[0]}); "
            "pass device='cpu' to fine-tune on the CPU"
        ) from errors[0]

    def use(self, parts: Mapping[str, Part]) -> None:
        pass

    @contextmanager
    def calling(self, sample: Any, within: AbstractContextManager[None] | None = None) -> Iterator[Any]:
        sample = moved(private_copy(sample), self.device, but_lengths=self._leaves_lengths)
        try:
            with seeded(device=self.device), within or nullcontext():
                with self.device if self._is_default else nullcontext():
                    output = bind(self._model, sample)() if self._call is None else self._call(self._model, sample)
                yield output
        finally:
            self._memory.recall()
