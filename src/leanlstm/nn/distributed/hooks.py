"""The two ways in which DDP's buckets of gradients are compressed: to a low rank, and to four bits."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from leanlstm.nn.distributed import rounding
from leanlstm.nn.distributed.bandwidth import RANK, ROUNDED_BUCKETS, rate_of
from leanlstm.nn.distributed.workers import Team, dist

if torch.distributed.is_available():  # some builds lack it, and one worker needs none of this
    from torch.distributed import GradBucket  # type: ignore[attr-defined]
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
else:
    GradBucket = Any  # type: ignore[misc,assignment]

MOSTLY_SENT = 0.75  # of a bucket's groups


class LowRank:
    """PyTorch's PowerSGD, for the matrices that it shrinks by more than `least_rate`."""

    bucket_mb = 1 << 20  # one for all: these buckets cannot overlap, and each costs three exchanges

    def __init__(self, least_rate: float, team: Team) -> None:
        self._state = powerSGD_hook.PowerSGDState(
            team.group, RANK, 2, least_rate, orthogonalization_epsilon=1e-8, compression_stats_logging_frequency=1 << 60
        )
        self._state.iter = self._state.start_powerSGD_iter  # it waits only for DDP to reorder its buckets

    def average(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        if not any(rate_of(each) > self._state.min_compression_rate for each in bucket.gradients()):
            future = default_hooks.allreduce_hook(self._state.process_group, bucket)
        else:
            future = powerSGD_hook.powerSGD_hook(self._state, cast(GradBucket, _WithoutScalars(bucket)))
        future.wait()  # on Gloo, the exchanges of two buckets would otherwise start in any order
        return future

    def state(self) -> dict[str, dict[int, Tensor]]:
        return {"residuals": self._state.error_dict, "p": self._state.p_memory_dict, "q": self._state.q_memory_dict}


class _WithoutScalars:
    """A bucket as PowerSGD needs it: it takes the first dimension of every gradient."""

    def __init__(self, bucket: Any) -> None:
        self.buffer, self.index, self.is_last = bucket.buffer, bucket.index, bucket.is_last
        self.gradients = lambda: [torch.atleast_1d(each) for each in bucket.gradients() if each.numel()]


class Rounded:
    """Each worker gets every worker's rounded gradients, and adds them up in the same order."""

    def __init__(self, parameters: Sequence[nn.Parameter], team: Team) -> None:
        self.bucket_mb = math.ceil(sum(each.nbytes for each in parameters) / ROUNDED_BUCKETS / (1 << 20))
        self._team, self._places = team, {id(each): place for place, each in enumerate(parameters)}
        self._residuals = {place: rounding.residual_for(_real(each.detach())) for place, each in enumerate(parameters)}
        self._sparse: dict[int, bool] = {}  # whether a bucket's last messages left many groups out

    def average(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        buffer, index = bucket.buffer().div_(self._team.size), bucket.index()
        gradients = _real(buffer).view(-1).split([_real(each).numel() for each in bucket.parameters()])
        residuals = [self._residuals[self._places[id(each)]] for each in bucket.parameters()]
        scales, codes = zip(*map(rounding.encode, gradients, residuals), strict=True)
        own, groups = sum(map(len, codes)), sum(map(len, residuals))
        # Messages must be of one length. Asking for the longest holds the backward pass up until the link is free.
        rows = self._most(own) if self._sparse.get(index) else groups
        head = torch.cat(scales).view(torch.int8)
        message = torch.cat([head, *map(torch.flatten, codes), head.new_zeros((rows - own) * rounding.ROW)])
        messages = [torch.empty_like(message) for _ in range(self._team.size)]

        def add_up(done: torch.futures.Future[Any]) -> Tensor:
            done.wait()
            buffer.zero_()
            most = 0
            for each in messages:
                parts = each[: len(head)].view(rounding.SCALE).split([len(part) for part in scales])
                left = each[len(head) :].view(rows, rounding.ROW)
                for part, gradient in zip(parts, gradients, strict=True):
                    left = rounding.decode(part, left, gradient)
                most = max(most, rows - len(left))
            self._sparse[index] = most < MOSTLY_SENT * groups
            return buffer

        return dist.all_gather(messages, message, self._team.group, async_op=True).get_future().then(add_up)

    def _most(self, count: int) -> int:
        most = torch.tensor(count, device="cpu")
        dist.all_reduce(most, dist.ReduceOp.MAX, self._team.group)
        return int(most)

    def state(self) -> dict[str, dict[int, Tensor]]:
        return {"residuals": self._residuals}


def _real(values: Tensor) -> Tensor:
    return torch.view_as_real(values) if values.is_complex() else values
