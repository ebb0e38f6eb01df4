"""The promise itself: is what `optimize` returns within its budget on inputs that it never saw?

    python benchmarks/promise.py [MODEL ...]

Each of twelve models is searched with 3, 10 and 36 samples, drawn anew for each seed. The error on fresh inputs is
computed here, and not by the library: relative L2 for floats, with masks and offsets taken off, and the share that
changed for ids, at the worst output. Only a Python warning counts as a warning; a note does not.
"""

import argparse
import copy
import statistics
import sys
import warnings
from functools import partial
from typing import NamedTuple

import torch
from peers import race
from promise_models import CASES, Case
from report import heading, table
from torch import Tensor, nn

import leanlstm

COUNTS = (3, 10, 36)
FRESH = 400
MAX_ERROR = 0.02


class Outcome(NamedTuple):
    model: str
    samples: int
    budgets: float  # the error on fresh inputs, over max_error
    warned: bool
    speed_up: float


@torch.no_grad()
def outputs(case: Case, model: nn.Module, inputs: list[Tensor]) -> list[Tensor]:
    model = copy.deepcopy(model)  # one that remembers starts afresh, and then runs the inputs as a stream
    return [
        torch.cat([piece.flatten() for piece in pieces])
        for pieces in zip(*(case.judged(model(x)) for x in inputs), strict=True)
    ]


def error(found: Tensor, expected: Tensor) -> float:
    if expected.is_floating_point():
        return float((found - expected).norm() / expected.norm())
    return float((found != expected).float().mean())


def search(name: str, case: Case, count: int, seed: int, minutes: float) -> Outcome:
    torch.manual_seed(1000 * count + seed)
    samples, fresh = case.draw(count), case.draw(FRESH)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = leanlstm.optimize(case.model, samples, max_error=MAX_ERROR, minutes=minutes, seed=seed)
    worst = max(map(error, outputs(case, result.model, fresh), outputs(case, case.model, fresh)))
    with torch.no_grad():
        models = {"before": case.model, "after": result.model}
        seconds = race({key: partial(copy.deepcopy(each), fresh[0]) for key, each in models.items()}, 3, 0.02)
    warned = any(str(each.message).startswith("leanlstm") for each in caught)
    return Outcome(name, count, worst / MAX_ERROR, warned, seconds["before"] / seconds["after"])


def summary(label: str, outcomes: list[Outcome]) -> list[str]:
    silent = [each.budgets for each in outcomes if not each.warned]
    return [
        label,
        str(len(outcomes)),
        str(sum(each.budgets <= 1 for each in outcomes)),
        str(sum(each.warned for each in outcomes)),
        str(sum(budgets > 1 for budgets in silent)),
        f"{max(silent):.2f}" if silent else "-",
        f"{statistics.geometric_mean(each.speed_up for each in outcomes):.1f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(CASES)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=0.1)
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # or PyTorch's side of the race is slowed for no good reason
    outcomes, names = [], args.models or list(CASES)
    for name in names:
        torch.manual_seed(0)
        case = CASES[name][1]()
        for count in COUNTS:
            for seed in args.seeds:
                outcomes.append(search(name, case, count, seed, args.minutes))
                print(outcomes[-1], file=sys.stderr)
    rows = [summary(f"{name}: {CASES[name][0]}", [each for each in outcomes if each.model == name]) for name in names]
    rows += [summary(f"{count} samples", [each for each in outcomes if each.samples == count]) for count in COUNTS]
    header = ["", "searches", "within budget", "warned", "over in silence", "worst in silence, budgets", "speed-up"]
    print(heading(1), table(header, [*rows, summary("all", outcomes)]), sep="\n\n")


if __name__ == "__main__":
    main()
