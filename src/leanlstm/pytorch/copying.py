"""Deep copies of models as projects hold them: with weak references, with a state that they leave out, on a GPU."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leanlstm.pytorch import compat
from leanlstm.pytorch.obstacles import PLAIN_TENSORS
from leanlstm.pytorch.traversal import find_modules, held_by, is_open, modules_in, reachable

CPU = torch.device("cpu")

T = TypeVar("T")
Memo = dict[int, Any]
"""As `copy.deepcopy` keeps it: each copy, by the id of its original."""


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take tensors that have a history, such as a pruned weight or a remembered state."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def detached_copy(value: T, memo: Memo | None = None) -> T:
    """A deep copy whose tensors have no history, and are ordinary ones even if made in inference mode."""
    with torch.inference_mode(False), torch.no_grad(), _Detaching():
        return copy.deepcopy(value, memo)


def device_of(model: object) -> torch.device:
    """The first of its weights' devices that is an accelerator, or else the CPU."""
    weights = (each for module in find_modules(model) for _, each in compat.parameters(module).items())
    found = (each.device for each in weights if each is not None and not (each.is_cpu or each.is_meta))
    return next(found, CPU)


def copy_model(
    model: T, *, remedy: str = "pass inplace=True to work on the object itself", device: torch.device | None = None
) -> T:
    """With a `device`, the copy's tensors are there, and so its attributes that name a device name that one."""
    originals, values = find_modules(model), list(reachable(model))
    # deepcopy would take a proxy for the object behind it, and make that a second time.
    values += [compat.children(module) for module in originals]  # where PyTorch puts a proxy of a module
    memo: Memo = {id(each): each for value in values for _, each in held_by(value) if type(each) in weakref.ProxyTypes}
    try:
        if device is not None:
            memo |= _moved([*values, *(each for module in originals for each in _registered(module))], device)
        duplicate = detached_copy(model, memo)
        for value in values:
            _put_back_modules(value, memo)
    except Exception as error:
        raise TypeError(f"this {type(model).__name__} cannot be copied ({error}); {remedy}") from error
    for value in values:
        _follow_weak_references(memo.get(id(value), value), value, memo)
    if not (copies := modules_in(duplicate)):
        raise TypeError(f"a copy of this {type(model).__name__} lacks its modules; {remedy}")
    if any(module in originals and compat.parameters(module) for module in copies):
        raise TypeError(f"a copy of this {type(model).__name__} shares modules with the original; {remedy}")
    for module in copies:
        if isinstance(module, nn.RNNBase) and any(each.is_cuda for each in module.parameters()):
            module.flatten_parameters()  # cuDNN would otherwise gather the weights anew in every call
    return duplicate


def _registered(module: nn.Module) -> list[Any]:
    return [each for registry in (compat.parameters(module), compat.buffers(module)) for _, each in registry.items()]


def _moved(values: list[Any], device: torch.device) -> Memo:
    memo: Memo = {id(each): device for each in values if isinstance(each, torch.device) and each.type != "meta"}
    with torch.inference_mode(False):
        for each in values:
            if isinstance(each, Tensor) and type(each) in PLAIN_TENSORS and not each.is_meta and each.device != device:
                moved = each.detach().to(device)
                memo[id(each)] = nn.Parameter(moved, each.requires_grad) if isinstance(each, nn.Parameter) else moved
    return memo


def _put_back_modules(original: Any, memo: Memo) -> None:
    """Those that its `__getstate__` leaves out, as a wrapper does whose network is saved apart."""
    made = memo.get(id(original), original)
    if made is original or not is_open(original) or not hasattr(made, "__dict__"):
        return
    for key, value in held_by(original):
        if key in getattr(original, "__dict__", ()) and vars(made).get(key) is None and modules_in(value):
            vars(made)[key] = detached_copy(value, memo)


def _follow_weak_references(made: Any, original: Any, memo: Memo) -> None:
    """Those of `made` that lead into the original model must lead into its copy."""
    for key, value in list(held_by(made)) if made is not original and not isinstance(made, tuple) else ():
        try:
            is_proxy = type(value) in weakref.ProxyTypes
            target = value.__init__.__self__ if is_proxy else value() if type(value) is weakref.ref else None
        except ReferenceError:
            continue
        if target is not None and id(target) in memo:
            followed = weakref.proxy(memo[id(target)]) if is_proxy else weakref.ref(memo[id(target)])
            if is_open(made) and isinstance(key, str) and not (isinstance(made, dict) and key in made):
                object.__setattr__(made, key, followed)
            else:
                made[key] = followed
