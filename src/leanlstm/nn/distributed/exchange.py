"""Averages gradients over the workers with DistributedDataParallel, whole or through PyTorch's PowerSGD hook."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from leanlstm.nn.distributed.bandwidth import RANK, rate_of
from leanlstm.nn.distributed.workers import Team

if torch.distributed.is_available():  # some builds lack it, and one worker needs none of this
    from torch.distributed import GradBucket  # type: ignore[attr-defined]
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
else:
    GradBucket = Any  # type: ignore[misc,assignment]

ONE_BUCKET = 1 << 20  # MB; compressed buckets cannot overlap, and each costs three exchanges


class Exchange:
    """For one set of parameters, which start as the leader's. Others need a new exchange, as DDP keeps its buckets.

    Args:
        least_rate: a matrix is compressed if that shrinks it by more than this; None sends all whole.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], team: Team, least_rate: float | None) -> None:
        self.least_rate, self._trained = least_rate, parameters
        # Looking for unused parameters also keeps DDP from reordering its buckets, by which the residuals are kept.
        self._wrapper = DistributedDataParallel(
            _Owner(parameters),
            process_group=team.group,
            find_unused_parameters=True,
            bucket_cap_mb=None if least_rate is None else ONE_BUCKET,
        )
        self._state = powerSGD_hook.PowerSGDState(
            team.group,
            RANK,
            2,
            least_rate or 1,
            orthogonalization_epsilon=1e-8,
            compression_stats_logging_frequency=1 << 60,
        )
        self._state.iter = self._state.start_powerSGD_iter  # it waits only for that reordering
        if least_rate is not None:
            self._wrapper.register_comm_hook(self._state, _compressed)

    def backward(self, loss: Tensor | None) -> None:
        """A worker that has run out of batches has no loss, and adds zeros."""
        self._wrapper(self._trained[0].flatten()[:0].sum() if loss is None else loss).backward()

    def state(self) -> dict[str, Any]:
        return {"residuals": self._state.error_dict, "p": self._state.p_memory_dict, "q": self._state.q_memory_dict}

    def resume(self, saved: dict[str, Any]) -> None:
        for name, buckets in self.state().items():
            buckets.update({index: each.to(self._trained[0].device) for index, each in saved[name].items()})


class _Owner(nn.Module):
    """DDP needs only to own the parameters and to see the loss. The model is called as usual, and keeps its buffers."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.owned = nn.ParameterList(parameters)
        self.unused = nn.Parameter(parameters[0].new_zeros(1))  # without one, DDP warns that it looked in vain

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class _WithoutScalars:
    """A bucket as the hook needs it: it takes the first dimension of every gradient."""

    def __init__(self, bucket: Any) -> None:
        self.buffer, self.index, self.is_last = bucket.buffer, bucket.index, bucket.is_last
        self.gradients = lambda: [torch.atleast_1d(each) for each in bucket.gradients() if each.numel()]


def _compressed(state: Any, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    if not any(rate_of(each) > state.min_compression_rate for each in bucket.gradients()):
        future = default_hooks.allreduce_hook(state.process_group, bucket)
    else:
        future = powerSGD_hook.powerSGD_hook(state, cast(GradBucket, _WithoutScalars(bucket)))
    future.wait()  # on Gloo, the exchanges of two buckets would otherwise start in any order
    return future
