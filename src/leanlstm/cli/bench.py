"""`leanlstm bench`."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from leanlstm.api import Engine
from leanlstm.cli import bench_model, samples
from leanlstm.cli.common import CommandError, Report, UsageError, add_threads_option, has_torch
from leanlstm.core import PRECISIONS, Network, Recipe
from leanlstm.core.arrays import Array
from leanlstm.core.text import columns
from leanlstm.machine import probe, race, roofline_seconds
from leanlstm.machine.shapes import SHAPES, Shape

SUMMARY = "time each precision on a model beside ONNX Runtime, or on shapes beside PyTorch if it is installed"

SIZES = "INPUTS,HIDDEN,LAYERS,STEPS,BATCH[,bidirectional]"
SECONDS_PER_SHAPE = 1.0
COPIES = 6  # of the float32 weights, and of a sequence, that the contestants hold between them


def configure(parser: argparse.ArgumentParser) -> None:
    explanation = f"one of {', '.join(SHAPES)}; or {SIZES}. May be repeated (default: all nine)"
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("model", type=Path, nargs="?", metavar="MODEL", help="an ONNX, Keras or saved leanlstm file")
    subject.add_argument("--shape", type=named_shape, action="append", help=explanation)
    samples.add_options(parser, required=False)
    add_threads_option(parser)
    parser.set_defaults(run=run)


def named_shape(text: str) -> tuple[str, Shape]:
    if text in SHAPES:
        return text, SHAPES[text]
    sizes = [size.strip() for size in text.removesuffix(",bidirectional").split(",")]
    if len(sizes) != 5 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is neither one of {', '.join(SHAPES)} nor {SIZES}, each at least 1")
    inputs, hidden, layers, steps, batch = map(int, sizes)
    return text, Shape(inputs, hidden, layers, steps, batch, text.endswith(",bidirectional"))


def run(args: argparse.Namespace) -> Report:
    if args.samples is None and (args.array or args.window or args.columns):
        raise UsageError("--array, --columns and --window say how to read --samples, which is missing")
    if args.model is not None:
        return bench_model.run(args)
    if args.samples or args.state:
        raise UsageError("--samples and --state need a MODEL")
    shapes: dict[str, Shape] = dict(args.shape or SHAPES)
    for name, shape in shapes.items():
        check_memory(name, shape)
    machine = probe(args.threads)
    results = {}
    for name, shape in shapes.items():
        print(f"timing {name}", file=sys.stderr)
        rng = np.random.default_rng(0)
        network, x = shape.random_network(rng), rng.standard_normal((shape.steps, shape.batch, shape.inputs), "f4")
        engines = {key: Engine(network, Recipe(precision=key), threads=args.threads) for key in PRECISIONS}
        calls: dict[str, Callable[[], object]] = {key: partial(engine.run, x) for key, engine in engines.items()}
        if has_torch():
            calls["torch"] = in_torch(shape, x, args.threads)
        seconds = race(calls, seconds=SECONDS_PER_SHAPE)
        networks: dict[str, Network] = {key: engine.network for key, engine in engines.items()}
        limits = {key: roofline_seconds(machine, found, shape.steps, shape.batch) for key, found in networks.items()}
        results[name] = {"shape": asdict(shape), "seconds": seconds, "roofline_seconds": limits}
    title = f"{machine.cpu}, {machine.instruction_set}, {args.threads} thread(s)"
    return Report({"machine": asdict(machine), "shapes": results}, f"{title}\n\n{table(results)}")


def check_memory(name: str, shape: Shape) -> None:
    """Linux grants what it cannot supply and kills the process later, so a mistyped size is caught here."""
    if not hasattr(os, "sysconf"):
        return
    sequence = shape.steps * shape.batch * (shape.inputs + shape.hidden * shape.directions)
    needed, present = COPIES * 4 * (shape.weights + sequence), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise CommandError(f"{name} needs about {needed >> 20:,} MiB of memory; this machine has {present >> 20:,}")


def in_torch(shape: Shape, x: Array, threads: int) -> Callable[[], object]:
    """The same shape in PyTorch, with weights of its own: their values do not change its time."""
    import torch

    torch.set_num_threads(threads)
    lstm = torch.nn.LSTM(shape.inputs, shape.hidden, shape.layers, bidirectional=shape.bidirectional).eval()
    tensor = torch.from_numpy(x)

    def call() -> object:
        with torch.inference_mode():
            return lstm(tensor)

    return call


def table(results: dict[str, dict[str, Any]]) -> str:
    beside_torch = has_torch()
    rows = [["shape", *(["PyTorch"] if beside_torch else []), *PRECISIONS]]
    for name, result in results.items():
        seconds = result["seconds"]
        cells = [f"{seconds[precision] * 1e6:,.1f}" for precision in PRECISIONS]
        if beside_torch:
            gains = [f"({seconds['torch'] / seconds[precision]:.1f}x)" for precision in PRECISIONS]
            cells = [f"{seconds['torch'] * 1e6:,.1f}", *map("{} {:>8}".format, cells, gains)]
        rows.append([name, *cells])
    note = ", and speed against PyTorch's float32." if beside_torch else ". Install torch to see PyTorch's beside them."
    return f"{columns(rows)}\n\nMicroseconds per call{note}"
