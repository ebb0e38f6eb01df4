"""Measures the link between workers and the cost of compression, to find the gradients for which it pays."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanlstm.nn.distributed.workers import Team

RANK = 4  # of the gradients that are sent
LEAST_RATE = 1.5  # a matrix that would shrink by less is always sent whole
MARGIN = 2  # on the cost of compression, which also makes each step a little less exact
PROBE_SECONDS = 0.005  # a transfer this long is past the burst that a shaped link lets through
PROBE_VALUES = (1 << 14, 1 << 16, 1 << 18, 1 << 20)


class Costs(NamedTuple):
    """In seconds: of one exchange, and of each value in it; of compressing one matrix, and each value in it."""

    exchange: float
    sent_value: float
    matrix: float
    compressed_value: float

    def least_rate(self, gradients: Sequence[Tensor]) -> float | None:
        """By how much a matrix must shrink for compression to pay; None if it does not for the model as a whole."""
        paying = {}
        for index, gradient in enumerate(gradients):
            values = gradient.numel()
            saved = values * (1 - 1 / rate_of(gradient)) * self.sent_value
            if rate_of(gradient) > LEAST_RATE and (gain := saved - MARGIN * self._compressing(values)) > 0:
                paying[index] = gain
        # It takes three exchanges in place of one.
        if sum(paying.values()) <= MARGIN * 2 * self.exchange:
            return None
        return 0.999 * min(rate_of(gradients[index]) for index in paying)

    def _compressing(self, values: int) -> float:
        return self.matrix + values * self.compressed_value

    def __str__(self) -> str:
        return (
            f"the link gives {32e-6 / self.sent_value:,.0f} Mbit/s, and an exchange takes {1e3 * self.exchange:.2f} ms"
        )


def rate_of(gradient: Tensor) -> float:
    """How many times fewer values its two factors have."""
    if gradient.ndim < 2 or not gradient.numel():
        return 0.5
    rows, columns = len(gradient), gradient[0].numel()
    return rows * columns / ((rows + columns) * min(rows, columns, RANK))


def measure(team: Team, device: torch.device) -> Costs:
    """The same for every worker."""

    def exchanging(values: int) -> float:
        probe = torch.zeros(values, device=device)
        return _seconds(team, lambda: team.add_up(probe)[0].item(), 2 if values > 1 else 8)

    def compressing(rows: int) -> float:
        matrix, q = torch.ones(rows, 256, device=device), torch.eye(256, RANK, device=device)

        def once() -> float:
            corrected = matrix + matrix
            p = torch.linalg.qr(corrected @ torch.linalg.qr(q).Q).Q
            return float((corrected.clone() - p @ (corrected.T @ p).T)[0, 0])

        return _seconds(team, once, 3)

    exchange = exchanging(1)
    for values in PROBE_VALUES:
        if (transfer := exchanging(values) - exchange) > PROBE_SECONDS:
            break
    return Costs(exchange, max(transfer, 1e-6) / values, compressing(RANK), compressing(1024) / (1024 * 256))


def _seconds(team: Team, work: Callable[[], object], repeats: int) -> float:
    """The workers' mean of their best times, after a first run that is not counted."""
    best = math.inf
    work()
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - start)
    return team.sums(best)[0] / team.size
