"""One file for a whole job. Only the leader touches it, so the workers need no shared disk."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from leanlstm.core.format.atomic import PathLike, write_atomically
from leanlstm.core.format.container import FormatError
from leanlstm.nn.distributed.workers import Team, first_difference, is_from_the_link
from leanlstm.nn.train import serialisation
from leanlstm.nn.train.identity import Identity

NAME = "checkpoint.safetensors"  # inside a folder
INTERVAL = 60.0  # seconds between checkpoints within an epoch
PATIENCE = 20  # or this many times what the last one took, if that is longer


class Saved(NamedTuple):
    shared: dict[str, Any]
    workers: list[dict[str, Any]]
    job: dict[str, Any]


class Checkpoints:
    """`settings` are what a call must share with the one that wrote the file. `identity` judges all else."""

    def __init__(self, path: PathLike, settings: Mapping[str, object], identity: Identity, team: Team) -> None:
        in_folder = os.path.isdir(path) or os.fspath(path).endswith(("/", os.sep))
        self.path = Path(path, NAME) if in_folder else Path(path)
        self.identity = identity
        self._settings, self._team, self._next = settings, team, time.monotonic() + INTERVAL

    @property
    def due(self) -> bool:
        return self._team.leads and time.monotonic() >= self._next

    def save(self, shared: dict[str, Any], own: dict[str, Any]) -> None:
        start, gathered = time.monotonic(), self._team.gather(serialisation.to_bytes(own))

        def write() -> None:
            workers = list(map(serialisation.from_bytes, gathered))
            tree = {"settings": self._settings, "job": self.identity.facts, "shared": shared, "workers": workers}
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, serialisation.to_bytes(tree))

        self._team.by_leader(write)
        self._next = time.monotonic() + max(INTERVAL, PATIENCE * (time.monotonic() - start))

    def load(self) -> Saved | None:
        content = self._team.by_leader(lambda: self.path.read_bytes() if self.path.exists() else None)
        if not self._team.agree(self._team.leads and self.path.exists()):
            return None
        with self.reading():
            tree = serialisation.from_bytes(content)
            if difference := first_difference(tree["settings"], self._settings, "the checkpoint", "this call"):
                raise ValueError(f"it is of another job: {difference}")
            if (tree["shared"]["place"]["epoch"], tree["shared"]["place"]["done"]) == (0, 0):
                return None  # it holds no training, and would only put its weights and seeds in place of this call's
            return Saved(tree["shared"], tree["workers"], tree.get("job", {}))

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError) as error:
            if is_from_the_link(error):
                raise
            reason = error if isinstance(error, ValueError) else f"it is damaged ({type(error).__name__}: {error})"
            raise FormatError(f"cannot resume from {self.path}: {reason}. Move it away to start afresh") from error
