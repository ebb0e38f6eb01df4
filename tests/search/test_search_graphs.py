"""Fine-tuning of files, of Models and of cells of the user's own."""

import sys
import warnings
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from search_cases import USUAL, ModelledTimer, Tagger, sequences
from torch import nn
from torch.nn.functional import mse_loss

import leanlstm
from leanlstm import Model, Plan, Recipe, search
from leanlstm.cli import main
from leanlstm.nn.train import fine_tuning
from leanlstm.search import loop
from leanlstm.search.evaluator import Evaluator
from leanlstm.search.hosts.graph_training import GraphTraining
from leanlstm.search.hosts.model import ModelHost
from leanlstm.search.hosts.onnx import OnnxHost
from leanlstm.search.stages import conclusion

STEPS = 25


@pytest.fixture(autouse=True)
def without_the_clock(monkeypatch):
    """A candidate has one round of so many steps, on a made-up machine."""
    monkeypatch.setattr(loop, "MOST_ROUNDS", 1)
    monkeypatch.setattr(fine_tuning, "timed_steps", lambda _, most: np.arange(min(most(), STEPS)) / STEPS)
    monkeypatch.setattr(Evaluator, "vary_samples", lambda *_: None)  # long runs take most of the time
    monkeypatch.setattr(conclusion, "is_a_gain", lambda gain: True)
    monkeypatch.setattr(search, "optimize", partial(search.optimize, timer_class=partial(ModelledTimer, USUAL)))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(9, 6), nn.LSTM(6, 24, 2, batch_first=True), nn.Linear(24, 3)

    def forward(self, words):
        return self.head(self.lstm(self.embed(words))[0])


def exported(model, x, path, *, fixed=False):
    with warnings.catch_warnings(action="ignore"):
        axes = None if fixed else {"x": {0: "batch", 1: "steps"}}
        torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return path


def errors(result):
    """Of the plan as it was fitted, and after its last round."""
    trials = [each for each in result.plan.measured["trials"] if each["error"] > 1e-4]
    assert trials[-1]["recovered"]
    return trials[0]["error"], min(each["error"] for each in trials)


def trained(source, samples, plan, **options):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it is still over budget
        return leanlstm.optimize(source, samples, plan=plan, max_error=1e-3, minutes=5, **{"train": samples} | options)


def test_all_that_is_trained_in_an_onnx_file_is_in_each_form_of_its_result(tmp_path):
    model, texts = Reader(), torch.randint(9, (24, 8, 5))
    path, samples = exported(model, texts[0], tmp_path / "model.onnx"), list(texts.numpy())
    train, feeds = [(x.numpy(), model(x).detach().double().numpy()) for x in texts], {"x": samples[0]}
    plan = Plan({}, widths={"/lstm/LSTM.l0": 16}, depths={"/lstm/LSTM": 1})
    result = leanlstm.optimize(path, samples, train=train, loss=mse_loss, plan=plan, max_error=0.3, minutes=5)
    assert (result.plan.widths, result.plan.depths) == (plan.widths, plan.depths)
    (found,), expected = result.model.run(None, feeds), train[0][1]
    assert 1e-4 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.3

    leanlstm.save(result.model, tmp_path / "session.safetensors")
    leanlstm.save(Model(result), tmp_path / "model.safetensors")
    session = leanlstm.load(tmp_path / "session.safetensors", like=path)
    whole = leanlstm.load(tmp_path / "model.safetensors")
    leanlstm.export_onnx(session, tmp_path / "standard.onnx")
    leanlstm.export_onnx(session, tmp_path / "operator.onnx", operator=True)
    others = session, onnxruntime.InferenceSession(tmp_path / "standard.onnx"), session._in_standard_operators()
    for y in whole(samples[0]), *(each.run(None, feeds)[0] for each in others):
        np.testing.assert_allclose(y, found, atol=1e-5)
    (rows,) = (each for each in whole.graph.constants.values() if each.shape == (9, 6))
    assert not np.allclose(rows, model.embed.weight.detach())


@pytest.mark.parametrize("as_a_model", [False, True])
def test_the_judge_sees_what_a_scored_model_gave(as_a_model, tmp_path):
    x = sequences(1, 4)[0]
    path, training = exported(Tagger(4, 8), x, tmp_path / "m.onnx"), GraphTraining()
    host = ModelHost(Model(path), training=training) if as_a_model else OnnxHost(path, training=training)
    host.first_call(x.numpy())
    for parts in {}, host.parts, host.parts:
        host.use(parts)
        y = host.evaluate(lambda model: model(x.numpy()) if as_a_model else model.run(None, {"x": x.numpy()})[0])
        np.testing.assert_array_equal(host.answers, [y.reshape(-1, 4)])


