"""A cheap estimate of the cross-entropy over a large vocabulary, for training only."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leanlstm.nn.backends import products

Deferred = tuple[Tensor, nn.Linear]


class DeferredHead(nn.Module):
    """In training it leaves the output layer to the loss, which needs few of its rows."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, hidden: Tensor) -> Tensor | Deferred:
        return (hidden, self.linear) if self.training else self.linear(hidden)


class SampledSoftmax:
    """Each step draws the target's rivals, frequent words more often, and weighs each by the inverse of its chance.

    Args:
        counts: how often each word occurs in the training data.
        rivals: about how many words a step draws, at most.
    """

    def __init__(self, counts: Tensor, rivals: int) -> None:
        roots = (counts + 1).sqrt()
        self.chances = (rivals * roots / roots.sum()).clamp(max=1)

    def __call__(self, output: Deferred, target: Tensor) -> Tensor:
        hidden, linear = output
        hidden, target = hidden.flatten(0, -2), target.flatten()
        drawn = torch.bernoulli(self.chances).nonzero()[:, 0]
        words, sizes = torch.cat([target, drawn]), [len(target), len(drawn)]
        own_rows, rival_rows = linear.weight.index_select(0, words).split(sizes)
        own_bias, rival_bias = linear.bias[words].split(sizes)
        own = (hidden * own_rows).sum(1) + own_bias
        rivals = products.linear(hidden, rival_rows, rival_bias - self.chances[drawn].log())
        logits = torch.cat([own[:, None], rivals.masked_fill_(target[:, None] == drawn, -torch.inf)], 1)
        return F.cross_entropy(logits, torch.zeros_like(target))
