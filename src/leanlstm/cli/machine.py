"""`leanlstm machine`."""

import argparse
from dataclasses import asdict

from leanlstm.cli.common import Report, add_threads_option
from leanlstm.core.text import columns
from leanlstm.machine import Machine, probe
from leanlstm.runtime import instruction_sets

SUMMARY = "measure this machine, and list the instruction sets that it runs"

STATUSES = {
    "hardware": "runs on this hardware",
    "built": "built, but not run on hardware here: this CPU or system lacks it",
    "emulated": "emulated: wide tiles through portable code, for tests",
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_threads_option(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> Report:
    machine = probe(args.threads, refresh=True)
    statuses = {
        name: "emulated" if found.emulated else "hardware" if found.supported else "built"
        for name, found in instruction_sets().items()
    }
    listed = [
        [name, STATUSES[status] + (" (in use)" if name == machine.instruction_set else "")]
        for name, status in statuses.items()
    ]
    text = "\n\n".join([*describe(machine), columns([["instruction set", "status"], *listed], numbers=False)])
    return Report({"machine": asdict(machine), "instruction_sets": statuses}, text)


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
