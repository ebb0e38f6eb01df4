"""Wrote the files in files/, and what they put out. Run it with the package of the released commit, 468c38c.

    python tests/released/make_files.py FOLDER

Files from later code would prove nothing about the release, so never write these again. A later release gets a folder
of its own. tests/data has what is not here: cell variants, Keras's outputs, and a checkpoint between two epochs.
"""

import contextlib
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import released_models
import torch
from released_models import Forecaster, Mixed, Scaled, Tagger, output
from torch import nn

import leanlstm
from leanlstm import Engine, Plan, Recipe
from leanlstm.core.plan import Choice
from leanlstm.nn import checkpoints

rng = np.random.default_rng(0)
INPUTS = {"x": rng.normal(size=(40, 2, 5)).astype(np.float32), "ids": rng.integers(7, size=(6, 2))}
SHORT = INPUTS | {"x": INPUTS["x"][:4]}

ENGINES = {
    "float32-bidirectional": (Recipe(), {"hidden_size": 3, "num_layers": 2, "bidirectional": True}),
    "float16-projection": (Recipe("float16"), {"proj_size": 3, "bidirectional": True}),
    "int8-no-bias": (Recipe("int8"), {"bias": False}),
    "int4": (Recipe("int4"), {}),
    "dynamic": (Recipe("dynamic"), {}),
    "dynamic-svd": (Recipe("dynamic", 3), {}),
    **{f"{each}-svd": (Recipe(each, 3), {}) for each in ("float32", "int8", "int4")},
    **{f"{each}-cp": (Recipe(each, 3, "cp"), {}) for each in ("float16", "int8", "int4")},
    **{f"{each}-sparse": (Recipe(each, density=0.5), {}) for each in ("float32", "float16", "int8", "int4")},
    "int8-svd-sparse": (Recipe("int8", 3, density=0.5), {}),
    "int8-h-lstm": (Recipe("int8"), {"gate_hidden": 4}),
}
PLANS = {
    "table-shared-preview": Plan(
        {
            "lstm.l0.input": Choice(table=True),
            "lstm.l0.recurrent": Choice("float16", 4, shared=True),
            "lstm.l1.input": Choice("float16", 4, shared=True),
            "head": Choice("float16", 3, exact=4),
        }
    ),
    "narrowed": Plan(
        {"lstm.l0.recurrent": Recipe("float16"), "head": Recipe("float16")}, widths={"lstm.l0": 6, "lstm.l1": 5}
    ),
    "int8-linear": Plan({"lstm.l0.input": Recipe("int8"), "head": Recipe("int8", 4)}),
}


class Stopped(Exception):
    pass


@torch.no_grad()
def lively(model):
    """With PyTorch's small weights, a wrong one would hardly show."""
    for parameter in model.parameters():
        parameter.uniform_(-0.7, 0.7)
    return model.eval()


def engines(folder):
    for name, (recipe, options) in ENGINES.items():
        layer = leanlstm.nn.LSTM if "gate_hidden" in options else nn.LSTM
        engine = Engine(lively(layer(5, **{"hidden_size": 8} | options)), recipe)
        leanlstm.save(engine, folder / f"engine-{name}.safetensors")
        y, (_, c) = engine.run(INPUTS["x"])  # long enough for a detector to leave its first phase
        yield f"engine-{name}", np.concatenate([y[0].ravel(), y[-1].ravel(), c.ravel()])
        maps = [each for layer in engine.network.layers for cell in layer for each in (cell.input, cell.recurrent)]
        yield f"weights-{name}", np.concatenate([m.dense() @ np.cos(np.arange(m.inputs)) for m in maps])


def pytorch_models(folder):
    samples, original = list(torch.randint(7, (12, 6, 2))), lively(Tagger())
    models = {}
    for name, plan in PLANS.items():
        result = leanlstm.optimize(original, samples, plan=plan, max_error=10)
        assert (result.plan.widths, plan.maps.keys() - result.plan.maps.keys()) == (plan.widths, set()), result
        models[f"tagger-{name}"] = result.model
    models |= {"tagger-stock": original, "mixed": leanlstm.accelerate(lively(Mixed()), Recipe("float16"))}
    for name, model in models.items():
        leanlstm.save(model, folder / f"model-{name}.safetensors")
        yield f"model-{name}", output(model, SHORT)

    train = [(ids, original(ids).detach()) for ids in samples]
    options = {"train": train, "loss": nn.functional.mse_loss, "max_drop": 0.01, "minutes": 0.2}
    result = leanlstm.optimize(original, samples, score=lambda m: -(m(samples[0]) - train[0][1]).std(), **options)
    result.plan.save(folder / "plan.json")

    modules = {
        "lstm": leanlstm.accelerate(lively(nn.LSTM(5, 3, bidirectional=True))),
        "int8-cell": leanlstm.accelerate(lively(nn.LSTMCell(5, 4)), Recipe("int8")),
        "int8-linear": models["tagger-int8-linear"].head,
        "subclass": leanlstm.accelerate(lively(Scaled(5, 4, gain=3.0)), Recipe("float16", 2, "cp")),
        "trainable": lively(leanlstm.nn.LSTM(5, 4, rank=2, memory="recompute", skip=True)),
        "trainable-subclass": leanlstm.accelerate(leanlstm.nn.convert(lively(Scaled(5, 4)), rank=2)),
        "optimized": models["tagger-table-shared-preview"],
    }
    for name, module in modules.items():
        yield f"module-{name}", output(module, SHORT)
        (folder / f"module-{name}.pickle").write_bytes(pickle.dumps(module))
    torch.save({name: each for name, each in modules.items() if name != "optimized"}, folder / "modules.pt")
    loaded = {name: leanlstm.load(folder / f"engine-{name}.safetensors") for name in ("int4", "dynamic", "int8-sparse")}
    (folder / "engines.pickle").write_bytes(pickle.dumps(loaded))


def sessions(folder):
    source, x = folder / "source.onnx", torch.from_numpy(SHORT["x"])
    torch.onnx.export(lively(Forecaster()), (x,), source, input_names=["x"], dynamo=False)
    session = leanlstm.accelerate(source, Recipe("float16", 3), include="*")
    leanlstm.save(session, folder / "session.safetensors")
    (folder / "session.pickle").write_bytes(pickle.dumps(session))
    yield "session", session.run(None, {"x": SHORT["x"]})[0]


def jobs(folder):
    checkpoints.INTERVAL = checkpoints.PATIENCE = 0  # after every step
    for name, steps in {"warming-up": 3, "pruning": 18, "finished": 24}.items():
        path, left = folder / f"checkpoint-{name}.safetensors", [None] * steps

        def count(left=left):
            if not left:
                raise Stopped
            left.pop()

        with contextlib.suppress(Stopped):
            released_models.job(name, path, count)
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "copy").write_bytes(path.read_bytes())
            yield f"checkpoint-{name}", output(released_models.job(name, Path(scratch, "copy")), SHORT)


def main():
    folder = Path(sys.argv[1])
    folder.mkdir()
    torch.manual_seed(0)
    found = {name: each for kind in (engines, pytorch_models, sessions, jobs) for name, each in kind(folder)}
    np.savez_compressed(folder / "expected.npz", **INPUTS, **{k: each.astype(np.float32) for k, each in found.items()})


if __name__ == "__main__":
    main()
