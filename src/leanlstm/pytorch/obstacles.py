"""What makes a call run in PyTorch's own operators. Each function names the obstacle, or gives None."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from leanlstm.pytorch import compat

PLAIN_TENSORS = (Tensor, nn.Parameter, type(None))


def mode_obstacle() -> str | None:
    if not compat.any_mode():
        return None
    if compat.is_tracing():
        return "tracing"
    if compat.in_export():
        return "export or tracing"
    if compat.in_transform():
        return "a torch.func transform"
    if compat.in_forward_mode():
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
    return None if (obstacle := kernel_obstacle(())) == "autocast" else obstacle


def kernel_obstacle(tensors: Iterable[Tensor]) -> str | None:
    if is_dynamo_compiling() or compat.compile_hook() is not None:
        return "torch.compile"
    return mode_obstacle() or tensor_obstacle(tensors)


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
