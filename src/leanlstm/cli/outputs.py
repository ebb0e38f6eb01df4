"""Refuses, before minutes of work, an output that could not be written or that would destroy another file."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from leanlstm.cli.common import CommandError


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[tuple[str, Path]]) -> None:
    """`outputs` are by option, and `inputs` come with what to call them."""
    taken = list(inputs)
    for option, path in outputs.items():
        if path is None:
            continue
        target = Path(os.path.realpath(path))
        for role, other in taken:
            # The second test sees hard links, and names that differ only in case where that does not count.
            if target == Path(os.path.realpath(other)) or (
                target.exists() and other.exists() and target.samefile(other)
            ):
                raise CommandError(f"{option} {path} would overwrite {role}; choose another name")
        if target.exists() and not target.is_file():
            raise CommandError(f"{option} {path} is {'a folder' if target.is_dir() else 'not a regular file'}")
        if not target.parent.is_dir():
            raise CommandError(f"{option} {path}: the folder {target.parent} does not exist")
        try:
            tempfile.TemporaryFile(dir=target.parent).close()  # permissions alone miss a read-only or full disk
        except OSError as error:
            raise CommandError(f"{option} {path}: cannot write in {target.parent} ({error.strerror})") from None
        taken.append((f"the file of {option}", path))
