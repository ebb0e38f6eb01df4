"""Makes text fit to print. Names come from files that anyone may have written, and must not steer a terminal."""

import json
import re
import sys
from collections.abc import Iterable
from typing import Any

KEYWORD = re.compile(r"\b(include|exclude|max_error|techniques|plan)=(?=(\s|\.?$|[,;])?)", re.MULTILINE)


def escaped(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def with_names_escaped(text: str, names: Iterable[str]) -> str:
    """For a text of several lines, in which a name's own line break could not be told from the others later."""
    for name in sorted(names, key=len, reverse=True):
        text = text.replace(name, escaped(name)) if name.strip() else text
    return text


def as_text(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    lines = "\n".join(map(escaped, _with_flags(text).split("\n")))
    return lines.encode(encoding, "backslashreplace").decode(encoding)


def as_json(data: dict[str, Any]) -> str:
    """NaN and infinity, which JSON lacks, become null."""
    return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2)


def say(message: str) -> None:
    """One line on stderr."""
    print(escaped(re.sub(r"\s*\n\s*", " ", _with_flags(message).strip())), file=sys.stderr)


def _with_flags(text: str) -> str:
    """The library names its keywords, such as max_error=, where the user of a command has flags."""
    return KEYWORD.sub(lambda found: f"--{found[1].replace('_', '-')}{' ' if found[2] is None else ''}", text)
