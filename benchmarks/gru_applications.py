"""Applications with a GRU in place of their LSTM: trained by the same recipe, and given to the same call of `optimize`.

python benchmarks/gru_applications.py FOLDER vision forecast --out RESULTS            # trains and searches
python benchmarks/gru_applications.py FOLDER vision forecast --out RESULTS --measure  # tests and times the results
"""

import argparse
import copy
import logging
import random
from pathlib import Path
from typing import Any

import suite
import torch
from applications import search
from headline import every_run, measure
from report import heading
from safetensors.torch import load_model, save_model
from torch import nn

import leanlstm


def with_gru(workload: Any) -> nn.Module:
    model = workload.build()
    options = {name: getattr(model.lstm, name) for name in ("num_layers", "batch_first", "dropout", "bidirectional")}
    model.lstm = nn.GRU(model.lstm.input_size, model.lstm.hidden_size, **options)
    return model.eval()


def trained(workload: Any) -> nn.Module:
    """A stock model, from the epoch with the best validation score. Our kernels only make the training sooner."""
    random.seed(0)
    torch.manual_seed(0)
    model = leanlstm.nn.convert(with_gru(workload))
    optimizer, steps = workload.optimizer(model), workload.epochs * sum(1 for _ in workload.batches("train"))
    adam = isinstance(optimizer, torch.optim.AdamW)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, workload.learning_rate, steps, pct_start=0.15, cycle_momentum=adam
    )
    epochs = []
    for _ in range(workload.epochs):
        model.train()
        for x, y in workload.batches("train"):
            optimizer.zero_grad()
            workload.loss(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), workload.clip)
            optimizer.step()
            schedule.step()
        epochs.append((suite.validation_score(workload, model.eval()), copy.deepcopy(model)))
    return leanlstm.restore(max(reversed(epochs), key=lambda each: each[0])[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    suite.add_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, help="the folder for each baseline, result and plan")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--measure", action="store_true")
    args = parser.parse_args()
    workloads, names = suite.open_suite(parser, args)
    args.out.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # ONNX Runtime's quantiser repeats its advice for every model
    outcomes = []
    for name in names:
        workload, path = workloads.WORKLOADS[name](), args.out / f"{name}-baseline.safetensors"
        if not path.exists():
            save_model(trained(workload), str(path))
        load_model(baseline := with_gru(workload), path)
        if args.measure:
            outcomes += measure(name, workload, baseline, args.out, "test")
            continue
        result, seconds = search(workload, baseline, args.minutes, None)
        leanlstm.save(result.model, args.out / f"{name}-0.safetensors")
        result.plan.save(args.out / f"{name}-0.json")
        print(f"{name}: {seconds:.0f} s of {60 * args.minutes:.0f}", result, "", sep="\n\n", flush=True)
    if outcomes:
        print(heading(1), every_run(outcomes), sep="\n\n")


if __name__ == "__main__":
    main()
