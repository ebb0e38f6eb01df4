"""`leanlstm inspect`."""

import argparse
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from leanlstm import api
from leanlstm.adapters.inspection import Entry, Inspection, describe
from leanlstm.cli import models
from leanlstm.cli.common import NOTHING_DONE, Report
from leanlstm.cli.terminal import escaped
from leanlstm.core import Network, Part, maps_of
from leanlstm.runtime import PackedNetwork

SUMMARY = "list the recurrent layers of a model that can be converted, and what is skipped and why"

KERAS = (
    "Only the recurrent layers of a Keras file are read, each for an Engine. To optimise the whole model, "
    "export it to ONNX."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX, Keras or saved leanlstm file")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> Report:
    kind, size = models.kind_of(args.model), args.model.stat().st_size
    if kind == "onnx":
        found = api.inspect(args.model)
    elif kind == "keras":
        networks, skipped = models.open_keras(args.model)
        found = Inspection(_entries(networks, converted=False), skipped, size, "the file")
    elif isinstance(saved := models.open_saved(args.model, threads=1), dict):
        found = Inspection(_entries(saved, converted=True), {}, size, "the file")
    else:
        found = api.inspect(saved)
    data: dict[str, Any] = {"format": kind, "modules": list(map(asdict, found.modules)), "skipped": found.skipped}
    shown = replace(
        found,
        modules=tuple(replace(entry, name=escaped(entry.name)) for entry in found.modules),
        skipped={escaped(name): escaped(reason) for name, reason in found.skipped.items()},
    )
    return Report(data, f"{shown}\n{KERAS}" if kind == "keras" else str(shown), 0 if found.modules else NOTHING_DONE)


def _entries(parts: Mapping[str, Part], *, converted: bool) -> tuple[Entry, ...]:
    entries = []
    for name, part in parts.items():
        dense = sum(4 * each.inputs * each.outputs for each in maps_of(part).values())
        kind = f"{part.kind.family}({part.inputs} to {part.outputs})" if isinstance(part, Network) else "Linear"
        packed = PackedNetwork(part).nbytes if converted and isinstance(part, Network) else 0
        entries.append(Entry(name, kind, describe(part) if converted else None, converted, dense, packed, ()))
    return tuple(entries)
