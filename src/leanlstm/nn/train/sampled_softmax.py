"""Distillation over many classes, such as words, through a sample of them. A student then computes only those."""

from typing import Any

import torch
from torch import Tensor

from leanlstm.nn.train.distillation import require_shapes
from leanlstm.pytorch.samples import floating_tensors

DRAWN_SHARE, LEAST_DRAWN = 0.2, 512
LOWEST_LOGIT = -1e30  # for -inf, so that a row in which only masked classes were drawn has a softmax


class SampledSoftmax:
    """A teacher's probabilities for one batch, among classes that are drawn the more often the likelier they are.

    Each weighs as the inverse of its chance, in the student's softmax too. So a student that equals the teacher has no
    gradient, whichever were drawn. The plain distance and the labels are left out: most classes are far behind, where
    that distance would only pull the wrong way, and one label says little beside all the probabilities.
    """

    def __init__(self, output: Any, generator: torch.Generator) -> None:
        (logits,) = floating_tensors(output)
        self.shape, count = logits.shape, logits.shape[-1]
        roots = logits.softmax(-1).reshape(-1, count).sum(0).sqrt().cpu()
        chances = (max(DRAWN_SHARE * count, LEAST_DRAWN) * roots / roots.sum()).clamp(max=1).nan_to_num(1)
        drawn = torch.bernoulli(chances, generator=generator).nonzero()[:, 0]
        self.classes, self._offsets = drawn.to(logits.device), -chances[drawn].log().to(logits.device)
        self.outputs = [self._softmax(logits.index_select(-1, self.classes))]

    def gradients(self, output: Any) -> tuple[list[Tensor], list[Tensor]]:
        """As `output_gradients`. The student gives the logits of all classes, or of those drawn."""
        (logits,) = floating_tensors(output)
        if logits.shape == self.shape:
            logits = logits.index_select(-1, self.classes)
        require_shapes([logits], self.outputs)
        return [logits], [self._softmax(logits.detach()).sub_(self.outputs[0])]

    def _softmax(self, logits: Tensor) -> Tensor:
        return (logits + self._offsets).clamp_(min=LOWEST_LOGIT).softmax(-1)
