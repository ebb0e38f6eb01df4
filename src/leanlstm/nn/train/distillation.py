"""What a rewritten model is trained towards: the original's outputs, as the user's own loss sees them.

For a loss L, a teacher's output t and a student's s, the divergence L(s) - L(t) - ∇L(t)·(s - t) is Kullback-Leibler's
for cross-entropy and the squared distance for squared error. So distillation needs no knowledge of the task.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from leanlstm.core.errors import RecoveryError
from leanlstm.pytorch.samples import floating_tensors, private_copy

# The plain distance between the outputs pulls too, this hard beside the loss. It still teaches where the loss is flat.
PLAIN_PULL = 0.3
ALIKE = 0.01
TEMPERATURE = 2.0  # softens logits, so that the likelier of the wrong answers teach too


class Teacher:
    """The original's output for one batch, with the loss there and its gradient."""

    def __init__(self, output: Any, target: Any, loss: Callable[[Any, Any], Any] | None) -> None:
        self.target, self.loss = target, loss
        output = private_copy(output)
        self.outputs = floating_tensors(output)
        if loss is not None:
            with torch.enable_grad():
                self.value, self.slopes = self.loss_and_slopes(output, [t.requires_grad_() for t in self.outputs])
            self.outputs = [tensor.detach() for tensor in self.outputs]

    def loss_and_slopes(self, output: Any, tensors: list[Tensor]) -> tuple[float, tuple[Tensor, ...]]:
        assert self.loss is not None
        value = self.loss(output, self.target)
        if not math.isfinite(number := value.item()):
            raise RecoveryError(f"it diverged: the loss was {number}; check loss= and train=")
        return number, torch.autograd.grad(value, tensors, materialize_grads=True, retain_graph=True)

    @cached_property
    def soft_slopes(self) -> Tensor:
        """Those of the one output, at a temperature."""
        soft = (self.outputs[0] / TEMPERATURE).requires_grad_()
        return self.loss_and_slopes(soft, [soft])[1][0]

    def needs_labels(self, output: Any) -> bool:
        """Whether the divergence depends on the target, as it does for CTC. `output` is the teacher's own."""
        if self.loss is None or not isinstance(self.target, Tensor) or not self.target.ndim:
            return self.loss is not None
        halved = private_copy(output)
        for tensor in floating_tensors(halved):
            tensor.mul_(0.5)
        pulls = []
        for target in (self.target, self.target.roll(1, 0)):
            one, other = (Teacher(each, target, self.loss) for each in (output, halved))
            pulls.append(
                torch.cat([_difference(a, b).flatten() for a, b in zip(one.slopes, other.slopes, strict=True)])
            )
        return _norm([pulls[0] - pulls[1]]) > ALIKE * _norm(pulls[:1])

    @property
    def reads_logits(self) -> bool:
        """Whether the loss ignores a shift of the last axis of the one output, as a softmax does."""
        if self.loss is None or len(self.slopes) != 1 or self.slopes[0].ndim < 2:
            return False
        return _norm([self.slopes[0].sum(-1)]) < ALIKE * _norm(list(self.slopes))

    def divergence(self, output: Any) -> float:
        assert self.loss is not None
        tensors = floating_tensors(output)
        if [tensor.shape for tensor in tensors] != [tensor.shape for tensor in self.outputs]:
            return math.inf
        triples = zip(tensors, self.outputs, self.slopes, strict=True)
        linear = sum(float((_difference(s, t) * slope).sum()) for s, t, slope in triples)
        return abs(float(self.loss(output, self.target)) - self.value - linear)  # a loss need not be convex


class Distribution:
    """The original's probabilities of many classes, from which a divergence needs no labels."""

    def __init__(self, output: Any) -> None:
        self.outputs = [logits.softmax(-1) for logits in floating_tensors(output)]

    def divergence(self, output: Any) -> float:
        """Kullback-Leibler's."""
        tensors, (own,) = floating_tensors(output), self.outputs
        if [tensor.shape for tensor in tensors] != [own.shape]:
            return math.inf
        terms = (own.log() - tensors[0].log_softmax(-1)).mul_(own).nan_to_num_(0)
        return abs(float(terms.sum(-1).mean())) if tensors[0].isfinite().all() else math.inf


def teacher_of_logits(output: Any) -> Teacher:
    """For a loss such as CTC, whose own divergence is noisy and needs labels: each step's softmax is the target."""

    def loss(given: Any, target: Tensor) -> Tensor:
        (logits,) = floating_tensors(given)
        return functional.cross_entropy(logits.flatten(0, -2) / TEMPERATURE, target)

    (logits,) = floating_tensors(output)
    return Teacher(output, (logits.flatten(0, -2) / TEMPERATURE).softmax(-1), loss)


def output_gradients(
    teacher: Teacher, output: Any, label_share: float, *, softened: bool = False
) -> tuple[list[Tensor], list[Tensor]]:
    """The student's outputs that have a graph, and the gradient to send back from each."""
    tensors = floating_tensors(output)
    require_shapes(tensors, teacher.outputs)
    used = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
    outputs = [tensors[index] for index in used]
    plain = [_difference(tensors[index], teacher.outputs[index]) for index in used]
    if teacher.loss is None:
        sizes = [float(_difference(teacher.outputs[index], 0).square().sum()) or 1 for index in used]
        return outputs, [difference / size for difference, size in zip(plain, sizes, strict=True)]
    _, slopes = teacher.loss_and_slopes(output, outputs)
    pulls = [s.sub(teacher.slopes[index], alpha=1 - label_share) for index, s in zip(used, slopes, strict=True)]
    if softened and isinstance(output, Tensor):
        soft = (outputs[0].detach() / TEMPERATURE).requires_grad_()
        pull = teacher.loss_and_slopes(soft, [soft])[1][0].sub(teacher.soft_slopes)
        pulls = [torch.lerp(TEMPERATURE * pull, slopes[0], label_share)]
    weight = PLAIN_PULL * _norm(pulls) / (_norm(plain) or 1)
    return outputs, [pull.add_(difference, alpha=weight) for pull, difference in zip(pulls, plain, strict=True)]


def require_shapes(found: list[Tensor], expected: list[Tensor]) -> None:
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        raise RecoveryError("the shapes of the model's outputs depend on its weights, so they cannot be compared")


def _difference(output: Tensor, reference: Tensor | float) -> Tensor:
    """Masked outputs, such as -inf, have none."""
    return (output.detach() - reference).nan_to_num_(0, 0, 0)


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(float(tensor.norm()) for tensor in tensors))
