"""What the benchmarks print: Markdown, ready for the docs."""

import math
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from leanlstm.machine.system import cpu_name
from leanlstm.runtime import active_instruction_set

ROOT = Path(__file__).resolve().parent.parent


def heading(threads: int) -> str:
    """The hardware and software without which a figure means nothing."""
    loaded = [f"{name} {version(name)}" for name in ("torch", "onnxruntime", "openvino") if name in sys.modules]
    return f"{cpu_name()}, {active_instruction_set().name}, {threads} thread(s); {', '.join(loaded)}"


def table(header: list[str], rows: Iterable[list[str]], words: int = 1) -> str:
    """The first columns hold `words`, and the others figures."""
    lines = [header, ["---"] * words + ["---:"] * (len(header) - words), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_into(page: str, mark: str, text: str) -> None:
    """Replaces what stands between `<!-- mark -->` and `<!-- /mark -->` on a page of the repository."""
    before, start, rest = (ROOT / page).read_text(encoding="utf-8").partition(f"<!-- {mark} -->")
    _, end, after = rest.partition(f"<!-- /{mark} -->")
    if not end:
        raise ValueError(f"{page} has no place marked {mark}")
    (ROOT / page).write_text(f"{before}{start}\n{text}\n{end}{after}", encoding="utf-8")


def joules() -> float:
    """The processor's energy counter, or NaN if this machine shows none."""
    try:
        return int(Path("/sys/class/powercap/intel-rapl:0/energy_uj").read_text()) / 1e6
    except OSError:
        return math.nan


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"
