"""What a worker carries from step to step besides the weights: buffers, remembered states and random generators."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leanlstm.nn.layers.skipping import Horizon
from leanlstm.nn.train.serialisation import is_storable
from leanlstm.pytorch import compat
from leanlstm.pytorch.factored import FactoredLSTM

BOOKKEEPING = {*vars(nn.Module()), *compat.FLAT_WEIGHTS}
STATE_DEPTH = 4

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
    """Sparse ones and those of odd types are taken to be constants."""
    return {
        name: {key: each for key, each in compat.buffers(module).items() if each is None or is_storable(each)}
        for name, module in model.named_modules()
    }


def set_buffers(model: nn.Module, saved: dict[str, dict[str, Tensor | None]], *, reshape: bool = True) -> None:
    """Not through a state dict: a buffer that carries a state may have another shape by now, or not be persistent."""
    replaced: dict[int, tuple[Tensor | None, Tensor]] = {}
    for name, module in model.named_modules():
        for key, tensor in saved[name].items():
            old = compat.buffers(module).get(key)
            if not reshape and getattr(old, "shape", None) != getattr(tensor, "shape", None):
                continue
            if tensor is not None and old is not None:
                # Modules that share a buffer go on sharing it.
                _, first = replaced.setdefault(id(old), (old, tensor := tensor.to(old.device)))
                tensor = first if torch.equal(first, tensor) else tensor
            compat.buffers(module)[key] = tensor if old is not None else _moved(tensor, _device(model))


def model_state(model: nn.Module) -> dict[str, Any]:
    attributes = {
        name: {key: value for key, value in vars(module).items() if key not in BOOKKEEPING and _is_state(value)}
        for name, module in model.named_modules()
    }
    horizons = {name: {key: tuple(each) for key, each in found.items()} for name, found in _horizons(model).items()}
    return {"buffers": buffers(model), "attributes": attributes, "horizons": horizons}


def set_model_state(model: nn.Module, saved: dict[str, Any]) -> None:
    set_buffers(model, saved["buffers"])
    for name, module in model.named_modules():
        vars(module).update(_moved(saved["attributes"][name], _device(model)))
    for name, found in _horizons(model).items():
        found.update({key: Horizon(*each) for key, each in saved["horizons"].get(name, {}).items()})


def _is_state(value: Any, depth: int = STATE_DEPTH) -> bool:
    """A tensor, or some in plain containers, as in `self.state = [(h.detach(), c.detach())]`."""
    if type(value) is dict and all(type(key) in (str, int) for key in value):
        value = list(value.values())
    if type(value) in (tuple, list):
        return bool(value and depth) and all(_is_state(each, depth - 1) for each in value)
    return type(value) is Tensor and is_storable(value)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {key: _moved(each, device) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(_moved(each, device) for each in value)
    return value if value is None else value.to(device)


def _horizons(model: nn.Module) -> dict[str, dict[int, Horizon]]:
    skippers = {name: each._keeping.skipper for name, each in model.named_modules() if isinstance(each, FactoredLSTM)}
    return {name: skipper.horizons for name, skipper in skippers.items() if skipper is not None}


def _device(model: nn.Module) -> torch.device:
    return next(model.parameters()).device
