"""The mixins whose `forward` stands in front of a stock module's, and runs the engine in its place.

Each `forward` begins with the common case, written out in line, because a call of one step takes a few
microseconds and every Python call adds to it. Whatever that does not take goes on to `_forward_checked`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.rnn import PackedSequence

from leanlstm.pytorch import compat
from leanlstm.pytorch.compat import any_mode, compile_hook
from leanlstm.pytorch.convolutions import Convolver, is_plain, replay_convolution
from leanlstm.pytorch.factored import dropout_obstacle
from leanlstm.pytorch.obstacles import (
    PLAIN_TENSORS,
    mode_obstacle,
    tensor_obstacle,
)
from leanlstm.pytorch.patching import arguments
from leanlstm.pytorch.patching.accelerator import Accelerator
from leanlstm.pytorch.patching.classes import Slipped, slip_in
from leanlstm.pytorch.patching.compiled import (
    call_operator,
    compile_obstacle,
    enrol,
    uncompiled,
    warn_compiled,
)
from leanlstm.pytorch.patching.dropped_layers import forward_kept_layers, spare_layers
from leanlstm.pytorch.patching.gradients import replay_cell, replay_layer, replay_linear
from leanlstm.pytorch.patching.replay import attach
from leanlstm.pytorch.patching.watch import LOCK
from leanlstm.pytorch.stock import as_hx, kind_of, states_of
from leanlstm.pytorch.weights import live_weights, weight_names

NO_STATE = (None, None)


@compat.wraps_loading
class FastModule(Slipped, nn.Module):
    """What all mixins share. With no accelerator, as when its class is called afresh, a mixin is stock."""

    _leanlstm: Accelerator | None = None

    def _choose_engine(self, accelerator: Accelerator, x: Any, hx: Any) -> tuple[Any, tuple[Tensor, ...]] | str:
        """The up-to-date packed weights and the module's own; or else what keeps this call from the engine."""
        if obstacle := mode_obstacle() or dropout_obstacle(self) or tensor_obstacle([x]):
            return obstacle
        for half in hx if isinstance(hx, tuple | list) else (hx,):
            if isinstance(half, Tensor) and type(half) not in PLAIN_TENSORS:
                return f"a state of type {type(half).__name__}"
        if (untouched := accelerator.watch.quiet(self)) is not None:
            return accelerator.packed, untouched
        weights = live_weights(self)
        if obstacle := tensor_obstacle(weights.values()):
            return obstacle
        training = self.training and is_grad_enabled()
        if training and (accelerator.being_trained or not accelerator.watch.confirm(self, weights)):
            accelerator.being_trained = True  # packing after every step would cost more than the engine saves
            return "training"
        return accelerator.refresh(self, weights), tuple(weights.values())

    def _forward_compiled(self: Any, input: Any, *hx: Any) -> Any:
        """As Dynamo traces it. By default it traces cells and linear layers, and calls a whole layer uncompiled."""
        states = [] if not hx or hx[0] is None else list(hx[0]) if isinstance(hx[0], (tuple, list)) else [hx[0]]
        if self._leanlstm is None:
            return self._forward_stock(None, input, *hx)
        if obstacle := compile_obstacle(self, input, states):
            warn_compiled(self._leanlstm.token, obstacle)
            return self._forward_stock(None, input, *hx)
        if isinstance(input, PackedSequence):
            return uncompiled(FastLayer._forward_checked)(self, input, *hx)
        return call_operator(self, input, states)

    def _forward_stock(self, obstacle: str | None, *inputs: Any) -> Any:
        output = forward_kept_layers(self, *inputs) if spare_layers(self) else super().forward(*inputs)
        # Only now, so that arguments which PyTorch refuses as well get its error and no warning.
        if obstacle is not None and self._leanlstm is not None:
            self._leanlstm.warn_slow(obstacle)
        return output

    @contextmanager
    def _loading(self, state_dict: dict[str, Any], prefix: str) -> Iterator[None]:
        # Rounding the values on their way in means that a refusal comes before any of this module's have changed.
        held = {
            name: tensor for name in weight_names(self) if (tensor := compat.parameters(self).get(name)) is not None
        }
        incoming = {name: state_dict[prefix + name] for name in held if prefix + name in state_dict}
        fits = all(isinstance(new, Tensor) and new.shape == held[name].shape for name, new in incoming.items())
        with LOCK:  # threads that serve meanwhile wait, and so never pack half of a load
            if self._leanlstm is not None and incoming and fits and held.keys() == self._leanlstm.watch.digests.keys():
                weights = held | incoming
                if tensor_obstacle(weights.values()) is None:  # other cases are caught up with at the next call
                    rounded = self._leanlstm.accept(self, weights)
                    state_dict.update({prefix + name: rounded[name] for name in rounded.keys() & incoming.keys()})
            yield

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        if self._leanlstm is not None:
            enrol(self)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError("torch.jit.script cannot compile an accelerated module; script leanlstm.restore(model)")

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self._leanlstm is None else f", leanlstm={self._leanlstm.form!r}")


