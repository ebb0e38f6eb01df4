"""Times leanlstm beside PyTorch, ONNX Runtime and OpenVINO on the nine standard shapes, and prints Markdown.

    python benchmarks/shapes.py [--cell gru] [--threads N] [--only SHAPE ...] [--json FILE]

All runtimes take turns in one race per shape. Compare figures only within one run.
"""

import argparse
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from peers import CELLS, Call, make_case, peers, race, relative_error
from report import heading, microseconds, table

from leanlstm import Engine, Recipe, State
from leanlstm.core import PRECISIONS
from leanlstm.machine import Machine, probe, roofline_seconds
from leanlstm.machine.shapes import SHAPES, Shape

ALONE = "{} on one thread"


@dataclass(frozen=True)
class Outcome:
    """One shape's seconds per call and relative error against PyTorch. leanlstm's go by the name of the precision."""

    peers: list[str]
    seconds: dict[str, float]
    errors: dict[str, float]
    roofline_seconds: dict[str, float]

    def speedup(self, precision: str) -> float:
        """Floats are held against the fastest float32 peer, and integers against the fastest of any precision."""
        rivals = [peer for peer in self.peers if precision.startswith("int") or not peer.endswith("-int8")]
        return min(self.seconds[peer] for peer in rivals) / self.seconds[precision]

    def share_of_limit(self, precision: str) -> float:
        return self.roofline_seconds[precision] / self.seconds[precision]

    def gain_from_threads(self, precision: str) -> float:
        return self.seconds[ALONE.format(precision)] / self.seconds[precision]


def in_leanlstm(engine: Engine, x: np.ndarray) -> Call:
    """The state goes in and comes out, as it does for the peers."""
    state = State.of(*(np.zeros(shape, np.float32) for shape in engine.network.state_shapes(x.shape[1])))
    return lambda: engine.run(x, state)[0]


def measure(shape: Shape, machine: Machine, cell: str) -> Outcome:
    lstm, x = make_case(shape, cell=cell)
    calls = peers(lstm, shape, x, machine.threads)
    names, limits = list(calls), {}
    for precision in PRECISIONS:
        engine = Engine(lstm, Recipe(precision=precision), threads=machine.threads)
        calls[precision] = in_leanlstm(engine, x)
        limits[precision] = roofline_seconds(machine, engine.network, shape.steps, shape.batch)
        if machine.threads > 1:
            calls[ALONE.format(precision)] = in_leanlstm(Engine(engine.network), x)
    expected = calls["torch"]()
    errors = {name: relative_error(call(), expected) for name, call in calls.items()}
    return Outcome(names, race(calls), errors, limits)


def times_table(outcomes: dict[str, Outcome]) -> str:
    names = list(dict.fromkeys(name for outcome in outcomes.values() for name in outcome.peers)) + list(PRECISIONS)
    rows = [
        [shape, *(microseconds(outcome.seconds[name]) if name in outcome.seconds else "" for name in names)]
        for shape, outcome in outcomes.items()
    ]
    return table(["shape", *(f"leanlstm {name}" if name in PRECISIONS else name for name in names)], rows)


def ratios_table(outcomes: dict[str, Outcome], threads: int) -> str:
    kinds = [("{} / best peer", Outcome.speedup, "{:.2f}x"), ("{}: share of limit", Outcome.share_of_limit, "{:.0%}")]
    if threads > 1:
        kinds.append(("{} / one thread", Outcome.gain_from_threads, "{:.2f}x"))
    columns = {}
    for title, ratio, style in kinds:
        for precision in PRECISIONS:
            values = [ratio(outcome, precision) for outcome in outcomes.values()]
            columns[title.format(precision)] = [style.format(v) for v in (*values, geometric_mean(values), min(values))]
    labels = [*outcomes, "**geometric mean**", "**lowest**"]
    return table(["shape", *columns], map(list, zip(labels, *columns.values(), strict=True)))


def errors_table(outcomes: dict[str, Outcome]) -> str:
    rival = next((peer for peer in next(iter(outcomes.values())).peers if peer.endswith("-int8")), "int8")
    names = list(dict.fromkeys([*PRECISIONS, rival]))
    ratios = [outcome.errors["int8"] / outcome.errors[rival] for outcome in outcomes.values()]
    rows = [
        [shape, *(f"{outcome.errors[name]:.1e}" for name in names), f"{ratio:.2f}x"]
        for (shape, outcome), ratio in zip(outcomes.items(), ratios, strict=True)
    ]
    means = [geometric_mean(max(outcome.errors[name], 1e-30) for outcome in outcomes.values()) for name in names]
    rows.append(["**geometric mean**", *(f"{mean:.1e}" for mean in means), f"{geometric_mean(ratios):.2f}x"])
    return table(["shape", *names, f"int8 / {rival}"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cell", choices=CELLS, default="lstm")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES), metavar="SHAPE")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    args = parser.parse_args()
    if args.threads < 1:
        parser.error("--threads must be at least 1")

    machine = probe(args.threads, refresh=True)
    outcomes = {}
    for name in args.only:
        print(f"timing {name}", file=sys.stderr)
        outcomes[name] = measure(SHAPES[name], machine, args.cell)

    print(heading(args.threads), "Microseconds per call:", times_table(outcomes), sep="\n\n", end="\n\n")
    print("Speed against the fastest float32 peer (for int8, the fastest of any precision), and against the roofline:")
    print("", ratios_table(outcomes, args.threads), "", sep="\n")
    print("Relative error against PyTorch:", errors_table(outcomes), sep="\n\n")
    if args.json:
        figures = {"machine": asdict(machine), "shapes": {name: asdict(found) for name, found in outcomes.items()}}
        args.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
