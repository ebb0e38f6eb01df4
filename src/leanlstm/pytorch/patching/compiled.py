"""The engine as an operator of PyTorch's, so that it can stand in a graph of `torch.compile`."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from leanlstm.pytorch import compat
from leanlstm.pytorch.factored import dropout_obstacle
from leanlstm.pytorch.obstacles import tensor_obstacle
from leanlstm.pytorch.patching.gradients import replay_cell, replay_layer, replay_linear
from leanlstm.pytorch.patching.replay import gradients_by_replay
from leanlstm.pytorch.stock import as_hx, kind_of, state_shapes, states_of
from leanlstm.pytorch.weights import live_weights

SCHEMA = "(str token, Tensor x, Tensor[] states, Tensor[] weights) -> Tensor[]"

uncompiled: Callable[[Any], Any] = cache(torch.compiler.disable)
"""A function as Dynamo never looks into it. It is made at the first call, since importing Dynamo takes seconds."""

# A graph can hold only plain values, so it names a module by its accelerator's token.
_modules: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def enrol(module: Any) -> None:
    """Wherever a module gets its accelerator: when it is converted, copied or unpickled."""
    _modules.setdefault(module._leanlstm.token, module)


def _obstacle_outside(token: str) -> str | None:
    if torch.compiler.is_exporting():
        return "export or tracing"
    return None if token in _modules else "torch.compile"


def warn_compiled(token: str, obstacle: str) -> None:
    if (module := _modules.get(token)) is not None:
        module._leanlstm.warn_slow(obstacle)


# They run while compiling, with no graph break. Older releases pass such functions only plain values.
compat.mark_constant(_obstacle_outside)
compat.mark_constant(warn_compiled)


def compile_obstacle(module: Any, x: Any, states: Sequence[Any]) -> str | None:
    if obstacle := _obstacle_outside(module._leanlstm.token):
        return obstacle
    if isinstance(x, PackedSequence):
        return None
    if module.training and torch.is_grad_enabled():
        return "training"
    if torch.is_autocast_enabled("cpu"):
        return "autocast"
    return dropout_obstacle(module) or tensor_obstacle([x, *states, *live_weights(module).values()])


def call_operator(module: Any, x: Tensor, states: Sequence[Tensor]) -> Any:
    """What the module's stock `forward` returns."""
    return _as_output(module, _run(module._leanlstm.token, x, list(states), list(live_weights(module).values())))


@torch.library.custom_op("leanlstm::run", mutates_args=(), schema=SCHEMA)
def _run(token: str, x: Tensor, states: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    module = _modules[token]
    forward = module._forward_checked
    with torch.no_grad():
        if not all(map(Tensor.is_set_to, weights, live_weights(module).values())):  # as under functional_call
            outputs = _replay((module, len(states)), x, *states, *weights)
        elif isinstance(module, nn.Linear):
            outputs = [forward(x)]
        elif isinstance(module, nn.RNNBase):
            y, last = forward(x, as_hx(states))
            outputs = [y, *states_of(kind_of(module), last)]
        else:
            outputs = states_of(kind_of(module), forward(x, as_hx(states)))
    return [each.contiguous() for each in outputs]


@_run.register_fake
def _shapes(token: str, x: Tensor, states: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    module = _modules[token]
    if isinstance(module, nn.Linear):
        return [x.new_empty(*x.shape[:-1], weights[0].shape[0])]
    if not isinstance(module, nn.RNNBase):
        return [x.new_empty(*x.shape[:-1], module.hidden_size) for _ in kind_of(module).state]
    shapes = state_shapes(module, *([x.shape[0 if module.batch_first else 1]] if x.ndim == 3 else []))
    return [x.new_empty(*x.shape[:-1], shapes[0][-1] * (1 + module.bidirectional)), *map(x.new_empty, shapes)]


def _as_output(module: nn.Module, outputs: list[Tensor]) -> Any:
    return (outputs[0], as_hx(outputs[1:])) if isinstance(module, nn.RNNBase) else as_hx(outputs)


def _replay(settings: tuple[Any, int], x: Tensor, *rest: Tensor) -> Sequence[Tensor]:
    module, count = settings
    (h, c, *_), weights = (*rest[:count], None, None), rest[count:]
    if isinstance(module, nn.Linear):
        return replay_linear(None, x, *weights)
    if isinstance(module, nn.RNNBase):
        return replay_layer((module, module.batch_first, None), x, h, c, *weights)
    return replay_cell(module, x, h, c, *weights)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    token, x, states, weights = inputs
    ctx.settings = _modules[token], len(states)
    ctx.save_for_backward(x, *states, *weights)


def _backward(ctx: Any, given: list[Tensor]) -> tuple[Any, ...]:
    saved, count = ctx.saved_tensors, ctx.settings[1]
    x, *rest = gradients_by_replay(_replay, ctx.settings, saved, [each.requires_grad for each in saved], given)
    return None, x, rest[:count], rest[count:]


_run.register_autograd(_backward, setup_context=_keep)
