"""`fit(grow_prune=)` from scratch, on AN4 (speech) and Penn Treebank (language), beside the dense baselines.

    python benchmarks/grow_prune.py FOLDER [NAME ...] --out RESULTS [--cell lstm] [--device cuda]

It trains the models that RESULTS lacks, which takes hours, and then tests and times all that are there.
"""

import argparse
import copy
import random
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import peers
import suite
import torch
from report import heading, microseconds, table
from scratch import fit_as_baseline
from torch import nn

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.core import maps_of

CELLS = ("lstm", "h-lstm")
GATES_RATE, GATES_DECAY = 2e-3, 0.05
HUGE = 1e3  # beside any gradient. With such an epsilon and no momentum, Adam is plain SGD


class Setting(NamedTuple):
    """The goal is so many times `fewer` weights than the baseline has.

    A layer of more `units` than the baseline's projects them to as many, so that the rest of the model stays.
    """

    layers: int
    epochs: int
    fewer: int
    gate_hidden: int | None = None
    units: int | None = None
    dropout: float = 0.0


SETTINGS = {
    "speech": {"lstm": Setting(2, 120, 20, dropout=0.3), "h-lstm": Setting(1, 120, 20, gate_hidden=96, dropout=0.2)},
    "language": {"lstm": Setting(1, 24, 10, units=400), "h-lstm": Setting(1, 24, 5, gate_hidden=96, units=400)},
}


def build(workload: Any, setting: Setting) -> nn.Module:
    model = workload.build()
    old = model.lstm
    options = {"batch_first": True, "bidirectional": old.bidirectional, "gate_hidden": setting.gate_hidden}
    options |= {"dropout": setting.dropout, "proj_size": old.hidden_size if setting.units else 0}
    model.lstm = leanlstm.nn.LSTM(old.input_size, setting.units or old.hidden_size, setting.layers, **options)
    return model


def parameters(layer: nn.Module) -> int:
    return sum(weight.numel() for weight in layer.parameters() if weight.ndim == 2)


def weights(engine: Engine) -> int:
    """Those that it stores, with the zeros that pad its blocks."""
    return sum(factor.weights for found in maps_of(engine.network).values() for factor in found.factors)


def adam_for_the_layer(model: nn.Module, rate: float, copies: list[nn.Parameter]) -> torch.optim.Optimizer:
    """An H-LSTM learns slowly under SGD, and an embedding of words under Adam. So the rest keeps to SGD at `rate`."""
    inside = {each for (name, _), each in zip(model.named_parameters(), copies, strict=True) if "lstm" in name}
    layer, rest = ([each for each in copies if (each in inside) == wanted] for wanted in (True, False))
    plain = {"params": rest, "lr": rate * HUGE, "eps": HUGE, "betas": (0.0, 0.0), "weight_decay": 0.0}
    return torch.optim.AdamW([{"params": layer}, plain], GATES_RATE, weight_decay=GATES_DECAY, fused=True)


def train(workload: Any, setting: Setting, budget: int, device: str) -> nn.Module:
    random.seed(0)
    torch.manual_seed(0)
    model, there = build(workload, setting).to(device), copy.copy(workload)
    there.splits = {split: [(x.to(device), y.to(device)) for x, y in rows] for split, rows in workload.splits.items()}
    options = {"epochs": setting.epochs, "grow_prune": budget / parameters(model.lstm)}
    if setting.gate_hidden and isinstance(workload.optimizer(model), torch.optim.SGD):
        options["optimizer"] = partial(adam_for_the_layer, model, workload.learning_rate)
    return fit_as_baseline(there, model, **options).cpu()


def compare(name: str, workload: Any, models: dict[str, nn.Module], split: str) -> list[list[str]]:
    """The first of `models` is the baseline. Times are of the recurrent layers alone, in int8, as are our figures."""
    int8 = Recipe(precision="int8")
    engines = {key: Engine(model.lstm, int8) for key, model in models.items()}
    with torch.no_grad():
        x = models["baseline"].embed(workload.request()).transpose(0, 1).numpy()
    times = peers.race({key: partial(engine.run, x) for key, engine in engines.items()}, rounds=9)
    dense, rows = workload.score(models["baseline"], split), []
    for key, model in models.items():
        figure = dense if key == "baseline" else workload.score(leanlstm.accelerate(model, int8, include="lstm"), split)
        within = "yes" if suite.share_of_limit(workload, dense, figure) <= 1 else "no"
        layers = engines[key].network.layers
        size = [f"{len(layers)} x {layers[0][0].hidden}", f"{weights(engines[key]):,}"]
        size.append(f"{weights(engines['baseline']) / weights(engines[key]):.1f}x")
        speed = [microseconds(times[key]), f"{times['baseline'] / times[key]:.1f}x"]
        epochs = workload.epochs if key == "baseline" else SETTINGS[name][key].epochs
        rows.append([name, key, str(epochs), *size, *speed, f"{workload.metric} {figure:.4g}", within])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    suite.add_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the trained models")
    parser.add_argument("--cell", choices=CELLS, help="both by default")
    parser.add_argument("--fewer", type=int, help="times fewer weights; by default each setting's own")
    parser.add_argument("--device", default="cpu", help="where to train")
    parser.add_argument("--split", choices=["valid", "test"], default="test", help="use valid while changing fit")
    args = parser.parse_args()
    workloads, names = suite.open_suite(parser, args)
    args.out.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    rows = []
    for name in [name for name in names if name in SETTINGS]:
        workload, baseline = workloads.load(name)
        models = {"baseline": baseline}
        for cell in [args.cell] if args.cell else CELLS:
            path, setting = args.out / f"{name}-{cell}.safetensors", SETTINGS[name][cell]
            if not path.exists():
                budget = parameters(baseline.lstm) // (args.fewer or setting.fewer)
                leanlstm.save(train(workload, setting, budget, args.device), path)
            models[cell] = leanlstm.load(path, like=build(workload, setting))
        rows += compare(name, workload, models, args.split)
    header = ["workload", "cell", "epochs", "size", "weights", "fewer", "µs in int8", "faster", "quality", "no loss"]
    print(heading(1), f"On the {args.split} split:", table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
