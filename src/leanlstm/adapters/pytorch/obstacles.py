"""What makes a call run in PyTorch's own operators. Each function names the obstacle, or gives None."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_internals: Any = torch._C
_is_tracing = _internals._is_tracing
_any_autocast = _internals._is_any_autocast_enabled
_in_transform = _internals._are_functorch_transforms_active
_dispatch_modes = _internals._len_torch_dispatch_stack
_TRACING_MODES = [getattr(_internals._TorchDispatchModeKey, key) for key in ("PROXY", "FAKE", "FUNCTIONAL")]

# Not None inside torch.compile. Dynamo leaves an LSTM's own frame uncompiled, yet would trace each function it calls.
compile_hook: Callable[[], object] = getattr(_internals._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)

PLAIN_TENSORS = (Tensor, nn.Parameter, type(None))


def any_mode() -> bool:
    """A quick screen for `mode_obstacle`: false only if that would find nothing."""
    return _is_tracing() or _any_autocast() or _in_transform() or _dispatch_modes() or forward_ad._current_level >= 0


def mode_obstacle() -> str | None:
    if not any_mode():
        return None
    if _is_tracing():
        return "tracing"
    if any(_internals._get_dispatch_mode(key) is not None for key in _TRACING_MODES):
        return "export or tracing"
    if _in_transform():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    return "autocast" if torch.is_autocast_enabled("cpu") else None


def tensor_obstacle(tensors: Iterable[Tensor]) -> str | None:
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS:
            return f"an argument or weight of type {type(tensor).__name__}"
        if tensor.dtype is not torch.float32:
            return dtype_name(tensor)
        if not tensor.is_cpu:
            return f"the device {tensor.device.type}"
        if tensor.layout is not torch.strided or tensor.is_nested:
            return "a sparse or nested tensor"
    return None


def transform_obstacle() -> str | None:
    """What looks into PyTorch's operators, and so could not see through a function of ours."""
    if is_dynamo_compiling() or compile_hook() is not None:
        return "torch.compile"
    return None if (obstacle := mode_obstacle()) == "autocast" else obstacle


def kernel_obstacle(tensors: Iterable[Tensor]) -> str | None:
    return transform_obstacle() or mode_obstacle() or tensor_obstacle(tensors)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
