"""What a worker carries from step to step besides the weights: buffers, remembered states and random generators."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leanlstm.adapters.pytorch.factored import FactoredLSTM
from leanlstm.adapters.pytorch.skipping import Horizon

_legacy_numpy: Any = np.random  # the global generator, which is what the user's code draws from


def random_state() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    return {
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": _legacy_numpy.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
    }


def set_random_state(saved: dict[str, Any]) -> None:
    version, words, gauss = saved["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    _legacy_numpy.set_state(saved["numpy"])
    torch.set_rng_state(saved["torch"])
    if saved["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(saved["cuda"])


def buffers(model: nn.Module) -> dict[str, dict[str, Tensor | None]]:
    return {name: dict(module._buffers.items()) for name, module in model.named_modules()}


def set_buffers(model: nn.Module, saved: dict[str, dict[str, Tensor | None]]) -> None:
    """Not through a state dict: a buffer that carries a state may have another shape by now, or not be persistent."""
    for name, module in model.named_modules():
        for key, tensor in saved[name].items():
            old = module._buffers.get(key)
            module._buffers[key] = (
                tensor if tensor is None else tensor.to(_device(model) if old is None else old.device)
            )


def model_state(model: nn.Module) -> dict[str, Any]:
    attributes = {
        name: {key: value for key, value in vars(module).items() if key != "_flat_weights" and _is_state(value)}
        for name, module in model.named_modules()
    }
    horizons = {name: {key: tuple(each) for key, each in found.items()} for name, found in _horizons(model).items()}
    return {"buffers": buffers(model), "attributes": attributes, "horizons": horizons}


def set_model_state(model: nn.Module, saved: dict[str, Any]) -> None:
    set_buffers(model, saved["buffers"])
    for name, module in model.named_modules():
        for key, value in saved["attributes"][name].items():
            moved = [each.to(_device(model)) for each in ([value] if isinstance(value, Tensor) else value)]
            vars(module)[key] = moved[0] if isinstance(value, Tensor) else type(value)(moved)
    for name, found in _horizons(model).items():
        found.update({key: Horizon(*each) for key, each in saved["horizons"].get(name, {}).items()})


def _is_state(value: object) -> bool:
    """A tensor, or some in a plain tuple or list, as in `self.state = h.detach(), c.detach()`."""
    tensors: Any = value if type(value) in (tuple, list) else [value]
    return bool(tensors) and all(type(each) is Tensor and each.layout is torch.strided for each in tensors)


def _horizons(model: nn.Module) -> dict[str, dict[int, Horizon]]:
    skippers = {name: each._keeping.skipper for name, each in model.named_modules() if isinstance(each, FactoredLSTM)}
    return {name: skipper.horizons for name, skipper in skippers.items() if skipper is not None}


def _device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device
