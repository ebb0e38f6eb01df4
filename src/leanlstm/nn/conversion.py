"""Turns the LSTMs inside a model into trainable layers, and their matrices into factors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

import numpy as np
import torch
from torch import nn

from leanlstm.adapters.pytorch.classes import extend, own_class, reaches_stock_forward, retract
from leanlstm.adapters.pytorch.convert import uninstall
from leanlstm.adapters.pytorch.factored import FactoredLSTM, hold, stored_names
from leanlstm.adapters.pytorch.holders import copy_model, find_modules, find_ties
from leanlstm.adapters.pytorch.keeping import Keeping
from leanlstm.adapters.pytorch.obstacles import PLAIN_TENSORS
from leanlstm.adapters.pytorch.weights import label, to_array, to_tensor
from leanlstm.compress.svd import Spectrum
from leanlstm.core import qualified
from leanlstm.core.arrays import Array
from leanlstm.nn.layer import LSTM
from leanlstm.nn.ranks import check_rank, shrunk_by

Model = TypeVar("Model")


def convert(
    model: Model,
    *,
    rank: int | None = None,
    memory: str = "full",
    budget: int | None = None,
    skip: bool | float = False,
) -> Model:
    """A copy of `model` in which every torch.nn.LSTM is a `leanlstm.nn.LSTM`, with its class, hooks and attributes.

    >>> small = convert(model, rank=32)  # then train it, to win back what the rank lost

    Args:
        model: a torch.nn.LSTM, or any object that holds some.
        rank: every matrix that this rank makes smaller becomes the two factors of its truncated SVD.
        memory, budget, skip: as for `LSTM`. Each layer gets the whole budget.

    Raises:
        ValueError: if there is no LSTM, the rank makes nothing smaller, or a matrix cannot become factors.
    """
    converted = trainable_copy(model)
    layers = extend_layers(converted)
    for layer in layers.values():
        vars(layer)["_keeping"] = Keeping(memory, budget, skip)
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


def extend_layers(model: object) -> dict[str, nn.LSTM]:
    """Converts the LSTMs where they stand, and returns them by name."""
    layers = {names[0]: module for module, names in find_modules(model).items() if isinstance(module, nn.LSTM)}
    if not layers:
        raise ValueError("found no nn.LSTM to convert; LSTM cells, GRUs and scripted or quantized layers cannot be")
    for name, layer in layers.items():
        try:
            extend(layer, LSTM)
        except TypeError as error:
            raise ValueError(f"the class of {label(name)} cannot be extended ({error})") from error
    return layers


@contextmanager
def on_our_kernels(model: object) -> Iterator[None]:
    """Stock LSTMs train on the fused path inside, and are stock again afterwards."""
    stock = [each for each in find_modules(model) if isinstance(each, nn.LSTM) and not isinstance(each, FactoredLSTM)]
    for layer in stock:
        with suppress(TypeError):  # a class that cannot be extended trains as it is
            extend(layer, LSTM)
    try:
        yield
    finally:
        for layer in stock:
            retract(layer)


def check_factorable(
    model: object, layers: Mapping[str, nn.LSTM], matrices: Mapping[str, list[str]], change: str = "become factors"
) -> None:
    """Refuses whatever the `change` would silently undo. `matrices` lists, by layer, those that it is for."""
    ties = find_ties(find_modules(model))
    for name, layer in layers.items():
        if matrices[name] and ("forward" in vars(layer) or not reaches_stock_forward(own_class(layer), nn.LSTM)):
            raise ValueError(f"{label(name)} cannot {change}: its forward must call super().forward")
        for key in (key for matrix in matrices[name] for key in stored_names(layer, matrix)):
            weight, full_name = layer._parameters.get(key), qualified(name, key)
            if weight is None or f"{key}_raw" in layer._parameters:
                problem = "it is computed for each call, by pruning, a norm or weight dropout; remove that first"
            elif full_name in ties:
                problem = f"it is tied to {ties[full_name]}; give it a parameter of its own first"
            elif weight.is_meta or type(weight) not in PLAIN_TENSORS:
                problem = "it is not an ordinary tensor that holds values; load the weights first"
            else:
                continue
            raise ValueError(f"{full_name} cannot {change}: {problem}")


def finite_values(layer: nn.LSTM, name: str, matrix: str) -> Array:
    values = to_array(getattr(layer, matrix))
    if not np.isfinite(values).all():
        raise ValueError(f"{qualified(name, matrix)} holds NaN or infinity; weights must be finite")
    return values


def factorise(layer: nn.LSTM, matrix: str, values: Array, rank: int) -> None:
    """Makes `matrix` the two factors of the truncated SVD of `values`."""
    down, up = (to_tensor(factor.values) for factor in Spectrum(values).truncated(rank).factors)
    # A direction that `values` lack is zero in both factors, where neither would ever get a gradient.
    unused = ~up.any(0)
    noise = torch.randn(down.shape, generator=torch.Generator().manual_seed(0), device="cpu") / down.shape[1] ** 0.5
    down[unused] = noise[unused]
    like = getattr(layer, stored_names(layer, matrix)[0])
    hold(layer, matrix, [factor.to(like.device, like.dtype) for factor in (down, up)])
