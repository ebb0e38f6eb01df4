"""`fit(grow_prune=)` from scratch, on AN4 (speech) and Penn Treebank (language), beside the dense baselines.

    python benchmarks/grow_prune.py FOLDER [NAME ...] --out RESULTS [--cell lstm]

It trains the models that RESULTS lacks, which takes hours, and then tests and times all that are there.
"""

import argparse
import random
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import peers
import suite
import torch
from report import heading, microseconds, table
from torch import nn

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.core import maps_of

CELLS = ("lstm", "h-lstm")


class Setting(NamedTuple):
    """`fewer` is the goal, against the baseline's weights. The LSTM gets `layers` of its width, the H-LSTM one."""

    fewer: int
    layers: int
    epochs: int
    gate_hidden: int


SETTINGS = {"speech": Setting(15, 2, 120, 96), "language": Setting(4, 1, 11, 128)}


def build(workload: Any, setting: Setting, cell: str) -> nn.Module:
    model = workload.build()
    old, deep = model.lstm, cell == "h-lstm"
    options = {"batch_first": True, "bidirectional": old.bidirectional}
    options["dropout"] = 0.2 if deep else old.dropout * (setting.layers > 1)
    gate_hidden = setting.gate_hidden if deep else None
    model.lstm = leanlstm.nn.LSTM(
        old.input_size, old.hidden_size, 1 if deep else setting.layers, gate_hidden=gate_hidden, **options
    )
    return model


def parameters(layer: nn.Module) -> int:
    return sum(weight.numel() for weight in layer.parameters() if weight.ndim == 2)


def weights(engine: Engine) -> int:
    """Those that it stores, with the zeros that pad its blocks."""
    return sum(factor.weights for found in maps_of(engine.network).values() for factor in found.factors)


def train(workload: Any, setting: Setting, cell: str, budget: int) -> nn.Module:
    """With the baseline's own optimiser, peak rate and clipping."""

    def optimizer(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
        made = workload.optimizer(nn.ParameterList(parameters))
        made.param_groups[0]["lr"] = workload.learning_rate
        return made

    random.seed(0)
    torch.manual_seed(0)
    model = build(workload, setting, cell)
    return leanlstm.nn.fit(
        model,
        suite.TrainingBatches(workload),
        workload.loss,
        epochs=setting.epochs,
        score=partial(suite.validation_score, workload),
        clip=workload.clip,
        optimizer=optimizer,
        grow_prune=budget / parameters(model.lstm),
    )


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
        rows.append([name, key, *size, *speed, f"{workload.metric} {figure:.4g}", within])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    suite.add_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the trained models")
    parser.add_argument("--cell", choices=CELLS, help="both by default")
    parser.add_argument("--split", choices=["valid", "test"], default="test", help="use valid while changing fit")
    args = parser.parse_args()
    workloads, names = suite.open_suite(parser, args)
    args.out.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    rows = []
    for name in [name for name in names if name in SETTINGS]:
        (workload, baseline), setting = workloads.load(name), SETTINGS[name]
        models = {"baseline": baseline}
        for cell in [args.cell] if args.cell else CELLS:
            path = args.out / f"{name}-{cell}.safetensors"
            if not path.exists():
                leanlstm.save(train(workload, setting, cell, parameters(baseline.lstm) // setting.fewer), path)
            models[cell] = leanlstm.load(path, like=build(workload, setting, cell))
        rows += compare(name, workload, models, args.split)
    header = ["workload", "cell", "layers x units", "weights", "fewer", "µs in int8", "faster", "quality", "no loss"]
    print(heading(1), f"On the {args.split} split:", table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
