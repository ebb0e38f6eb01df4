"""What the commands share: their result, their errors and their options."""

import argparse
import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MOST_THREADS = 1024

FAILED = OVER_BUDGET = 1
MISUSED = 2  # as argparse exits on a wrong command line
NOTHING_DONE = 3
INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


class CommandError(Exception):
    """A failure that the user can mend. Its message is shown without a traceback."""

    def __init__(self, message: str, code: int | None = None) -> None:
        """Without a `code`, it is the one that its command has for any failure."""
        super().__init__(message)
        self.code = code


class UsageError(Exception):
    """Options that do not go together, in a way that argparse cannot express."""


@dataclass(frozen=True)
class Report:
    """A command's result, for programs and for people."""

    data: dict[str, Any]
    text: str
    code: int = 0


def add_threads_option(parser: argparse.ArgumentParser) -> None:
    count = whole_number(1, MOST_THREADS)
    parser.add_argument("--threads", type=count, default=1, metavar="N", help="threads to use (default: 1)")


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    """The type of an option."""

    def number(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"must be a whole number {limits}, not {text!r}")
        return int(text)

    return number


def amount(text: str) -> float:
    """The type of an option."""
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number such as 0.5, and not negative; not {text!r}")


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None
