"""Averages gradients over the workers with DistributedDataParallel, whole or through a hook that compresses them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from leanlstm.nn.distributed.bandwidth import Compression
from leanlstm.nn.distributed.hooks import LowRank, Rounded
from leanlstm.nn.distributed.workers import Team


class Exchange:
    """For one set of parameters, which start as the leader's. Others need a new exchange, as DDP keeps its buckets."""

    def __init__(self, parameters: Sequence[nn.Parameter], team: Team, compression: Compression) -> None:
        self.compression, self._trained = compression, parameters
        owner = _Owner(parameters)
        self._hook: LowRank | Rounded | None = None
        if compression.rounded:
            self._hook = Rounded(list(owner.parameters()), team)
        elif compression.least_rate is not None:
            self._hook = LowRank(compression.least_rate, team)
        # Looking for unused parameters also keeps DDP from reordering its buckets, by which the hooks keep their state.
        self._wrapper = DistributedDataParallel(
            owner,
            process_group=team.group,
            find_unused_parameters=True,
            bucket_cap_mb=None if self._hook is None else self._hook.bucket_mb,
        )
        if self._hook is not None:
            self._wrapper.register_comm_hook(self._hook, type(self._hook).average)

    def backward(self, loss: Tensor | None) -> None:
        """A worker that has run out of batches has no loss, and adds zeros."""
        self._wrapper(self._trained[0].flatten()[:0].sum().real if loss is None else loss).backward()

    def state(self) -> dict[str, Any]:
        return {} if self._hook is None else self._hook.state()

    def resume(self, saved: dict[str, Any]) -> None:
        for name, held in self.state().items():
            held.update({index: each.to(self._trained[0].device) for index, each in saved[name].items()})


class _Owner(nn.Module):
    """DDP needs only to own the parameters and to see the loss. The model is called as usual, and keeps its buffers."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.owned = nn.ParameterList(parameters)
        self.unused = nn.Parameter(parameters[0].new_zeros(1))  # without one, DDP warns that it looked in vain

    def forward(self, loss: Tensor) -> Tensor:
        return loss
