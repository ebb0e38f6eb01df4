"""Measures the link between workers and the cost of compression, to find the gradients for which it pays."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leanlstm.nn.distributed import rounding
from leanlstm.nn.distributed.workers import Team

RANK = 4  # of the gradients that are sent
LEAST_RATE = 1.5  # a matrix that would shrink by less is always sent whole
MARGIN = 2  # on the cost of compression, which also makes each step a little less exact
MOST_TO_ROUND = 8  # workers; each receives every other's four bits, which at this number is half of a ring's bytes
ROUNDED_BUCKETS = 4  # so that the last layers' gradients travel while the first layers' are computed
PROBE_SECONDS = 0.005  # a transfer this long is past the burst that a shaped link lets through
PROBE_VALUES = (1 << 14, 1 << 16, 1 << 18, 1 << 20)


class Compression(NamedTuple):
    """How gradients are sent: whole, `rounded` to four bits, or at low rank where that shrinks them by `least_rate`."""

    least_rate: float | None = None
    rounded: bool = False

    def __str__(self) -> str:
        return "in four bits" if self.rounded else "whole" if self.least_rate is None else "at low rank"


class Costs(NamedTuple):
    """In seconds: of one exchange, and of each value in it; of compressing one matrix, and each value in it."""

    exchange: float
    sent_value: float
    matrix: float
    compressed_value: float

    def choice(self, gradients: Sequence[Tensor], workers: int) -> Compression:
        """Four bits teach as much as whole gradients, and a low rank does not. So that is only for many workers."""
        if workers > MOST_TO_ROUND:
            return Compression(self.least_rate(gradients))
        saved = (1 - rounding.SHARE * workers / 2) * self.sent_value
        large = [each.numel() for each in gradients if rounding.groups_in(each)]
        gain = sum(values * saved - MARGIN * self._compressing(values) for values in large)
        return Compression(rounded=gain > MARGIN * ROUNDED_BUCKETS * self.exchange)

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
    """The same for every worker. The compression is the kind that `Costs.choice` considers for so many."""

    def exchanging(values: int) -> float:
        probe = torch.zeros(values, device=device)
        return _seconds(team, lambda: team.add_up(probe)[0].item(), 2 if values > 1 else 8)

    def compressing(rows: int) -> float:
        matrix = torch.ones(rows, 256, device=device)
        return _seconds(team, _at_low_rank(matrix) if team.size > MOST_TO_ROUND else _rounded(matrix, team.size), 3)

    exchange = exchanging(1)
    for values in PROBE_VALUES:
        if (transfer := exchanging(values) - exchange) > PROBE_SECONDS:
            break
    return Costs(exchange, max(transfer, 1e-6) / values, compressing(16), compressing(1024) / (1024 * 256))


def _at_low_rank(matrix: Tensor) -> Callable[[], float]:
    q = torch.eye(matrix.shape[1], RANK, device=matrix.device)

    def once() -> float:
        corrected = matrix + matrix
        p = torch.linalg.qr(corrected @ torch.linalg.qr(q).Q).Q
        return float((corrected.clone() - p @ (corrected.T @ p).T)[0, 0])

    return once


def _rounded(matrix: Tensor, workers: int) -> Callable[[], float]:
    gradient, residual = matrix.flatten(), rounding.residual_for(matrix)

    def once() -> float:
        message, total = rounding.encode(gradient, residual), torch.zeros_like(gradient)
        for _ in range(workers):
            rounding.decode(*message, total)
        return float(total[0])

    return once


def _seconds(team: Team, work: Callable[[], object], repeats: int) -> float:
    """The workers' mean of their best times, after a first run that is not counted."""
    best = math.inf
    work()
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - start)
    return team.sums(best)[0] / team.size