class FastLayer(FastModule):
    """For a kind of cell whose state is a bare h."""

    def forward(self, input: Any, hx: Any = None) -> Any:
        if is_dynamo_compiling():
            return self._forward_compiled(input, hx)
        if compile_hook() is not None:
            return uncompiled(FastLayer.forward)(self, input, hx)
        accelerator = self._leanlstm
        if (
            accelerator is not None
            and type(input) is Tensor
            and (hx is None or type(hx) is Tensor)
            and not (self.training and self.dropout)
            and not any_mode()
            and (weights := accelerator.watch.quiet(self)) is not None
            and (outputs := accelerator.packed.run_tensors(input, hx, None, self.batch_first)) is not None
        ):
            if is_grad_enabled():
                return attach(outputs, replay_layer, (self, self.batch_first, None), input, hx, None, *weights)
            return outputs
        return self._forward_checked(input, hx)

    def _forward_checked(self: Any, input: Any, hx: Any) -> Any:
        ragged = isinstance(input, PackedSequence)
        x = input.data if ragged else input
        chosen = None if self._leanlstm is None else self._choose_engine(self._leanlstm, x, hx)
        if not isinstance(chosen, tuple):
            return self._forward_stock(chosen, input, hx)
        packed, weights = chosen
        h, c = arguments.layer_state(self, input, hx)
        if not x.numel():
            return self._forward_stock(None, input, hx)
        if not ragged:
            outputs = arguments.run_sequence(packed, x, h, c, self.batch_first)
        else:
            if hx is not None:
                h, c, *_ = *states_of(kind_of(self), self.permute_hidden(hx, input.sorted_indices)), None
            outputs = arguments.run_packed(packed, x, input.batch_sizes, h, c)
        if is_grad_enabled():
            settings = (self, self.batch_first, input.batch_sizes if ragged else None)
            outputs = attach(outputs, replay_layer, settings, x, h, c, *weights)
        y, last = outputs[0], as_hx(outputs[1:])
        if ragged:
            return PackedSequence(y, *input[1:]), self.permute_hidden(last, input.unsorted_indices)
        return y, last


class FastCell(FastModule):
    """Likewise."""

    def forward(self, input: Any, hx: Any = None) -> Any:
        if is_dynamo_compiling():
            return self._forward_compiled(input, hx)
        if compile_hook() is not None:
            return uncompiled(FastCell.forward)(self, input, hx)
        accelerator = self._leanlstm
        if (
            accelerator is not None
            and type(input) is Tensor
            and (hx is None or type(hx) is Tensor)
            and not any_mode()
            and (weights := accelerator.watch.quiet(self)) is not None
            and (outputs := accelerator.packed.step_tensors(input, hx, None)) is not None
        ):
            return (attach(outputs, replay_cell, self, input, hx, None, *weights) if is_grad_enabled() else outputs)[0]
        return self._forward_checked(input, hx)

    def _forward_checked(self: Any, input: Any, hx: Any) -> Any:
        chosen = None if self._leanlstm is None else self._choose_engine(self._leanlstm, input, hx)
        if not isinstance(chosen, tuple):
            return self._forward_stock(chosen, input, hx)
        packed, weights = chosen
        h, c = arguments.cell_state(self, input, hx)
        if not input.numel():
            return self._forward_stock(None, input, hx)
        outputs = arguments.run_step(packed, input, h, c)
        return as_hx(attach(outputs, replay_cell, self, input, h, c, *weights) if is_grad_enabled() else outputs)


class FastLSTM(FastLayer, nn.LSTM):
    def forward(self, input: Any, hx: Any = None) -> Any:
        if is_dynamo_compiling():
            return self._forward_compiled(input, hx)
        if compile_hook() is not None:
            return uncompiled(FastLSTM.forward)(self, input, hx)
        accelerator = self._leanlstm
        state = NO_STATE if hx is None else hx
        if (
            accelerator is not None
            and type(input) is Tensor
            and type(state) is tuple
            and len(state) == 2
            and not (self.training and self.dropout)
            and not any_mode()
            and (weights := accelerator.watch.quiet(self)) is not None
        ):
            h, c = state
            if hx is None or (type(h) is Tensor and type(c) is Tensor):
                outputs = accelerator.packed.run_tensors(input, h, c, self.batch_first)
                if outputs is not None:
                    if is_grad_enabled():
                        outputs = attach(outputs, replay_layer, (self, self.batch_first, None), input, h, c, *weights)
                    return outputs[0], outputs[1:]
        return self._forward_checked(input, hx)


