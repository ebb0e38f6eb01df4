"""A recurrent layer that may hold any of its matrices as two factors: `weight = weight_up @ weight_down`.

Its lists of flat weights name what it stores, factors and all. So PyTorch moves and copies the factors, and an
accelerator watches them, as they would any other weights. The products exist only while they are needed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from leanlstm.pytorch import compat
from leanlstm.pytorch.patching.classes import Innermost
from leanlstm.pytorch.stock import in_one_buffer, kind_of

DOWN, UP = "_down", "_up"


@compat.wraps_loading
class Factored(nn.RNNBase):
    """Needs no attribute that a stock layer lacks, so that any can become one by a change of class."""

    def forward(self, input: Any, hx: Any = None) -> Any:
        compat.update_flat_weights(self)
        return self._compute(input, hx)

    def _compute(self, input: Any, hx: Any) -> Any:
        """In PyTorch's operator. Trainable layers override this, since their `forward` would hide an engine's."""
        stock_forward: Any = super().forward
        if not has_factors(self):
            return stock_forward(input, hx)
        weights = operands(self, compat.flat_weights(self))
        if weights[0].is_cuda:
            weights = in_one_buffer(weights, len(compat.names_by_cell(self)), biased=self.bias)
        return stock_forward.__func__(compat.WithFlatWeights(self, weights), input, hx)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not is_factored(self, name):
                raise
        return getattr(self, name + UP) @ getattr(self, name + DOWN)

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

    @contextmanager
    def _loading(self, state_dict: dict[str, Any], prefix: str) -> Iterator[None]:
        dense = [name for name in ranks_of(self) if prefix + name in state_dict]
        if dense and "_leanlstm" in vars(self):
            raise RuntimeError(
                f"{prefix}{dense[0]} runs as a chain of factors, which new dense values would lose. "
                "Load them into leanlstm.restore(model), then accelerate or optimize that"
            )
        for name in matrices_of(self):
            found = [state_dict.get(prefix + name + ending) for ending in (DOWN, UP, "")]
            if all(compat.parameters(self).get(key) is not None for key in stored_names(self, name)):
                _adopt_shapes(self, name, *(each if isinstance(each, Tensor) else None for each in found))
        yield

    def __prepare_scriptable__(self) -> NoReturn:
        family = kind_of(self).family
        raise RuntimeError(f"torch.jit.script cannot compile a leanlstm.nn.{family}; script leanlstm.restore(model)")

    def extra_repr(self) -> str:
        ranks = ranks_of(self)
        return super().extra_repr() + (f", ranks={ranks}" if ranks else "")


class FactoredLSTM(Innermost, Factored, nn.LSTM):
    pass


class FactoredGRU(Innermost, Factored, nn.GRU):
    pass


def is_factored(module: nn.Module, name: str) -> bool:
    return compat.has_flat_name(module, name + DOWN)


def is_deep(module: nn.Module) -> bool:
    """Whether it is an H-LSTM, whose gates have a hidden layer."""
    return compat.has_flat_name(module, "gate_weight_l0")


def dropout_obstacle(module: nn.Module) -> str | None:
    has_place = isinstance(module, nn.RNNBase) and (module.num_layers > 1 or is_deep(module))
    drops = has_place and module.training and module.dropout
    return "active dropout (call eval() to switch it off)" if drops else None


def has_factors(module: nn.Module) -> bool:
    return isinstance(module, Factored) and any(name.endswith(DOWN) for name in compat.flat_names(module))


def stored_names(module: nn.Module, name: str) -> tuple[str, ...]:
    """What holds the weight `name`: itself, or its factors in the order that they are applied."""
    return (name + DOWN, name + UP) if is_factored(module, name) else (name,)


def matrices_of(layer: nn.RNNBase) -> list[str]:
    """The names that the layer's matrices have in a stock one."""
    return [name for name in chain(*compat.names_by_cell(layer)) if name.startswith("weight")]


def shape_of(layer: nn.Module, name: str) -> tuple[int, int]:
    """The outputs and inputs of a matrix."""
    names = stored_names(layer, name)
    return getattr(layer, names[-1]).shape[0], getattr(layer, names[0]).shape[1]


def ranks_of(layer: nn.RNNBase) -> dict[str, int]:
    return {name: len(getattr(layer, name + DOWN)) for name in matrices_of(layer) if is_factored(layer, name)}


def product(up: Tensor, down: Tensor | None) -> Tensor:
    return up if down is None else (up @ down).to(up.dtype)  # under autocast too, it has the other weights' type


def operands(layer: nn.RNNBase, stored: Sequence[Any]) -> list[Tensor]:
    """The weights that PyTorch's operator takes, from those that the layer stores."""
    if not has_factors(layer):
        return list(stored)
    held = dict(zip(compat.flat_names(layer), stored, strict=True))
    return [
        held[name] if name in held else product(held[name + UP], held[name + DOWN])
        for name in chain(*compat.names_by_cell(layer))
    ]


def hold(layer: nn.RNNBase, name: str, values: Sequence[Tensor]) -> None:
    """Replaces the matrix `name` with new parameters: one, or its two factors in the order that they are applied."""
    old = stored_names(layer, name)
    if computed := [key for key in old if compat.parameters(layer).get(key) is None]:
        raise ValueError(f"{name} cannot change its rank: {computed[0]} is pruned or reparametrised; make it permanent")
    new = (name,) if len(values) == 1 else (name + DOWN, name + UP)
    trainable = any(getattr(layer, key).requires_grad for key in old)
    with torch.inference_mode(False):
        made = {key: nn.Parameter(value.detach().clone(), trainable) for key, value in zip(new, values, strict=True)}

    def renamed(keys: Sequence[str]) -> list[str]:
        return [each for key in keys for each in (new if key == old[0] else () if key in old else (key,))]

    # The order stays that of a stock layer, since an optimiser's saved state goes by position.
    earlier = dict(compat.parameters(layer))
    compat.parameters(layer).clear()
    compat.parameters(layer).update({key: made[key] if key in made else earlier[key] for key in renamed(list(earlier))})
    compat.rebuild_flat_weights(layer, renamed(compat.flat_names(layer)))


def reshape(layer: nn.RNNBase, name: str, rank: int | None) -> None:
    """Gives a matrix the form of `rank` (None for dense) if it has another. Its values are then still to be set."""
    if ranks_of(layer).get(name) != rank:
        outputs, inputs = shape_of(layer, name)
        zeros: Callable[..., Tensor] = getattr(layer, stored_names(layer, name)[0]).new_zeros
        hold(layer, name, [zeros(outputs, inputs)] if rank is None else [zeros(rank, inputs), zeros(outputs, rank)])


def _adopt_shapes(layer: nn.RNNBase, name: str, down: Tensor | None, up: Tensor | None, dense: Tensor | None) -> None:
    """Takes the form in which a state dict holds a matrix. One that does not fit is left for PyTorch to report."""
    outputs, inputs = shape_of(layer, name)
    if down is not None and up is not None:
        if down.ndim == 2 and len(down) and (*up.shape, down.shape[1]) == (outputs, len(down), inputs):
            reshape(layer, name, len(down))
    elif dense is not None and dense.shape == (outputs, inputs):
        reshape(layer, name, None)
