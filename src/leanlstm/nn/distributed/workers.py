"""The workers of one call of `fit`, and what they tell each other apart from gradients. Nothing sent is a pickle."""

import gc
import json
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from leanlstm.core.format.container import FormatError

T = TypeVar("T")

TIMEOUT = 300.0  # seconds that a worker waits for another, unless LEANLSTM_TIMEOUT says otherwise
SHARED_ERRORS = {kind.__name__: kind for kind in (FormatError, ValueError, TypeError, OSError)}

dist: Any = distributed  # it does not declare what it exports


class Team:
    """One process on its own. With several, all must make the same calls in the same order."""

    rank, size = 0, 1
    group: Any = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def add_up(self, tensor: Tensor) -> Tensor:
        """In place."""
        return tensor

    def sums(self, *values: float) -> list[float]:
        return list(values)

    def follow(self, tensor: Tensor) -> None:
        """Gives `tensor` the values that the leader's has."""

    def broadcast(self, content: bytes) -> bytes:
        """The leader's."""
        return content

    def gather(self, content: bytes) -> list[bytes]:
        """Everyone's for the leader, and nothing for the others."""
        return [content]

    def agree(self, value: T) -> T:
        """The leader's value, which JSON can hold."""
        return json.loads(self.broadcast(json.dumps(value).encode()))

    def everyone(self, value: T) -> list[T]:
        return self.agree([json.loads(each) for each in self.gather(json.dumps(value).encode())])

    def by_leader(self, work: Callable[[], bytes | None]) -> bytes:
        """What `work` returns in the leader. If it fails there, all raise."""
        result = failure = None
        try:
            result = work() if self.leads else None
        except (ValueError, TypeError, OSError) as error:
            failure = error
        kind = next((name for name, kind in SHARED_ERRORS.items() if isinstance(failure, kind)), "")
        if kind := self.agree(kind):
            message = self.agree(str(failure))
            raise failure or SHARED_ERRORS[kind](message)
        return self.broadcast(result or b"")

    def require_alike(self, settings: Mapping[str, object]) -> None:
        first, *others = self.everyone(dict(settings))
        for rank, other in enumerate(others, 1):
            if difference := first_difference(first, other, "worker 0", f"worker {rank}"):
                raise ValueError(f"the workers were not given the same: {difference}")


class Workers(Team):
    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)

    def leave(self) -> None:
        """Ends Gloo's threads, which live as long as the group. One that frees a tensor as Python exits aborts it."""
        dist.destroy_process_group(self.group)
        gc.collect()  # DDP holds the group from within reference cycles
        del self.group

    def add_up(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self.group)
        return tensor

    def sums(self, *values: float) -> list[float]:
        return self.add_up(torch.tensor(values, dtype=torch.float64, device="cpu")).tolist()

    def follow(self, tensor: Tensor) -> None:
        values = tensor.detach().contiguous()
        dist.broadcast(values, 0, group=self.group)
        tensor.detach().copy_(values)

    def broadcast(self, content: bytes) -> bytes:
        (size,) = self.sums(len(content) * self.leads)
        padded = _padded(content if self.leads else b"", int(size))
        self.follow(padded)
        return padded[: int(size)].numpy().tobytes()

    def gather(self, content: bytes) -> list[bytes]:
        sizes = [int(size) for size in self.sums(*(len(content) * (rank == self.rank) for rank in range(self.size)))]
        found = [_padded(b"", max(sizes)) for _ in sizes if self.leads]
        dist.gather(_padded(content, max(sizes)), found or None, 0, group=self.group)
        return [each[:size].numpy().tobytes() for each, size in zip(found, sizes, strict=False)]


def first_difference(one: Mapping[str, object], other: Mapping[str, object], name: str, other_name: str) -> str | None:
    for key in {**one, **other}:
        if (mine := one.get(key, "absent")) != (theirs := other.get(key, "absent")):
            return f"{key} is {mine} in {name}, and {theirs} in {other_name}"
    return None


def is_from_the_link(error: Exception) -> bool:
    """Gloo raises plain RuntimeErrors, which name its source files."""
    return isinstance(error, RuntimeError) and (isinstance(error, dist.DistError) or "gloo" in str(error).lower())


@contextmanager
def joined(*, cuda: bool) -> Iterator[Team]:
    """All the processes of the caller's process group, if there is one; or else those that torchrun started."""
    own = not (dist.is_available() and dist.is_initialized())
    if (_started() if own else dist.get_world_size()) == 1:
        yield Team()
        return
    seconds, backend, team = _timeout(), "cpu:gloo,cuda:nccl" if cuda else "gloo", None
    timeout = timedelta(seconds=seconds)
    try:
        if own:
            import_module("torch.distributed.nn")  # PyTorch would later, and its default arguments would keep our group
            store, rank, size = _rendezvous(timeout)
            store = dist.PrefixStore(_fresh_prefix(store, rank, size, seconds), store)
            dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
        team = Workers(dist.group.WORLD if own else dist.new_group(timeout=timeout, backend=backend))
        yield team
    except RuntimeError as error:
        if not is_from_the_link(error):
            raise
        raise RuntimeError(
            f"another worker has died, or has not answered within {seconds:g} s (LEANLSTM_TIMEOUT); its own log has "
            "the cause. With checkpoint=, the job goes on from the last one when it is started again"
        ) from error
    finally:
        if team is not None:
            team.leave()


@cache
def _rendezvous(timeout: timedelta) -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://", timeout=timeout))


def _fresh_prefix(store: Any, rank: int, size: int, seconds: float) -> str:
    """The store outlives a restart and a call of fit, with the addresses that were used then.

    torchrun's count of restarts cannot tell those apart, as each machine keeps its own.
    """
    token = f"leanlstm/{secrets.token_hex(8)}"
    if rank:
        store.set(f"leanlstm/asks/{rank}", token)
        prefix = store.get(f"{token}/answer").decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return prefix
    end, waiting = time.monotonic() + seconds, set(range(1, size))
    while waiting := {other for other in waiting if not store.check([f"{token}/heard/{other}"])}:
        if time.monotonic() > end:
            raise dist.DistError(f"worker {min(waiting)} did not join")
        for key in (f"leanlstm/asks/{other}" for other in waiting):
            if store.check([key]):
                store.set(f"{store.get(key).decode()}/answer", token)
        time.sleep(0.005)
    return token


def _started() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def _timeout() -> float:
    text = os.environ.get("LEANLSTM_TIMEOUT") or str(TIMEOUT)
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"LEANLSTM_TIMEOUT must be a positive number of seconds, not {text!r}")


def _padded(content: bytes, size: int) -> Tensor:
    values = np.zeros(max(size, 1), np.uint8)
    values[: len(content)] = np.frombuffer(content, np.uint8)
    return torch.from_numpy(values)
