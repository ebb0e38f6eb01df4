"""An nn.LSTM that may hold any of its matrices as two factors: `weight = weight_up @ weight_down`.

Its lists of flat weights name what it stores, factors and all. So PyTorch moves and copies the factors, and an
accelerator watches them, as they would any other weights. The products exist only while they are needed.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from leanlstm.adapters.pytorch.cells import CellTensors, product
from leanlstm.adapters.pytorch.classes import Innermost
from leanlstm.adapters.pytorch.keeping import Keeping
from leanlstm.adapters.pytorch.obstacles import kernel_obstacle, transform_obstacle
from leanlstm.adapters.pytorch.operators import PLAIN, Layers, call_as_lstm

DOWN, UP = "_down", "_up"


class FactoredLSTM(Innermost, nn.LSTM):
    """Needs no attribute that an nn.LSTM lacks, so that any can become one by a change of class."""

    _keeping: Keeping = PLAIN

    def forward(self, input: Any, hx: Any = None) -> Any:
        self._update_flat_weights()
        keeping = self._keeping
        weights: list[Any] = self._flat_weights
        if not keeping.is_plain and (transform := transform_obstacle()):
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                keeping.warn_once(f"memory= and skip= do not work under {transform}")
            keeping = PLAIN
        x = input.data if isinstance(input, PackedSequence) else input
        if is_deep(self) or not (keeping.is_plain and kernel_obstacle([x, *(() if hx is None else hx), *weights])):
            return call_as_lstm(self, layers_of(self, weights), input, hx, self.dropout * self.training, keeping)
        if not has_factors(self):
            return super().forward(input, hx)
        stock_forward: Any = nn.LSTM.forward
        return stock_forward(_WithOperands(self), input, hx)

    def __getattr__(self, name: str) -> Any:
        if is_factored(self, name):
            return getattr(self, name + UP) @ getattr(self, name + DOWN)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if is_factored(self, name):
            raise AttributeError(f"{name} is the product {name}{UP} @ {name}{DOWN}; assign to those")
        super().__setattr__(name, value)

    def flatten_parameters(self) -> None:
        if not has_factors(self) and not is_deep(self):  # cuDNN's single buffer has no place for either
            super().flatten_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for name, rank in ranks_of(self).items():
            # The product then has the variance of a stock weight, which is uniform within hidden_size ** -0.5.
            bound = (3 / (self.hidden_size * rank)) ** 0.25
            for key in stored_names(self, name):
                nn.init.uniform_(getattr(self, key), -bound, bound)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any) -> None:
        dense = [name for name in ranks_of(self) if prefix + name in state_dict]
        if dense and "_leanlstm" in vars(self):
            raise RuntimeError(
                f"{prefix}{dense[0]} runs as a chain of factors, which new dense values would lose. "
                "Load them into leanlstm.restore(model), then accelerate or optimize that"
            )
        for name in matrices_of(self):
            found = [state_dict.get(prefix + name + ending) for ending in (DOWN, UP, "")]
            if all(self._parameters.get(key) is not None for key in stored_names(self, name)):
                _adopt_shapes(self, name, *(each if isinstance(each, Tensor) else None for each in found))
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("torch.jit.script cannot compile a leanlstm.nn.LSTM; script leanlstm.restore(model)")

    def extra_repr(self) -> str:
        ranks = ranks_of(self)
        return super().extra_repr() + (f", ranks={ranks}" if ranks else "") + str(self._keeping)


class _WithOperands:
    """What nn.LSTM.forward is given for `self`. The layer itself does not change, so threads may share it."""

    def __init__(self, layer: nn.LSTM) -> None:
        self._layer = layer
        self._flat_weights = operands(layer, layer._flat_weights)

    def _update_flat_weights(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def is_factored(module: nn.Module, name: str) -> bool:
    return name + DOWN in vars(module).get("_flat_weights_names", ())


def is_deep(module: nn.Module) -> bool:
    """Whether it is an H-LSTM, whose gates have a hidden layer."""
    return "gate_weight_l0" in vars(module).get("_flat_weights_names", ())


def dropout_obstacle(module: nn.Module) -> str | None:
    lstm = isinstance(module, nn.LSTM) and (module.num_layers > 1 or is_deep(module))
    drops = lstm and module.training and module.dropout
    return "active dropout (call eval() to switch it off)" if drops else None


def has_factors(module: nn.Module) -> bool:
    return isinstance(module, FactoredLSTM) and any(name.endswith(DOWN) for name in module._flat_weights_names)


def stored_names(module: nn.Module, name: str) -> tuple[str, ...]:
    """What holds the weight `name`: itself, or its factors in the order that they are applied."""
    return (name + DOWN, name + UP) if is_factored(module, name) else (name,)


def matrices_of(layer: nn.LSTM) -> list[str]:
    """The names that the layer's matrices have in a stock LSTM."""
    return [name for name in chain(*layer._all_weights) if name.startswith("weight")]


