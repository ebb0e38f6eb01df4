"""Decides which of a model's modules can be accelerated, and why the others cannot."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate

import torch
from torch import nn

from leanlstm.core import qualified
from leanlstm.core.patterns import Patterns, listed
from leanlstm.core.recipe import WIDE_LINEAR
from leanlstm.pytorch import compat
from leanlstm.pytorch.convolutions import CONVOLUTIONS, is_plain
from leanlstm.pytorch.factored import stored_names
from leanlstm.pytorch.obstacles import PLAIN_TENSORS
from leanlstm.pytorch.patching.classes import combined, own_class, reaches_stock_forward
from leanlstm.pytorch.patching.fast_modules import FAST_CLASSES, accelerator_of, stock_class
from leanlstm.pytorch.stock import RECURRENT
from leanlstm.pytorch.traversal import find_modules, find_ties
from leanlstm.pytorch.weights import effective_weights, label, matrix_names


@dataclass(frozen=True)
class Survey:
    """One look at a model. Each module goes by its first name."""

    modules: dict[nn.Module, list[str]]
    targets: dict[str, nn.Module]
    skipped: dict[str, str]  # the reason, then the remedy
    ties: dict[str, str]

    @property
    def by_name(self) -> dict[str, nn.Module]:
        return {names[0]: module for module, names in self.modules.items()}

    def require_lstm(self) -> None:
        if not any(isinstance(module, RECURRENT) for module in self.targets.values()):
            reasons = "".join(f"\n  {label(name)}: {reason}" for name, reason in self.skipped.items())
            ending = f". Skipped:{reasons}" if reasons else ""
            raise ValueError(f"found no nn.LSTM or nn.LSTMCell to convert, nor a GRU or RNN{ending}")


def may_have_its_own_cell(model: object) -> bool:
    """Whether it can be called and has weights, but none of PyTorch's recurrent layers."""
    modules = survey(model).modules
    has_weights = any(compat.parameters(each) or compat.buffers(each) for each in modules)
    return callable(model) and has_weights and not any(isinstance(each, RECURRENT) for each in modules)


def survey(
    model: object,
    include: Patterns = None,
    exclude: Patterns = None,
    *,
    least_linear: int = WIDE_LINEAR,
    convolutions: bool = False,
) -> Survey:
    """Plain `convolutions` are taken only for a search, which checks what rounding does to them."""
    modules = find_modules(model)
    included = set(modules) if include is None else matching(modules, include, "include")
    excluded = set() if exclude is None else matching(modules, exclude, "exclude")
    read_only = {module.out_proj for module in modules if isinstance(module, nn.MultiheadAttention)}
    targets: dict[str, nn.Module] = {}
    skipped = {}
    for module, (name, *_) in modules.items():
        stock = stock_class(module)
        if stock in CONVOLUTIONS and accelerator_of(module) is None:
            is_wanted = convolutions and module in included and module not in excluded
            targets |= {name: module} if is_wanted and is_plain(module) and not _unfit(module, stock, 0) else {}
            continue
        if stock is None:
            reason = _foreign(module)
            if reason is None:
                continue
        elif module in excluded or module not in included:
            reason = f"left out by {'exclude' if module in excluded else 'include'}=; change the patterns to convert it"
        elif module in read_only:
            reason = "its parent reads its weight and never calls it, so there is nothing to gain"
        else:
            reason = None if accelerator_of(module) is not None else _unfit(module, stock, least_linear)
        if reason is None:
            targets[name] = module
        else:
            skipped[name] = reason
    return Survey(modules, targets, skipped, find_ties(modules))


def matching(modules: dict[nn.Module, list[str]], patterns: Patterns, option: str) -> set[nn.Module]:
    """The modules that a shell-style pattern names, and all that lie inside those."""
    paths = {
        module: {path for name in names for path in accumulate(name.split("."), qualified)}
        for module, names in modules.items()
    }
    matched = set()
    for pattern in listed(patterns):
        if not isinstance(pattern, str):
            raise TypeError(f"{option}= takes patterns of module names, such as 'encoder.*', not {pattern!r}")
        found = {module for module in modules if any(fnmatchcase(path, pattern) for path in paths[module])}
        if not found:
            known = ", ".join(label(names[0]) for module, names in modules.items() if stock_class(module))
            raise ValueError(f"{option}={pattern!r} matches no module; the recurrent and linear layers are {known}")
        matched |= found
    return matched


def _foreign(module: nn.Module) -> str | None:
    """Why a module of another class is skipped, if it is one that a user might expect to be converted."""
    if isinstance(module, torch.jit.ScriptModule):
        if any("lstm" in name.lower() or "weight_hh" in name for name in _script_names(module)):
            return "is TorchScript (scripted or traced); load its weights into the eager model and pass that"
        return None
    kind = type(module)
    if kind.__module__.startswith("torch.ao.nn.quant") and kind.__name__ in (stock.__name__ for stock in FAST_CLASSES):
        return "is already quantized by PyTorch; pass the float model, with Recipe(precision='int8') for int8"
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return f"is a {kind.__name__}, and none of PyTorch's LSTM, GRU and RNN or their cells; it runs as before"
    return None


def _script_names(module: torch.jit.ScriptModule) -> list[str]:
    """A scripted container is not named for the LSTM inside it, which is reported itself."""
    return (
        []
        if compat.children(module).items()
        else [module.original_name, *(key for key, _ in compat.parameters(module).items())]
    )


def _unfit(module: nn.Module, stock: type[nn.Module], least_linear: int) -> str | None:
    if "forward" in vars(module):
        return "its forward was replaced on the instance; wrap it after accelerating, or use a hook or a subclass"
    if not reaches_stock_forward(own_class(module), stock):
        return "its forward never calls super().forward; call the parent in that way, or hold a stock module inside"
    weights = effective_weights(module)
    needed = [name for matrix in matrix_names(module).values() for name in stored_names(module, matrix)]
    if missing := [name for name in needed if name not in weights]:
        return f"has no {missing[0]} yet; call the model once first"
    for name, tensor in weights.items():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return f"its {name} has no values yet (it is lazy, or on the meta device); load the weights first"
        if type(tensor) not in PLAIN_TENSORS or tensor.layout is not torch.strided or not tensor.is_floating_point():
            return f"its {name} is not a dense floating-point tensor; pass the float model"
    if stock is nn.Linear and weights["weight"].numel() < least_linear:
        return f"is too narrow to gain from the engine ({weights['weight'].numel():,} of {WIDE_LINEAR:,} weights)"
    mixin: type = FAST_CLASSES[stock]
    try:
        combined(own_class(module), mixin)
    except TypeError as error:
        return f"its class cannot be extended ({error}); hold a stock module inside it instead"
    return None
