"""Turns the LSTMs and GRUs inside a model into trainable layers, and their matrices into factors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from leanlstm.compress.svd import Spectrum
from leanlstm.core import qualified
from leanlstm.core.arrays import Array
from leanlstm.core.patterns import Patterns
from leanlstm.nn.layers.memory_modes import MemoryMode
from leanlstm.nn.layers.ranks import check_rank, shrunk_by
from leanlstm.nn.layers.recurrent import GRU, LSTM
from leanlstm.pytorch import compat
from leanlstm.pytorch.copying import copy_model
from leanlstm.pytorch.factored import Factored, hold, stored_names
from leanlstm.pytorch.obstacles import PLAIN_TENSORS
from leanlstm.pytorch.patching.classes import extend, own_class, reaches_stock_forward, retract
from leanlstm.pytorch.patching.convert import uninstall
from leanlstm.pytorch.patching.fast_modules import stock_class
from leanlstm.pytorch.survey import matching
from leanlstm.pytorch.traversal import find_modules, find_ties
from leanlstm.pytorch.weights import label, to_array, to_tensor

Model = TypeVar("Model")

TRAINABLE: dict[Any, type] = {nn.LSTM: LSTM, nn.GRU: GRU}


def convert(
    model: Model,
    *,
    rank: int | None = None,
    memory: str = "full",
    budget: int | None = None,
    skip: bool | float = False,
    include: Patterns = None,
) -> Model:
    """A copy of `model` whose LSTMs and GRUs are those of `leanlstm.nn`, with their classes, hooks and attributes.

    >>> small = convert(model, rank=32)  # then train it, to win back what the rank lost

    Args:
        model: a torch.nn.LSTM or GRU, or any object that holds some.
        rank: every matrix that this rank makes smaller becomes the two factors of its truncated SVD.
        memory, budget, skip: as for `LSTM`. Each layer gets the whole budget.
        include: shell-style patterns of module names; only these layers are converted.

    Raises:
        ValueError: if there is no such layer, the rank makes nothing smaller, or a matrix cannot become factors.
    """
    converted = trainable_copy(model)
    layers = extend_layers(converted, include, both_kinds=True)
    for layer in layers.values():
        vars(layer)["_keeping"] = MemoryMode(memory, budget, skip)
    if rank is not None:
        rank = check_rank(layers.values(), rank)
        chosen = {name: shrunk_by(layer, rank) for name, layer in layers.items()}
        check_factorable(converted, layers, chosen)
        for name, layer in layers.items():
            for matrix in chosen[name]:
                factorise(layer, matrix, finite_values(layer, name, matrix), rank)
    return converted


def trainable_copy(model: Model) -> Model:
    """A copy that runs in PyTorch's operators, whether or not `model` was accelerated."""
    duplicate = copy_model(model, remedy="remove what cannot be copied, and attach it to the result")
    for module in find_modules(duplicate):
        uninstall(module)
    return duplicate


def chosen_layers(model: object, include: Patterns, *, both_kinds: bool = False) -> dict[str, nn.RNNBase]:
    """The LSTMs and GRUs that a change applies to, by name. `fit` takes one kind, as its saved checkpoints assume."""
    modules = find_modules(model)
    named = set(modules) if include is None else matching(modules, include, "include")
    layers: dict[str, Any] = {
        names[0]: module for module, names in modules.items() if module in named and stock_class(module) in TRAINABLE
    }
    lstms: dict[str, Any] = {name: layer for name, layer in layers.items() if isinstance(layer, nn.LSTM)}
    return lstms if lstms and include is None and not both_kinds else layers


def extend_layers(model: object, include: Patterns = None, *, both_kinds: bool = False) -> dict[str, nn.RNNBase]:
    """Converts those where they stand, and returns them by name."""
    if not (layers := chosen_layers(model, include, both_kinds=both_kinds)):
        raise ValueError(
            "found no nn.LSTM or nn.GRU to convert; cells, plain RNNs and scripted or quantized layers cannot be"
        )
    for name, layer in layers.items():
        try:
            extend(layer, TRAINABLE[stock_class(layer)])
        except TypeError as error:
            raise ValueError(f"the class of {label(name)} cannot be extended ({error})") from error
    return layers


@contextmanager
def on_our_kernels(model: object, include: Patterns) -> Iterator[None]:
    """Stock layers train on the fused path inside, and are stock again afterwards."""
    stock = [each for each in chosen_layers(model, include).values() if not isinstance(each, Factored)]
    for layer in stock:
        with suppress(TypeError):  # a class that cannot be extended trains as it is
            extend(layer, TRAINABLE[stock_class(layer)])
    try:
        yield
    finally:
        for layer in stock:
            retract(layer)


def check_factorable(
    model: object, layers: Mapping[str, nn.RNNBase], matrices: Mapping[str, list[str]], change: str = "become factors"
) -> None:
    """Refuses whatever the `change` would silently undo. `matrices` lists, by layer, those that it is for."""
    ties = find_ties(find_modules(model))
    for name, layer in layers.items():
        stock: Any = stock_class(layer)
        if matrices[name] and ("forward" in vars(layer) or not reaches_stock_forward(own_class(layer), stock)):
            raise ValueError(f"{label(name)} cannot {change}: its forward must call super().forward")
        for key in (key for matrix in matrices[name] for key in stored_names(layer, matrix)):
            weight, full_name = compat.parameters(layer).get(key), qualified(name, key)
            if weight is None or f"{key}_raw" in compat.parameters(layer):
                problem = "it is computed for each call, by pruning, a norm or weight dropout; remove that first"
            elif full_name in ties:
                problem = f"it is tied to {ties[full_name]}; give it a parameter of its own first"
            elif weight.is_meta or type(weight) not in PLAIN_TENSORS:
                problem = "it is not an ordinary tensor that holds values; load the weights first"
            else:
                continue
            raise ValueError(f"{full_name} cannot {change}: {problem}")


def finite_values(layer: nn.RNNBase, name: str, matrix: str) -> Array:
    values = to_array(getattr(layer, matrix))
    if not np.isfinite(values).all():
        raise ValueError(f"{qualified(name, matrix)} holds NaN or infinity; weights must be finite")
    return values


def factorise(layer: nn.RNNBase, matrix: str, values: Array, rank: int) -> None:
    """Makes `matrix` the two factors of the truncated SVD of `values`."""
    down, up = (to_tensor(factor.values) for factor in Spectrum(values).truncated(rank).factors)
    # A direction that `values` lack is zero in both factors, where neither would ever get a gradient.
    unused = ~up.any(0)
    noise = torch.randn(down.shape, generator=torch.Generator().manual_seed(0), device="cpu") / down.shape[1] ** 0.5
    down[unused] = noise[unused]
    like = getattr(layer, stored_names(layer, matrix)[0])
    hold(layer, matrix, [factor.to(like.device, like.dtype) for factor in (down, up)])
