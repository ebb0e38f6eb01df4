"""A forward and a backward pass in each `memory` setting, beside PyTorch's layer and torch.utils.checkpoint.

    python benchmarks/training.py [--cell gru] [--threads 2] [--grid | --packed | --lengths | --traffic | --write]

Each figure comes from a fresh process: the best of three times, and the rise in peak resident size after a tiny call.
With --grid, the layers take turns in one process, on shapes from the smallest to the widest.
With --write, the table replaces that of the docs, and its means those of the README.
"""

import argparse
import json
import math
import resource
import subprocess
import sys
import time
from functools import partial
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

import peers
import torch
from report import heading, joules, table, write_into
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import leanlstm
from leanlstm.runtime.training import chunk_steps

CONTESTANTS = ("torch", "checkpoint", "full", "compact", "recompute")


class Shape(NamedTuple):
    inputs: int
    hidden: int
    layers: int
    steps: int
    batch: int
    cell: str = "LSTM"


SHAPES = (Shape(128, 256, 2, 1000, 32), Shape(512, 512, 3, 200, 32), Shape(32, 64, 2, 4000, 32))
GRID = (
    *(Shape(16, 32, 1, 50, 1), Shape(8, 32, 1, 4000, 1), Shape(32, 32, 2, 100, 64), Shape(32, 64, 2, 50, 16)),
    *(Shape(32, 64, 2, 4000, 8), Shape(64, 128, 1, 100, 8), Shape(64, 128, 2, 500, 1), Shape(40, 128, 2, 1000, 16)),
    *(Shape(128, 256, 1, 50, 64), Shape(128, 256, 2, 200, 4), Shape(80, 256, 1, 1000, 16), Shape(100, 300, 2, 70, 20)),
    *(Shape(256, 512, 1, 100, 1), Shape(512, 512, 2, 50, 32)),
)


def in_checkpoints(lstm: nn.RNNBase, x: Tensor) -> tuple[Tensor, Any]:
    state, outputs = None, []
    for piece in x.split(math.isqrt(len(x))):
        y, state = checkpoint(lstm, piece, state, use_reentrant=False)
        outputs.append(y)
    return torch.cat(outputs), state


def build(shape: Shape, name: str) -> tuple[nn.RNNBase, Any, Tensor, Tensor]:
    torch.manual_seed(0)
    ours, stock = (getattr(package, shape.cell) for package in (leanlstm.nn, nn))
    layer = ours(*shape[:3], memory=name) if name in CONTESTANTS[2:] else stock(*shape[:3])
    x, g = (torch.randn(shape.steps, shape.batch, width) for width in shape[:2])
    return layer, partial(in_checkpoints, layer) if name == "checkpoint" else layer, x, g


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(shape: Shape, name: str) -> dict[str, float]:
    layer, call, x, g = build(shape, name)
    call(x[:2, :1])[0].backward(g[:2, :1])
    before, runs = peak_bytes(), []
    for _ in range(3):
        layer.zero_grad()
        start = time.perf_counter(), time.process_time(), joules()
        call(x)[0].backward(g)
        runs.append((time.perf_counter() - start[0], time.process_time() - start[1], joules() - start[2]))
    return dict(zip(("seconds", "cpu", "joules", "bytes"), (*min(runs), peak_bytes() - before), strict=True))


def in_fresh_process(shape: Shape, name: str, threads: int) -> dict[str, float]:
    command = [sys.executable, __file__, "--threads", str(threads), "--one", json.dumps([shape, name])]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def inspect(shape: Shape, name: str) -> tuple[Tensor, list[float]]:
    """The gradients, and the bytes moved for weights, activations and intermediates.

    Those are counted, not measured: each tensor that autograd saves is written once and read once, and a pass reads
    the recurrent weights every step, and the input weights every chunk. PyTorch's chunk is taken to be the whole call.
    """
    layer, call, x, g = build(shape, name)
    weights = {each.data_ptr() for each in layer.parameters()}
    saved = 0

    def count(tensor: Tensor) -> Tensor:
        nonlocal saved
        saved += 0 if tensor.data_ptr() in weights else tensor.nbytes
        return tensor

    # A checkpoint hides its spans' tensors from outer hooks. They are those of the plain layer.
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        (layer if name == "checkpoint" else call)(x)[0].backward(g)
    forwards = 2 if name in ("checkpoint", "recompute") else 1
    chunks = {"torch": 1, "checkpoint": math.isqrt(shape.steps)}.get(name) or shape.steps / chunk_steps(shape.batch)
    inputs, recurrent = (sum(w.nbytes for key, w in layer.named_parameters() if kind in key) for kind in ("_ih", "_hh"))
    for_weights = (forwards + 1) * (chunks * inputs + shape.steps * recurrent) + 2 * chunks * (inputs + recurrent)
    sequences = x.nbytes + (2 * shape.layers - 1) * g.nbytes  # each layer's input and output
    moved = [for_weights, (forwards + 2) * sequences, 2 * (saved - sequences)]
    if name == "recompute":  # autograd sees x and the spans' states; their tapes, which are full's, stay in the kernels
        moved[2] = 2 * (saved - x.nbytes) + inspect(shape, "full")[1][2]
    return torch.cat([each.grad.flatten() for each in layer.parameters()]).double(), moved