def test_a_plan_that_names_each_node_keeps_them_apart(tmp_path):
    texts = torch.randint(9, (24, 8, 5))
    path, plan = exported(Reader(), texts[0], tmp_path / "m.onnx"), Plan({"/lstm/LSTM_1.l0.input": Recipe(rank=1)})
    before, after = errors(trained(path, list(texts.numpy()), plan))
    assert after < before


@pytest.mark.parametrize(("name", "matrix"), [("forecaster", ""), ("classifier", ".l0.input")])
def test_a_keras_file_trains_through_convolutions_and_masks(name, matrix, tmp_path, rng):
    pytest.importorskip("h5py")
    with zipfile.ZipFile(Path(__file__).parents[1] / "keras_files/saved/whole.zip") as archive:
        path = archive.extract(f"{name}.keras", tmp_path)
    samples = list(rng.normal(size=(24, 8, 6, 4)) if name == "forecaster" else rng.integers(5, size=(24, 8, 6)))
    first = next(iter(Model(path).graph.parts))
    before, after = errors(trained(path, samples, Plan({first + matrix: Recipe(rank=1)})))
    assert after < before


@pytest.mark.parametrize("as_clips", [False, True])
def test_a_streaming_model_trains_with_its_state_carried(as_clips):
    model, given = Tagger(inputs=4, hidden=16), sequences(24, 4, 3, batch=8)
    source, wanted = Model(model, given[0], state="auto"), [model(x).detach() for x in given]
    samples, targets = ([x.transpose(0, 1)[:, :, None] if as_clips else x for x in each] for each in (given, wanted))
    losses = []

    def loss(output, target):
        assert output.shape == target.shape
        losses.append(mse_loss(output, target))
        return losses[-1]

    samples, plan = [x.numpy() for x in samples], Plan({"lstm.l0.recurrent": Recipe(rank=1)})
    before, after = errors(trained(source, samples, plan, train=list(zip(samples, targets, strict=True)), loss=loss))
    assert after < before
    assert losses[0] < 1e-10


class OwnCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.again = nn.Linear(4, 16), nn.Linear(16, 16)

    def forward(self, x):
        h, ys = x.new_zeros(x.shape[0], 16), []
        for step in range(x.shape[1]):
            ys.append(h := h + (self.first(x[:, step]) - self.again(h)).sin() / 2)
        return {"y": torch.stack(ys, 1)}


def test_a_cell_of_your_own_trains():
    before, after = errors(trained(OwnCell(), sequences(24, 4, 5, batch=8), Plan({"again": Recipe(rank=2)})))
    assert after < before


def test_a_module_trains_without_labels():
    samples = sequences(24, 4, 5, batch=8)
    loader, plan = (
        torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.cat(samples)), 8),
        Plan({}, depths={"lstm": 1}),
    )
    assert leanlstm.optimize(Tagger(4, 16, 2), samples, train=loader, plan=plan, max_error=1, minutes=5).plan.depths


def test_what_cannot_be_trained_is_refused_by_name(tmp_path, monkeypatch):
    class Sorting(Tagger):
        def forward(self, x):
            return super().forward(x).flatten().unique()

    given = sequences(6, 4, 3, batch=1)
    samples, path = [x.numpy() for x in given], exported(Tagger(4, 8), given[0], tmp_path / "m.onnx", fixed=True)
    with pytest.raises(ValueError, match=r"x must have shape \(1, 3, 4\), not \(6, 3, 4\); a batch has the form"):
        leanlstm.optimize(path, samples, train=[np.concatenate(samples)])
    with pytest.raises(ValueError, match="no gradient passes through call="):
        leanlstm.optimize(path, samples, train=samples, call=lambda session, x: session.run(None, {"x": x}))
    with pytest.raises(ValueError, match="wholly in the engine can be fine-tuned; here, the Unique node"):
        leanlstm.optimize(exported(Sorting(4, 8), given[0], tmp_path / "u.onnx"), samples, train=samples)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ModuleNotFoundError, match=r"leanlstm\[torch\]"):
        leanlstm.optimize(path, samples, train=samples)


@pytest.mark.parametrize("options", [[], ["--standalone"]])
def test_the_command_trains_on_batches_of_a_file(options, tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    exported(Reader(), torch.zeros(1, 5, dtype=torch.int64), "m.onnx")
    np.save("x.npy", rng.integers(9, size=(96, 5)))
    Plan({}, depths={"/lstm/LSTM": 1}).save("plan.json")
    files = "m.onnx --samples x.npy --train x.npy --plan plan.json -o fast.safetensors --save-plan found.json"
    assert main(["optimize", *files.split(), "--max-error", "0.5", "--minutes", "5", *options]) == 0
    assert Plan.load("found.json").depths == {"/lstm/LSTM": 1}
