"""Short descriptions of a job's parts, which are the same in every process. They call none of the user's code."""

import hashlib
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leanlstm.nn.train.serialisation import is_storable
from leanlstm.pytorch import compat

DEPTH = 8  # containers, or wrappers of a function, that are looked through
PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"  # bytecode changes with it
CHOSEN_SEEDS = 2**32  # a process that sets no seed draws a far larger one


def digest(value: object) -> int:
    """Of the numbers and text in `value`. Of any other object only the type counts."""
    return int.from_bytes(hashlib.sha256(repr(_outline(value, DEPTH)).encode()).digest()[:8], "little")


def _outline(value: Any, depth: int) -> object:
    if type(value) in (Tensor, nn.Parameter) and is_storable(value) and not (value.is_meta or value.is_nested):
        flat = value.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
        flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
        return str(value.dtype), tuple(value.shape), zlib.crc32(flat.view(torch.uint8).numpy().data)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.dtype.str, value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _outline(value.co_consts, depth)
    if isinstance(value, Mapping) and depth:  # its order may be that of a set, which differs between processes
        return sorted(repr(_outline(pair, depth - 1)) for pair in value.items())
    if isinstance(value, tuple | list) and depth:
        return [_outline(each, depth - 1) for each in value]
    return value if is_plain(value) else type(value).__name__


def is_plain(value: object) -> bool:
    if type(value) is tuple:
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def seed() -> int | None:
    return found if (found := torch.initial_seed()) < CHOSEN_SEEDS else None


def modules(model: nn.Module) -> dict[str, dict[str, str]]:
    """The stock class of each module and its settings, which the shapes of the parameters do not show."""
    found = {}
    for name, module in model.named_modules():
        stock = next(each for each in type(module).__mro__ if each.__module__.startswith("torch.nn.modules."))
        values = {key: vars(module).get(key) for key in getattr(stock, "__constants__", ()) if key != "inplace"}
        values = {key: int(each) if type(each) is float and each.is_integer() else each for key, each in values.items()}
        found[name] = {"class": stock.__name__} | {key: str(each) for key, each in values.items() if is_plain(each)}
    return found


def model_code(model: nn.Module) -> dict[str, str]:
    classes = {each for module in model.modules() for each in type(module).__mro__ if _is_the_users(each)}
    code = {digest(list(_code(vars(each)["forward"], DEPTH))) for each in classes if "forward" in vars(each)}
    return {f"the checksum of the model's code under {PYTHON}": f"{digest(sorted(code)):016x}"}


def function(role: str, value: object) -> dict[str, str]:
    """Its name, and for the user's own a checksum of what it does. A library's code changes with its version."""
    found = {role: _name(value, DEPTH)}
    if code := list(_code(value, DEPTH)):
        found[f"the checksum of {role}'s code under {PYTHON}"] = f"{digest(code):016x}"
    return found


def _is_the_users(value: object) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] not in ("torch", "leanlstm", "builtins")


def _name(value: Any, depth: int) -> str:
    if value is None:
        return "the default"
    if isinstance(value, partial) and depth:
        given = [*map(_shown, value.args), *(f"{key}={_shown(each)}" for key, each in sorted(value.keywords.items()))]
        return f"{_name(value.func, depth - 1)}({', '.join(given)})"
    if isinstance(value, FunctionType | BuiltinFunctionType | MethodType | type):
        return str(getattr(value, "__name__", "a method"))
    # What an object of the user's holds may be a tally, so of that only the floats count, as in `_code`.
    stock = isinstance(value, nn.Module) and not _is_the_users(type(value))
    held = getattr(value, "__dict__", {}) | (compat.buffers(value) if stock else {})
    keys = [key for key in held if key[:1] != "_" and key != "training" and (stock or type(held[key]) is float)]
    return f"{type(value).__name__}({', '.join(f'{key}={_shown(held[key])}' for key in sorted(keys))})"


def _shown(value: object) -> str:
    return repr(value) if is_plain(value) else f"{type(value).__name__} {digest(value):016x}"


def _code(value: Any, depth: int) -> Iterator[object]:
    if not depth or value is None:
        return
    if isinstance(value, partial | MethodType):
        yield from _code(value.func if isinstance(value, partial) else value.__func__, depth - 1)
    elif hasattr(value, "__wrapped__"):
        yield from _code(value.__wrapped__, depth - 1)
    elif not isinstance(value, FunctionType):
        method = getattr(type(value), "forward" if isinstance(value, nn.Module) else "__call__", None)
        yield from _code(method if isinstance(method, FunctionType) else None, depth - 1)
    elif _is_the_users(value):
        yield value.__code__
        # Weights of terms and PyTorch's losses. Other variables are often counters or flags, which a restart changes.
        for each in _variables(value):
            if type(each) is float:
                yield each
            elif callable(each) and str(getattr(each, "__module__", "")).startswith("torch."):
                yield _name(each, depth - 1)


def _variables(value: FunctionType) -> Iterator[object]:
    yield from value.__defaults__ or ()
    yield from (value.__kwdefaults__ or {}).values()
    yield from (value.__globals__.get(name) for name in value.__code__.co_names)
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # a variable that is not bound yet
            yield cell.cell_contents
