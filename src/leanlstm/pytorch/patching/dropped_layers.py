"""A module whose last layers were dropped keeps their weights as zeros, so PyTorch's operator must be given fewer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from leanlstm.pytorch import compat
from leanlstm.pytorch.stock import States, as_hx, kind_of, layer_operator, states_of, zero_state


def spare_layers(module: nn.Module) -> int:
    return getattr(getattr(module, "_leanlstm", None), "spare_layers", 0)


def run_kept_layers(
    module: Any, weights: Sequence[Tensor], x: Tensor, batch_sizes: Any, states: States, batch_first: bool, train: bool
) -> Sequence[Tensor]:
    """y and the last states, from all of the module's `weights` and rows of the `states`."""
    layers = module.num_layers - spare_layers(module)
    cells, own = layers * (1 + module.bidirectional), list(weights[: len(weights) // module.num_layers * layers])
    settings = own, module.bias, layers, module.dropout * train, train, module.bidirectional
    first = [each[:cells] for each in states]
    y, *last = layer_operator(kind_of(module), x, batch_sizes, first, *settings, batch_first=batch_first)
    return y, *(torch.cat([each, torch.zeros_like(given[cells:])]) for each, given in zip(last, states, strict=True))


def forward_kept_layers(module: Any, input: Any, hx: Any) -> Any:
    """In place of the stock `forward`."""
    kind, packed = kind_of(module), isinstance(input, PackedSequence)
    if not packed and input.dim() == 2:
        axis = 0 if module.batch_first else 1
        y, hx = forward_kept_layers(
            module, input.unsqueeze(axis), as_hx([each[:, None] for each in states_of(kind, hx)])
        )
        return y.squeeze(axis), as_hx([each[:, 0] for each in states_of(kind, hx)])
    x, sizes, order, back = input if packed else (input, None, None, None)
    rows = int(sizes[0]) if sizes is not None else x.shape[0 if module.batch_first else 1]
    hx = as_hx(zero_state(module, x, rows)) if hx is None else hx
    module.check_forward_args(x, hx, sizes)
    compat.update_flat_weights(module)
    states, weights = states_of(kind, module.permute_hidden(hx, order)), compat.flat_weights(module)
    y, *last = run_kept_layers(module, weights, x, sizes, states, module.batch_first, module.training)
    return PackedSequence(y, sizes, order, back) if packed else y, module.permute_hidden(as_hx(last), back)


def remove_spare_layers(module: Any) -> None:
    """Leaves a layer that is simply not as deep."""
    if spare := spare_layers(module):
        module.num_layers -= spare
        compat.keep_first_cells(module, module.num_layers * (1 + module.bidirectional))
