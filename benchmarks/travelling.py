"""The ten deployed models as one CPU optimised them, against their float32 on each instruction set that runs here.

    python benchmarks/travelling.py FOLDER --results RESULTS [NAME ...]

RESULTS is what deployed_models.py wrote with --out.
"""

import argparse
import os
from pathlib import Path
from typing import Any
from unittest import mock

from deployed_models import ABOUT, FIRST_TEN, open_cases, run_clip
from peers import race
from report import heading, table

import leanlstm
from leanlstm.runtime import instruction_sets


def gain(case: Any, path: Path, name: str) -> float:
    with mock.patch.dict(os.environ, LEANLSTM_ISA=name):
        models = leanlstm.Model(case.path, state=case.state or None), leanlstm.load(path)
    calls = {at: lambda own=each: [run_clip(own, clip) for clip in case.test[:4]] for at, each in enumerate(models)}
    plain, optimised = race(calls, rounds=9, seconds=0.04).values()
    return plain / optimised


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="all by default")
    parser.add_argument("--results", type=Path, required=True)
    args = parser.parse_intermixed_args()
    cases, rows = open_cases(parser, args.folder), []
    sets = [name for name, each in instruction_sets().items() if each.supported and not each.emulated]
    for name in args.names or FIRST_TEN:
        case, path = cases.CASES[name](), args.results / f"{name}.safetensors"
        rows.append([ABOUT[name][0], *(f"{gain(case, path, each):.2f}x" for each in sets)])
    print(table(["model", *sets], rows), heading(1), sep="\n\n")


if __name__ == "__main__":
    main()
