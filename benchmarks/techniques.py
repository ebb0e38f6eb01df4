"""What each technique adds: the models that applications.py saved, built up one rewrite at a time, for speed alone.

python benchmarks/techniques.py FOLDER [NAME ...] --results RESULTS
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import peers
import suite
import torch
from headline import saved_runs
from report import heading, table
from torch import nn

import leanlstm
from leanlstm.compress import rewrite_part
from leanlstm.core import LinearMap, Recipe, maps_of, with_maps
from leanlstm.core.files import read_archive
from leanlstm.search.hosts.pytorch import TorchHost

STAGES = ("our kernels", "int8", "width and depth", "the other rewrites", "the whole model")


def gains(workload: Any, baseline: nn.Module, path: Path) -> list[float]:
    int8, narrow = Recipe(precision="int8"), {}
    for name, part in read_archive(path).parts.items():
        dense = {key: LinearMap.of(found.dense()) for key, found in maps_of(part).items()}
        narrow[name] = rewrite_part(with_maps(part, dense), int8)
    with TorchHost(baseline) as host:
        models = [baseline, host.finish(host.parts), leanlstm.accelerate(baseline, int8), host.finish(narrow)]
    models.append(leanlstm.load(path, like=baseline))
    calls = {str(stage): partial(model, workload.request()) for stage, model in enumerate(models)}
    calls["whole"] = partial(leanlstm.Model(models[-1], workload.request()), workload.request().numpy())
    with torch.inference_mode():
        before, *times = peers.race(calls, rounds=31, seconds=0.01).values()
    return [before / each for each in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    suite.add_arguments(parser)
    parser.add_argument("--results", type=Path, required=True, help="the --out of applications.py")
    args = parser.parse_args()
    workloads, names = suite.open_suite(parser, args)
    torch.set_num_threads(1)
    found = {name: gains(*workloads.load(name), min(saved_runs(args.results, name).values())) for name in names}
    found["geometric mean"] = [geometric_mean(column) for column in zip(*found.values(), strict=True)]
    rows = [[name, *(f"{gain:.1f}x" for gain in own)] for name, own in found.items()]
    print(heading(1), table(["against PyTorch", STAGES[0], *(f"and {each}" for each in STAGES[1:])], rows), sep="\n\n")


if __name__ == "__main__":
    main()
