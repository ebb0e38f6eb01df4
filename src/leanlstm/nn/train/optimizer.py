"""One phase of training: an optimiser, its schedule, and their defaults."""

import inspect
import math
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from leanlstm.nn.distributed.exchange import Exchange
from leanlstm.nn.train.factor_steps import Factors, scale_gradients, scaled_step

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer]
ScheduleFactory = Callable[[Optimizer, int], LRScheduler | None]

LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.05
RISE = 0.15  # the share of a phase over which the default schedule reaches the optimiser's rate
SECOND_RISE = 0.05  # of the phase after the warm-up, while the optimiser gathers the factors' moments


def default_optimizer(parameters: list[nn.Parameter]) -> Optimizer:
    fused = all(each.is_floating_point() and each.device.type in ("cpu", "cuda") for each in parameters)
    return torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=fused)


def default_schedule(optimizer: Optimizer, steps: int, *, last: bool, settled: bool = False) -> LRScheduler:
    """A linear rise. The rate then stays up while another phase is to come, and in the last falls along a cosine.

    Once the loss has `settled`, it falls in a straight line, since a cosine's last steps are too short to teach much.
    """
    rise = math.ceil((SECOND_RISE if settled else RISE) * steps)

    def share(step: int) -> float:
        fallen = max(0, step + 1 - rise) / (steps + 1 - rise) if last else 0
        return min(1, (step + 1) / rise) * (1 - fallen if settled else (1 + math.cos(math.pi * fallen)) / 2)

    return LambdaLR(optimizer, share)


def trainable(model: nn.Module) -> list[nn.Parameter]:
    return [each for each in model.parameters() if each.requires_grad]


class Phase:
    """Trains the parameters that `model` has now, for about `steps` steps.

    `factors` stand in place of the matrices for which the rate was chosen.
    """

    def __init__(
        self,
        model: nn.Module,
        steps: int,
        clip: float | None,
        optimizer: OptimizerFactory | None,
        schedule: ScheduleFactory | None,
        *,
        last: bool,
        exchange: Exchange | None,
        settled: bool = False,
        factors: Sequence[Factors] = (),
    ) -> None:
        self.parameters, self.exchange, self._factors = trainable(model), exchange, factors
        self._steps_left, self.clip = steps, math.inf if clip is None else clip
        self._optimizer = (optimizer or default_optimizer)(list(self.parameters))
        self._is_default = optimizer is None
        if not isinstance(self._optimizer, Optimizer):
            raise TypeError(f"optimizer(parameters) must return an Optimizer, not {type(self._optimizer).__name__}")
        closure = inspect.signature(self._optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise TypeError(
                f"{type(self._optimizer).__name__} needs a closure to repeat each batch, and fit takes one gradient "
                "a step; pass an optimizer such as AdamW or SGD"
            )
        own = {id(each) for each in self.parameters}
        held = [each for group in self._optimizer.param_groups for each in group["params"] if each.requires_grad]
        if not held or any(id(each) not in own for each in held):
            raise ValueError(
                "fit trains a copy of the model, so optimizer(parameters) must use the parameters given, and no "
                "others; make those of the loss a part of the model"
            )
        self.first_groups = deepcopy(self._optimizer.state_dict()["param_groups"])
        self._schedule = (schedule or partial(default_schedule, last=last, settled=settled))(self._optimizer, steps)
        if self._schedule is not None and (
            isinstance(self._schedule, ReduceLROnPlateau) or not hasattr(self._schedule, "step")
        ):
            raise TypeError(
                "schedule(optimizer, steps) must return None or a scheduler whose step() takes no argument, "
                f"not {type(self._schedule).__name__}"
            )

    def keep_moments(self, before: "Phase") -> None:
        """For the parameters that both phases train. Another optimiser's state may not be each parameter's own.

        Gradients grow as a model learns, so fresh moments would shorten the steps of an embedding, say.
        """
        if self._is_default:
            held = before._optimizer.state
            self._optimizer.state.update({each: held[each] for each in self.parameters if each in held})

    def backward(self, loss: Tensor | None) -> None:
        if self.exchange is not None:
            self.exchange.backward(loss)
        elif loss is not None:
            loss.backward()
        scale_gradients(self._factors)

    def update(self, norm: float) -> None:
        with scaled_step(self._factors):
            self._optimizer.step()
        self._advance()

    def state(self) -> dict[str, Any]:
        return {
            "kind": type(self._optimizer).__name__,
            "first_groups": self.first_groups,
            **self._optimizer.state_dict(),
        }

    def resume(self, saved: dict[str, Any], taken: int, *, same_length: bool) -> None:
        """The schedule is stepped to where it was, since a scheduler's own state may hold functions."""
        if saved["kind"] != type(self._optimizer).__name__:
            raise ValueError(f"its optimiser is {saved['kind']}, and this call's is {type(self._optimizer).__name__}")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(min(taken, self._steps_left)):
                self._advance()
        # Some optimisers keep state in their groups; but a rate that the user has changed must count.
        unchanged = same_length and saved["first_groups"] == self.first_groups
        groups = saved["param_groups"] if unchanged else self._optimizer.state_dict()["param_groups"]
        self._optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})

    def _advance(self) -> None:
        # Epochs may differ in length, and some schedulers refuse to go past their end.
        self._steps_left -= 1
        if self._schedule is not None and self._steps_left > 0:
            self._schedule.step()
