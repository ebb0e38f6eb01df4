"""The calls that the engine makes, as the backward pass repeats them. A state that was not given is None."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from leanlstm.pytorch.factored import is_deep, operands
from leanlstm.pytorch.patching.dropped_layers import run_kept_layers, spare_layers
from leanlstm.pytorch.stock import cell_operator, kind_of, layer_operator, zero_state


def replay_layer(
    settings: tuple[Any, bool, Tensor | None], x: Tensor, h: Any, c: Any, *weights: Tensor
) -> Sequence[Tensor]:
    module, batch_first, batch_sizes = settings
    if batch_sizes is None and x.ndim == 2:
        h, c = (None if each is None else each[:, None] for each in (h, c))
        return [output[:, 0] for output in replay_layer((module, False, None), x[:, None], h, c, *weights)]
    rows = x.shape[0 if batch_first else 1] if batch_sizes is None else int(batch_sizes[0])
    states = [each for each in (h, c) if each is not None] or zero_state(module, x, rows)
    if is_deep(module):  # which only a trainable layer can be, and PyTorch has no operator for
        turned = batch_first and batch_sizes is None
        y, *last = module._run_with(weights, x.transpose(0, 1) if turned else x, batch_sizes, states)
        return y.transpose(0, 1) if turned else y, *last
    if spare_layers(module):
        return run_kept_layers(module, weights, x, batch_sizes, states, batch_first, train=False)
    shared = operands(module, weights), module.bias, module.num_layers, 0.0, False, module.bidirectional
    return layer_operator(kind_of(module), x, batch_sizes, states, *shared, batch_first=batch_first)


def replay_cell(module: nn.RNNCellBase, x: Tensor, h: Any, c: Any, *weights: Tensor) -> Sequence[Tensor]:
    kind, rows, hidden = kind_of(module), x.reshape(-1, x.shape[-1]), module.hidden_size
    given = (h, c)[: len(kind.state)]
    states = [rows.new_zeros(len(rows), hidden) if each is None else each.reshape(-1, hidden) for each in given]
    return [each.reshape(*x.shape[:-1], hidden) for each in cell_operator(kind, rows, states, weights)]


def replay_linear(_: None, x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
    return [functional.linear(x, *weights)]