def shape_of(layer: nn.Module, name: str) -> tuple[int, int]:
    """The outputs and inputs of a matrix."""
    names = stored_names(layer, name)
    return getattr(layer, names[-1]).shape[0], getattr(layer, names[0]).shape[1]


def ranks_of(layer: nn.LSTM) -> dict[str, int]:
    return {name: len(getattr(layer, name + DOWN)) for name in matrices_of(layer) if is_factored(layer, name)}


def operands(layer: nn.LSTM, stored: Sequence[Any]) -> list[Tensor]:
    """The weights that PyTorch's operator takes, from those that the layer stores."""
    if not has_factors(layer):
        return list(stored)
    held = dict(zip(layer._flat_weights_names, stored, strict=True))
    return [
        held[name] if name in held else product(held[name + UP], held[name + DOWN])
        for name in chain(*layer._all_weights)
    ]


def layers_of(layer: nn.LSTM, stored: Sequence[Any]) -> Layers:
    """Those that it stores, by layer and direction."""
    held, cells = dict(zip(layer._flat_weights_names, stored, strict=True)), []
    for names in layer._all_weights:
        own: dict[str, Any] = {name.rpartition("_l")[0]: held.get(name, held.get(name + UP)) for name in names}
        downs = {name.rpartition("_l")[0]: held.get(name + DOWN) for name in names}
        biases = (own["bias_ih"], own["bias_hh"]) if layer.bias else ()
        projection = product(own["weight_hr"], downs["weight_hr"]) if layer.proj_size else None
        rest = own.get("gate_weight"), own.get("gate_bias"), downs["weight_ih"], downs["weight_hh"]
        cells.append(CellTensors(own["weight_ih"], own["weight_hh"], biases, projection, *rest))
    directions = 1 + layer.bidirectional
    return [cells[first : first + directions] for first in range(0, len(cells), directions)]


def hold(layer: nn.LSTM, name: str, values: Sequence[Tensor]) -> None:
    """Replaces the matrix `name` with new parameters: one, or its two factors in the order that they are applied."""
    old = stored_names(layer, name)
    if computed := [key for key in old if layer._parameters.get(key) is None]:
        raise ValueError(f"{name} cannot change its rank: {computed[0]} is pruned or reparametrised; make it permanent")
    new = (name,) if len(values) == 1 else (name + DOWN, name + UP)
    trainable = any(getattr(layer, key).requires_grad for key in old)
    with torch.inference_mode(False):
        made = {key: nn.Parameter(value.detach().clone(), trainable) for key, value in zip(new, values, strict=True)}

    def renamed(keys: Sequence[str]) -> list[str]:
        return [each for key in keys for each in (new if key == old[0] else () if key in old else (key,))]

    # The order stays that of a stock layer, since an optimiser's saved state goes by position.
    earlier = dict(layer._parameters)
    layer._parameters.clear()
    layer._parameters.update({key: made[key] if key in made else earlier[key] for key in renamed(list(earlier))})
    layer._flat_weights_names = renamed(layer._flat_weights_names)
    layer._init_flat_weights()


def reshape(layer: nn.LSTM, name: str, rank: int | None) -> None:
    """Gives a matrix the form of `rank` (None for dense) if it has another. Its values are then still to be set."""
    if ranks_of(layer).get(name) != rank:
        outputs, inputs = shape_of(layer, name)
        zeros: Callable[..., Tensor] = getattr(layer, stored_names(layer, name)[0]).new_zeros
        hold(layer, name, [zeros(outputs, inputs)] if rank is None else [zeros(rank, inputs), zeros(outputs, rank)])


def _adopt_shapes(layer: nn.LSTM, name: str, down: Tensor | None, up: Tensor | None, dense: Tensor | None) -> None:
    """Takes the form in which a state dict holds a matrix. One that does not fit is left for PyTorch to report."""
    outputs, inputs = shape_of(layer, name)
    if down is not None and up is not None:
        if down.ndim == 2 and len(down) and (*up.shape, down.shape[1]) == (outputs, len(down), inputs):
            reshape(layer, name, len(down))
    elif dense is not None and dense.shape == (outputs, inputs):
        reshape(layer, name, None)
