"""Wrote the files in second_files/, and what they put out. Run it with the package of the second release, a2fa500.

    python tests/released/make_second_files.py FOLDER

Files from later code would prove nothing about the release, so never write these again.
"""

import contextlib
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from second_models import IDS, STATE, Reader, Stepper, X, job, samples

import leanlstm
from leanlstm import Model, Plan, Recipe
from leanlstm.nn.train import checkpoints


class Stopped(Exception):
    pass


@torch.no_grad()
def lively(model):
    for each in (*model.parameters(), *(each for each in model.buffers() if each.is_floating_point())):
        each.uniform_(-0.7, 0.7)
    if isinstance(model, Reader):
        model.norm.running_var.uniform_(0.5, 2)
    return model.eval()


def keep(folder, name, model):
    leanlstm.save(model, folder / f"{name}.safetensors")
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(model))


def plan_of(model):
    """With a matrix of each of its parts."""
    names = [f"{key}.l0.recurrent" if hasattr(part, "layers") else key for key, part in model.graph.parts.items()]
    return Plan(dict.fromkeys(names, Recipe("float16")))


def graphs(folder):
    reader, stepper, feeds = lively(Reader()), lively(Stepper()), [each.numpy() for each in samples()]
    torch.save({"reader": reader.state_dict(), "stepper": stepper.state_dict()}, folder / "weights.pt")
    keep(folder, "model", model := Model(reader, IDS, recipe=Recipe("float16", 3)))
    yield "model", model(IDS.numpy())
    leanlstm.export_onnx(model, folder / "operator.onnx", operator=True)
    plan_of(Model(reader, IDS)).save(folder / "plan-model.json")

    for name, reader.bent in ("regions", True), ("whole", False):
        options = {"input_names": ["ids"], "dynamic_axes": {"ids": [0, 1]}, "dynamo": False}
        torch.onnx.export(reader, (IDS,), source := folder / f"{name}.onnx", **options)
        maps = {"/gru/GRU.l0.input": Recipe("float16", 3), "/head/head.0/MatMul": Recipe("float16", 3)}
        session = leanlstm.optimize(source, feeds, plan=Plan(maps, widths={"/gru/GRU.l0": 6}), max_error=10).model
        assert session.placement.whole != reader.bent
        keep(folder, f"session-{name}", session)
        yield f"session-{name}", session.run(None, {"ids": IDS.numpy()})[0]
    plan_of(Model(source)).save(folder / "plan-onnx.json")

    names = {"input_names": ["x", "h"], "output_names": ["y", "hn"], "dynamo": False}
    torch.onnx.export(stepper, (X[0], torch.zeros(2, 6)), source := folder / "cell.onnx", **names)
    keep(folder, "stream", model := Model(source, state=STATE, recipe=Recipe("float16")))
    stream = model.stream()
    yield "stream", np.stack([stream(x.numpy()) for x in X])
    (folder / "running-stream.pickle").write_bytes(pickle.dumps(stream))
    yield "running-stream", stream(X[0].numpy())
    clips = [[{"x": x.numpy()} for x in X.roll(shift, 0)] for shift in range(9)]
    (cell,) = (name for name, part in model.graph.parts.items() if hasattr(part, "layers"))
    result = leanlstm.optimize(source, clips, state=STATE, plan=Plan({f"{cell}.l0.input": Recipe("float16")}))
    result.plan.save(folder / "plan-cell.json")
    keep(folder, "session-cell", result.model)
    yield "session-cell", result.model.run(None, {"x": X[0].numpy(), "h": np.ones((2, 6), np.float32)})[0]

    plan = Plan({"gru.l0.recurrent": Recipe("float16", 3)}, widths={"gru.l0": 6})
    result = leanlstm.optimize(reader, samples(), plan=plan, max_error=10)
    result.plan.save(folder / "plan-module.json")
    keep(folder, "module", result.model)
    (folder / "result.pickle").write_bytes(pickle.dumps(result))
    yield "module", result.model(IDS).detach()


def layers(folder):
    engine = leanlstm.Engine(lively(torch.nn.GRU(5, 4, 2, bidirectional=True)), Recipe("float16"))
    keep(folder, "engine", engine)
    yield "engine", engine.run(X.numpy())[0]
    trainable = lively(leanlstm.nn.GRU(5, 4, rank=2, memory="recompute"))
    (folder / "trainable.pickle").write_bytes(pickle.dumps(trainable))
    yield "trainable", trainable(X)[0].detach()

    checkpoints.INTERVAL = checkpoints.PATIENCE = 0  # after every step
    left = [None] * 5

    def count():
        if not left:
            raise Stopped
        left.pop()

    with contextlib.suppress(Stopped):
        job(folder / "checkpoint.safetensors", count)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "copy").write_bytes((folder / "checkpoint.safetensors").read_bytes())
        yield "checkpoint", job(Path(scratch, "copy"))(X).detach()


def main():
    (folder := Path(sys.argv[1])).mkdir()
    torch.manual_seed(0)
    np.savez_compressed(
        folder / "expected.npz", **{name: each for kind in (graphs, layers) for name, each in kind(folder)}
    )


if __name__ == "__main__":
    main()