def compare(shapes: list[Shape], threads: int, *, write: bool) -> str:
    rows, gains = [], {name: [] for name in CONTESTANTS}
    for shape in shapes:
        found = {name: in_fresh_process(shape, name, threads) for name in CONTESTANTS}
        for name, own in found.items():
            gains[name].append((1 - own["bytes"] / found["torch"]["bytes"], found["torch"]["seconds"] / own["seconds"]))
            figures = [f"{own['bytes'] / 1e6:.0f}", f"{gains[name][-1][0]:.0%}", f"{own['seconds']:.2f}"]
            figures += [f"{gains[name][-1][1]:.2f}x", f"{own['cpu']:.2f}", f"{own['joules']:.0f}".replace("nan", "-")]
            rows.append([", ".join(map(str, shape[:5])), name, *figures])
    means = {name: list(map(fmean, zip(*gains[name], strict=True))) for name in CONTESTANTS[1:]}
    for name, (less, faster) in means.items():
        rows.append(["mean", name, "", f"**{less:.0%}**", "", f"**{faster:.2f}x**", "", ""])
    text = table(["shape", "layer", "MB", "less", "seconds", "faster", "CPU seconds", "joules"], rows)
    if write:
        write_into("docs/benchmarks/training.md", "memory", f"{text}\n\n{heading(threads)}.")
        less, faster = means["recompute"]
        claim = f"On long sequences that takes [{less:.0%} less memory](docs/benchmarks/training.md)"
        write_into("README.md", "memory", f"{claim} than `torch.nn.LSTM`, at {faster:.1f} times its speed.")
    return text


def grid(shapes: list[Shape]) -> str:
    def step(layer: nn.RNNBase, call: Any, x: Tensor, g: Tensor) -> None:
        layer.zero_grad()
        call(x)[0].backward(g)

    names, rows, gains = ("full", "recompute"), [], []
    for shape in shapes:
        times = peers.race({name: partial(step, *build(shape, name)) for name in ("torch", *names)})
        gains.append([times["torch"] / times[name] for name in names])
        rows.append([", ".join(map(str, shape[:5])), f"{times['torch'] * 1e3:.1f}", *(f"{g:.2f}x" for g in gains[-1])])
    for label, summary in {"geometric mean": geometric_mean, "lowest": min}.items():
        rows.append([label, "", *(f"**{summary(column):.2f}x**" for column in zip(*gains, strict=True))])
    return table(["shape", "torch, ms", *names], rows)


def packed(shapes: list[Shape]) -> str:
    """The lengths lie between half of the steps and all of them."""

    def step(layer: nn.RNNBase, x: PackedSequence, g: Tensor) -> None:
        layer.zero_grad()
        layer(x)[0].data.backward(g)

    rows, gains = [], []
    for shape in shapes:
        built = {name: build(shape, name) for name in ("torch", "full")}
        lengths = torch.linspace(shape.steps, shape.steps // 2, shape.batch).long()
        x, g = (pack_padded_sequence(each, lengths) for each in built["torch"][2:])
        times = peers.race({name: partial(step, each[0], x, g.data) for name, each in built.items()}, rounds=3)
        gains.append(times["torch"] / times["full"])
        rows.append([", ".join(map(str, shape[:5])), f"{times['torch'] * 1e3:,.0f}", f"{gains[-1]:.1f}x"])
    return table(["shape", "torch, ms", "full"], [*rows, ["geometric mean", "", f"**{geometric_mean(gains):.1f}x**"]])


def traffic(shapes: list[Shape]) -> str:
    rows = []
    for shape in shapes:
        found = {name: inspect(shape, name) for name in CONTESTANTS}
        expected = found["torch"][0]
        for name, (gradient, moved) in found.items():
            error = f"{(gradient - expected).norm() / expected.norm():.1e}"
            cosine = f"{torch.cosine_similarity(gradient, expected, 0):.6f}"
            rows.append(
                [", ".join(map(str, shape[:5])), name, *(f"{each / 1e6:,.0f}" for each in moved), error, cosine]
            )
    return table(["shape", "layer", "weights, MB", "activations", "intermediates", "gradient error", "cosine"], rows)


def lengths(shapes: list[Shape], threads: int) -> str:
    rows, short = [], shapes[2]._replace(steps=2000)
    for name in CONTESTANTS[2:]:
        one, ten = (in_fresh_process(short._replace(steps=steps), name, threads) for steps in (2000, 20_000))
        rows.append([name, *(f"{ten[key] / one[key]:.1f}x" for key in ("seconds", "bytes"))])
    return table(["ten times the steps", "time", "memory"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cell", choices=["lstm", "gru"], default="lstm")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--grid", action="store_true", help="time many shapes")
    parser.add_argument("--packed", action="store_true", help="time packed sequences of unequal lengths")
    parser.add_argument("--lengths", action="store_true", help="compare 20,000 steps with 2,000")
    parser.add_argument("--traffic", action="store_true", help="count the bytes moved, and check the gradients")
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write and (
        args.cell != "lstm" or args.threads != 1 or args.grid or args.packed or args.lengths or args.traffic
    ):
        parser.error("--write takes no other option")
    torch.set_num_threads(args.threads)
    if args.one:
        print(json.dumps(measure(Shape(*args.one[0]), args.one[1])))
        return
    shapes = [shape._replace(cell=args.cell.upper()) for shape in (GRID if args.grid else SHAPES)]
    if args.grid or args.traffic:
        found = (grid if args.grid else traffic)(shapes)
    elif args.packed:
        found = packed(
            [shape._replace(cell=args.cell.upper()) for shape in GRID if shape.batch > 1 and shape.steps <= 200]
        )
    elif args.lengths:
        found = lengths(shapes, args.threads)
    else:
        found = compare(shapes, args.threads, write=args.write)
    print(heading(args.threads), found, sep="\n\n")


if __name__ == "__main__":
    main()
