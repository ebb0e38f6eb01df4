"""Samples from files, fitted to the inputs of a model. The rules are in docs/command-line.md."""

import argparse
import csv
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from leanlstm.cli.common import CommandError, UsageError, whole_number
from leanlstm.cli.terminal import say
from leanlstm.core.arrays import Array
from leanlstm.core.text import escaped

if TYPE_CHECKING:
    from leanlstm.calls.sessions import Runnable

AUTO = ("auto", "")
SUFFIXES = (".npy", ".npz", ".csv", ".tsv")  # of the files that count in a folder
MOST_TO_TRAIN_ON = 200_000


def add_options(parser: argparse.ArgumentParser, *, required: bool) -> None:
    add = parser.add_argument
    add("--samples", type=Path, required=required, metavar="FILE", help="real inputs: .npy, .npz, CSV, or a folder")
    add("--array", action="append", metavar="[INPUT=]KEY", help="the array of an .npz to feed. May be repeated")
    explanation = "the columns of a CSV to feed, in the model's order: names, or numbers from 1 and ranges such as 2-9"
    add("--columns", type=_items, action="extend", metavar="A,B", help=explanation)
    add("--window", type=whole_number(1), metavar="STEPS", help="cut one long series into samples of this many steps")
    explanation = "an output that feeds an input in the next call; samples are then whole clips. May be repeated"
    explanation += ". For optimize, auto makes a model of whole sequences stream"
    add("--state", type=_pair, action="append", metavar="OUTPUT=INPUT", help=explanation)


def _items(text: str) -> list[str]:
    """A line of CSV, so that a name with a comma can be quoted."""
    items = [item.strip() for row in csv.reader(text.splitlines(True), skipinitialspace=True) for item in row]
    if not (items and all(items)):
        raise argparse.ArgumentTypeError(f"must be names or numbers with commas between them, not {text!r}")
    return items


def _pair(text: str) -> tuple[str, str]:
    output, _, name = text.partition("=")
    if not (output and name) and text != AUTO[0]:
        raise argparse.ArgumentTypeError(f"must be OUTPUT=INPUT or auto, not {text!r}")
    return output, name


def state_of(args: argparse.Namespace) -> dict[str, str] | None:
    if AUTO in (args.state or ()):
        raise UsageError("--state auto is for optimize, and goes with no other --state")
    if args.state and len(dict(args.state)) < len(set(args.state)):
        raise UsageError("--state pairs one output with two inputs")
    return dict(args.state) if args.state else None


def files_of(path: Path, option: str = "--samples") -> list[Path]:
    if not path.exists():
        raise CommandError(f"{option} {path} does not exist")
    if not path.is_dir():
        return [path]
    files = [each for each in path.iterdir() if each.suffix.lower() in SUFFIXES and not each.name.startswith(".")]
    if not files:
        raise CommandError(f"the folder {path} has no {', '.join(SUFFIXES)} file directly in it")
    return sorted(files)


def read(args: argparse.Namespace, session: "Runnable", *, train: bool = False) -> list[Any]:
    """A dict of feeds for each sample; with a state, a list of those. `session` has its LSTMs in the engine.

    With `train`, they are those of --train, in batches.
    """
    from leanlstm.cli.samples.batches import batches_of
    from leanlstm.cli.samples.columns import Columns
    from leanlstm.cli.samples.fitting import Fitter
    from leanlstm.cli.samples.sources import Source
    from leanlstm.search.samples import MOST_SAMPLES

    given, most = (args.train, MOST_TO_TRAIN_ON) if train else (args.samples, MOST_SAMPLES)
    fitter, files = Fitter(session, state_of(args)), files_of(given)
    needed, columns = list(fitter.feeder.inputs), Columns(args.columns or [])
    source = Source(fitter.inputs, needed, args.array or [], columns, args.window, given.is_dir())
    stacks = []
    for path in files:
        try:
            stacks.append(fitter.fit(source.arrays(path)))
        except ValueError as error:
            raise CommandError(f"{path}: {error}") from None
    columns.report()
    # A search would take only the first so many, which may all be alike.
    ends = np.cumsum([stack.samples for stack in stacks])
    if ends[-1] > most:
        warnings.warn(f"of {ends[-1]:,} samples, {most:,} are used, evenly spaced", stacklevel=1)
    places = np.linspace(0, ends[-1] - 1, min(ends[-1], most)).round().astype(int)
    owners = np.searchsorted(ends, places, side="right")
    clips = [stacks[at].clip(place - ends[at] + stacks[at].samples) for at, place in zip(owners, places, strict=True)]
    counted = f"clip(s); the first has {len(clips[0]):,} call(s) with" if args.state else "sample(s); the first has"
    say(f"leanlstm: read {len(clips):,} {counted} {shapes_of(clips[0][0])}")
    found = clips if args.state else [clip[0] for clip in clips]
    return batches_of(found, session, args.seed) if train else found


def shapes_of(feeds: Mapping[str, Array]) -> str:
    return escaped(", ".join(f"{name} {array.shape}" for name, array in feeds.items()))
