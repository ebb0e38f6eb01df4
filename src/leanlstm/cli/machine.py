"""`leanlstm machine`."""

import argparse
from dataclasses import asdict
from pathlib import Path

from leanlstm.cli import width_plot
from leanlstm.cli.common import Report, add_threads_option, whole_number
from leanlstm.core.text import columns
from leanlstm.machine import Machine, probe, widths
from leanlstm.runtime import instruction_sets

SUMMARY = "measure this machine, and list the instruction sets that it runs"

PLOTTED_WIDTHS = 512
STATUSES = {
    "hardware": "runs on this hardware",
    "built": "built, but not run on hardware here: this CPU or system lacks it",
    "emulated": "emulated: another instruction set's tiles, for tests",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_threads_option(parser)
    width = whole_number(4, widths.MOST_PROFILE)
    parser.add_argument("--widths", type=width, metavar="MOST", help="also time layers of up to MOST units")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw those times, as .png, .svg or .pdf")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> Report:
    if args.plot is not None:
        width_plot.check(args.plot)
    machine = probe(args.threads, refresh=True)
    statuses = {
        name: "built" if not found.supported else "emulated" if found.emulated else "hardware"
        for name, found in instruction_sets().items()
    }
    listed = [
        [name, STATUSES[status] + (" (in use)" if name == machine.instruction_set else "")]
        for name, status in statuses.items()
    ]
    text = "\n\n".join([*describe(machine), columns([["instruction set", "status"], *listed], numbers=False)])
    data = {"machine": asdict(machine), "instruction_sets": statuses}
    if args.widths is None and args.plot is None:
        return Report(data, text)
    times = widths.profile(args.widths or PLOTTED_WIDTHS, threads=args.threads, refresh=True)
    good = widths.good_widths(times)
    if args.plot is not None:
        width_plot.draw(times, good, f"One int8 layer on {machine.cpu}, {machine.instruction_set}", args.plot)
    rows = [[str(width), f"{seconds * 1e9:,.0f}", "good" if width in good else ""] for width, seconds in times.items()]
    profile = [{"width": width, "seconds": seconds, "good": width in good} for width, seconds in times.items()]
    return Report({**data, "widths": profile}, f"{text}\n\n{columns([['units', 'ns a step', ''], *rows])}")


def describe(machine: Machine) -> list[str]:
    title = f"{machine.cpu}\n{machine.cores} usable core(s); measured with {machine.threads} thread(s)"
    levels = [
        [level.name, size(machine.caches.get(level.name)), size(level.nbytes), f"{level.bytes_per_second / 1e9:.0f}"]
        for level in machine.levels
    ]
    rates = [[precision, f"{rate / 1e9:.1f}"] for precision, rate in machine.multiply_adds_per_second.items()]
    costs = {"unit and step": machine.seconds_per_unit_step, "step": machine.seconds_per_step}
    costs["call"] = machine.seconds_per_call
    return [
        title,
        columns([["weights in", "reported", "holds", "GB/s"], *levels]),
        columns([["precision", "G multiply-adds/s"], *rates]),
        columns([["cost of one", "ns"], *([what, f"{seconds * 1e9:,.1f}"] for what, seconds in costs.items())]),
    ]


def size(nbytes: int | None) -> str:
    if nbytes is None:
        return "-"
    return f"{nbytes / 2**20:g} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:g} KiB"
