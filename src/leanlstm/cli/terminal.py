"""Makes text fit to print. Names come from files that anyone may have written, and must not steer a terminal."""

import json
import re
import sys
from typing import Any

from leanlstm.core.text import escaped

KEYWORD = re.compile(r"\b(include|exclude|max_error|techniques|plan)=(?=(\s|\.?$|[,;])?)", re.MULTILINE)


def as_text(text: str) -> str:
    return "\n".join(map(escaped, _with_flags(text).split("\n")))


def as_json(data: dict[str, Any]) -> str:
    """NaN and infinity, which JSON lacks, become null."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2)


def say(message: str) -> None:
    """One line on stderr."""
    print(escaped(re.sub(r"\s*\n\s*", " ", _with_flags(message).strip())), file=sys.stderr)


def _with_flags(text: str) -> str:
    """The library names its keywords, such as max_error=, where the user of a command has flags."""
    return KEYWORD.sub(lambda found: f"--{found[1].replace('_', '-')}{' ' if found[2] is None else ''}", text)
