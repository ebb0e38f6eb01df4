"""The pages of the manual, and the examples on them."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = {"README.md": ROOT / "README.md"} | {
    page.relative_to(ROOT / "docs").as_posix(): page for page in sorted((ROOT / "docs").rglob("*.md"))
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


def commands(program):
    """The indented lines on all pages that call it."""
    text = "".join(page.read_text("utf-8") for page in PAGES.values())
    return re.findall(rf"^    (?:\$ )?{program} ?(.*)$", text, re.MULTILINE)