class FastLSTMCell(FastCell, nn.LSTMCell):
    def forward(self, input: Any, hx: Any = None) -> Any:
        if is_dynamo_compiling():
            return self._forward_compiled(input, hx)
        if compile_hook() is not None:
            return uncompiled(FastLSTMCell.forward)(self, input, hx)
        accelerator = self._leanlstm
        state = NO_STATE if hx is None else hx
        if (
            accelerator is not None
            and type(input) is Tensor
            and type(state) is tuple
            and len(state) == 2
            and not any_mode()
            and (weights := accelerator.watch.quiet(self)) is not None
        ):
            h, c = state
            if hx is None or (type(h) is Tensor and type(c) is Tensor):
                outputs = accelerator.packed.step_tensors(input, h, c)
                if outputs is not None:
                    if is_grad_enabled():
                        return attach(outputs, replay_cell, self, input, h, c, *weights)
                    return outputs
        return self._forward_checked(input, hx)


class FastGRU(FastLayer, nn.GRU):
    pass


class FastGRUCell(FastCell, nn.GRUCell):
    pass


class FastRNN(FastLayer, nn.RNN):
    pass


class FastRNNCell(FastCell, nn.RNNCell):
    pass


class FastLinear(FastModule, nn.Linear):
    def forward(self, input: Any) -> Any:
        if is_dynamo_compiling():
            return self._forward_compiled(input)
        if compile_hook() is not None:
            return uncompiled(FastLinear.forward)(self, input)
        accelerator = self._leanlstm
        if (
            accelerator is not None
            and type(input) is Tensor
            and not any_mode()
            and (weights := accelerator.watch.quiet(self)) is not None
            and (y := accelerator.packed.run_tensor(input)) is not None
        ):
            return attach((y,), replay_linear, None, input, *weights)[0] if is_grad_enabled() else y
        return self._forward_checked(input)

    def _forward_checked(self, input: Any) -> Any:
        chosen = None if self._leanlstm is None else self._choose_engine(self._leanlstm, input, None)
        if not isinstance(chosen, tuple):
            return self._forward_stock(chosen, input)
        packed, weights = chosen
        if not input.numel() or input.shape[-1:] != weights[0].shape[1:]:
            return self._forward_stock(None, input)  # PyTorch's answer, or its error, which names both shapes
        y = arguments.run_affine(packed, input)
        return attach((y,), replay_linear, None, input, *weights)[0] if is_grad_enabled() else y


class FastConvolution(FastModule):
    def forward(self, input: Any) -> Any:
        if is_dynamo_compiling() or (accelerator := self._leanlstm) is None:
            return self._forward_stock(None, input)
        if compile_hook() is not None:
            return uncompiled(FastConvolution.forward)(self, input)
        chosen = self._choose_engine(accelerator, input, None) if is_plain(self) else "a changed convolution"
        if not isinstance(chosen, tuple):
            return self._forward_stock(chosen, input)
        try:
            y = vars(accelerator).setdefault("convolver", Convolver())(self, chosen[0], input)
        except ValueError:
            return self._forward_stock(None, input)  # PyTorch's answer, or its error
        return attach((y,), replay_convolution, self, input, *chosen[1])[0] if is_grad_enabled() else y


class FastConv1d(FastConvolution, nn.Conv1d):
    pass


class FastConv2d(FastConvolution, nn.Conv2d):
    pass


FAST_CLASSES: dict[Any, type[FastModule]] = {
    mixin.__bases__[-1]: mixin
    for mixin in (
        FastLSTM,
        FastLSTMCell,
        FastGRU,
        FastGRUCell,
        FastRNN,
        FastRNNCell,
        FastLinear,
        FastConv1d,
        FastConv2d,
    )
}


def mixins_with(
    layer: type[FastModule],
    cell: type[FastModule],
    linear: type[FastModule],
    convolution: type[FastModule] | None = None,
) -> dict[Any, type[FastModule]]:
    """As `FAST_CLASSES`, each with the `forward` of one of these before its own."""
    first: dict[type, Any] = {FastLayer: layer, FastCell: cell, FastModule: linear, FastConvolution: convolution}
    return {
        stock: type(mixin.__name__, (own, mixin), {})
        for stock, mixin in FAST_CLASSES.items()
        if (own := first[mixin.__bases__[0]])
    }


def stock_class(module: nn.Module) -> type[nn.Module] | None:
    """Which of the classes that have a mixin the module belongs to."""
    return next((stock for stock in FAST_CLASSES if isinstance(module, stock)), None)


@contextmanager
def temporary_mixins(mixins: Mapping[Any, type], key: str, values: Mapping[nn.Module, object]) -> Iterator[None]:
    """Inside, each module has the one of `mixins` that is for its stock class, and its value as the attribute `key`."""
    classes = {module: type(module) for module in values}
    try:
        for module, value in values.items():
            vars(module)[key] = value
            slip_in(module, mixins[stock_class(module)])
        yield
    finally:
        for module, earlier in classes.items():
            module.__class__ = earlier
            vars(module).pop(key, None)


def accelerator_of(module: nn.Module) -> Accelerator | None:
    return module._leanlstm if isinstance(module, FastModule) else None
