"""Draws a latency profile over widths."""

import io
from collections.abc import Mapping
from pathlib import Path

from leanlstm.cli.common import CommandError
from leanlstm.cli.outputs import check_outputs
from leanlstm.core.format.atomic import write_atomically

FORMATS = ("png", "svg", "pdf")


def check(path: Path) -> None:
    """Refuses, before anything is measured, what could not be drawn."""
    if path.suffix[1:].lower() not in FORMATS:
        raise CommandError(f"--plot needs a file name that ends in .{', .'.join(FORMATS)}, not {path}")
    check_outputs({"--plot": path}, [])
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise CommandError("--plot needs matplotlib: pip install matplotlib") from None


def draw(times: Mapping[int, float], good: list[int], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 6), layout="constrained")
    # The saw teeth are lost in the rise of the whole, so the lower plot takes that out.
    for axes, per_unit in zip(figure.subplots(2, sharex=True), (False, True), strict=True):
        shown = {width: seconds * 1e9 / (width if per_unit else 1) for width, seconds in times.items()}
        axes.plot(list(shown), list(shown.values()), ".-", color="grey", label="measured")
        axes.plot(good, [shown[width] for width in good], ".", label="good: no larger width is as fast")
        axes.set_ylabel("ns a step and unit" if per_unit else "ns a step")
    axes.set(xlabel="units", yscale="log")
    axes.legend()
    figure.suptitle(title)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:].lower())
    write_atomically(path, picture.getvalue())
