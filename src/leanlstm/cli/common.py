"""What the commands share: their result, their error, their options and their tables."""

import argparse
import importlib.util
from dataclasses import dataclass
from typing import Any

MOST_THREADS = 1024


class CommandError(Exception):
    """A failure that the user can mend. Its message is shown without a traceback."""


@dataclass(frozen=True)
class Report:
    """A command's result, for programs and for people."""

    data: dict[str, Any]
    text: str


def add_threads_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=_thread_count, default=1, metavar="N", help="threads to use (default: 1)")


def _thread_count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MOST_THREADS:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {MOST_THREADS}, not {text!r}")
    return int(text)


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None
