"""Replaces a file in one step, so that a crash or a full disk never leaves half of one."""

import contextlib
import errno
import os
import secrets
import stat
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
LONGEST_PATH = 4096  # as on Linux


def check_path(path: object) -> None:
    """A file's content in place of its path would be quoted whole in the system's error."""
    if not isinstance(path, str | os.PathLike):
        remedy = "; write them to a file first" if isinstance(path, bytes | bytearray | memoryview) else ""
        raise TypeError(f"the path must be a string or a Path, not {type(path).__name__}{remedy}")
    if len(text := os.fspath(path)) > LONGEST_PATH:
        raise ValueError(f"this is no path, but {len(text):,} characters of text; write them to a file first")


def write_atomically(path: PathLike, content: bytes) -> None:
    """Afterwards `path` holds `content`; after any failure it is as it was, and nothing lies beside it.

    As with `open`, a symbolic link is followed, an existing file keeps its permissions and a new one obeys the umask.
    """
    check_path(path)
    target = Path(os.path.realpath(path))
    # Renaming onto a device or a pipe would replace it, where the caller meant to write into it.
    if target.exists() and not target.is_file():
        code = errno.EISDIR if target.is_dir() else errno.EINVAL
        raise OSError(code, "Not a regular file, so it cannot be replaced", os.fspath(path))
    draft = target.with_name(f".leanlstm-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):  # there may be no old file, or no permissions on this file system
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None  # not the draft's name
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    _sync_directory(target.parent)


def _sync_directory(directory: Path) -> None:
    """Makes the rename itself survive a power cut, on systems that can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
