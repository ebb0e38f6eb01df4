"""The format of checkpoints: nested plain values, tensors and arrays. See docs/file-format.md."""

import io
import json
import math
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from leanlstm.core.arrays import Array
from leanlstm.core.format.container import Format

CHECKPOINT = Format("leanlstm-checkpoint", 1, "leanlstm.nn.fit", "give checkpoint= a path of its own")
MAX_DEPTH = 64
TENSOR_TYPES = {
    name: getattr(torch, name)
    for name in (
        *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
        *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    )
}


def is_storable(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.dtype in TENSOR_TYPES.values()


def equal(one: Any, other: Any) -> bool:
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(equal, one, other))
    return np.array_equal(one, other)


def to_bytes(tree: object) -> bytes:
    arrays: dict[str, Array] = {}

    def stored(array: Array) -> str:
        arrays[key := str(len(arrays))] = array
        return key

    def entry(value: Any, place: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.ndarray):
            return {"array": stored(value)}
        if isinstance(value, Tensor) and is_storable(value):
            dtype = str(value.dtype).removeprefix("torch.")
            flat = value.detach().to("cpu").clone(memory_format=torch.contiguous_format).view(-1)
            return {"tensor": [stored(flat.view(torch.uint8).numpy()), dtype, list(value.shape)]}
        if isinstance(value, Mapping):
            return {"dict": [[entry(key, place), entry(each, f"{place}/{key}")] for key, each in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [entry(each, place) for each in value]}
        raise TypeError(f"a checkpoint holds only numbers, text and tensors, and {place} is a {type(value).__name__}")

    return CHECKPOINT.seal(json.dumps(entry(tree, "")), arrays)


def from_bytes(content: bytes) -> Any:
    return from_file(io.BytesIO(content))


def from_file(file: BinaryIO) -> Any:
    """Raises ValueError for whatever `to_bytes` would not have written."""

    def value(entry: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        match entry:
            case None | bool() | int() | float() | str():
                return entry
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"array": str(key)}:
                return arrays.pop(key).copy()  # each is named once, so a small file cannot ask for much memory
            case {"tensor": [str(key), str(dtype), list(shape)]}:
                data = torch.tensor(arrays.pop(key), device="cpu")
                return (data.view(TENSOR_TYPES[dtype]) if len(data) else data.to(TENSOR_TYPES[dtype])).view(shape)
            case {"dict": list(pairs)}:
                return {value(key, depth + 1): value(each, depth + 1) for key, each in pairs}
            case {"list": list(items)}:
                return [value(each, depth + 1) for each in items]
            case {"tuple": list(items)}:
                return tuple(value(each, depth + 1) for each in items)
        raise ValueError(f"it holds an entry of an unknown kind, {json.dumps(entry)[:60]}")

    try:
        manifest, arrays = CHECKPOINT.unseal(file)
        return value(manifest, 0)
    except (TypeError, KeyError, RuntimeError) as error:  # RecursionError too
        raise ValueError(f"it is damaged ({type(error).__name__}: {error})") from None
