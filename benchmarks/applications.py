"""Six applications through one and the same call of `optimize`. headline.py then times and tests what it saved.

    python benchmarks/applications.py FOLDER [NAME ...] --out RESULTS [--seeds 0 1 2] [--file onnx|keras]

Nothing here reads a test example, beyond the length of the one whose latency counts.
"""

import argparse
import random
import time
from itertools import islice, product
from pathlib import Path
from typing import Any

import in_keras
import suite
import torch
from torch import nn

import leanlstm
from leanlstm.search import Result

SAMPLE_BATCHES = 32


def search(
    workload: Any,
    model: nn.Module,
    minutes: float,
    techniques: list[str] | None,
    seed: int = 0,
    file: Path | None = None,
) -> tuple[Result, float]:
    """The result, and the seconds that it took. With a `file`, the model is written there, and searched as that."""
    random.seed(seed)
    samples = [x for x, _ in islice(workload.batches("train"), SAMPLE_BATCHES)]
    length = workload.request().shape[1]
    request = next(x[None] for x, _ in workload.splits["valid"] if len(x) == length)
    max_drop = suite.allowed_loss(workload, suite.validation_score(workload, model)) / 2
    source: Any = model
    if file is not None:
        source = suite.export(model, request, file) if file.suffix == ".onnx" else in_keras.save(model, file)
        samples, request = [x.numpy() for x in samples], request.numpy()

    def score(candidate: Any) -> float:
        return suite.validation_score(workload, candidate if file is None else suite.as_model(candidate))

    start = time.perf_counter()
    result = leanlstm.optimize(
        source,
        samples,
        request=request,
        train=suite.TrainingBatches(workload),
        loss=workload.loss,
        score=score,
        max_drop=max_drop,
        minutes=minutes,
        techniques=techniques,
        seed=seed,
    )
    return result, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    suite.add_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, help="the folder for each model and its plan")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--techniques", nargs="+", help="all by default")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--file", choices=["onnx", "keras"], help="search each model as such a file")
    args = parser.parse_args()
    workloads, names = suite.open_suite(parser, args)
    args.out.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)
    for seed, name in product(args.seeds, names):
        file = args.out / f"{name}.{args.file}" if args.file else None
        result, seconds = search(*workloads.load(name), args.minutes, args.techniques, seed, file)
        leanlstm.save(result.model, args.out / f"{name}-{seed}.safetensors")
        result.plan.save(args.out / f"{name}-{seed}.json")
        print(f"{name}, seed {seed}: {seconds:.0f} s of {60 * args.minutes:.0f}", result, "", sep="\n\n", flush=True)


if __name__ == "__main__":
    main()
