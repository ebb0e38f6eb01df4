"""Training off the CPU. The meta device shows a step that strays to the CPU; the other tests need CUDA."""

import copy
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import leanlstm
from leanlstm import Plan, Recipe
from leanlstm.compress import rewrite_part
from leanlstm.nn.train.graph_model import GraphModel
from leanlstm.nn.train.on_device import ModelOnDevice
from leanlstm.nn.train.student import standing_in, student_of
from leanlstm.pytorch.patching.convert import current_part
from leanlstm.pytorch.stock import in_one_buffer

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
META = torch.device("meta")
LAYERS = {
    "plain": (leanlstm.nn.LSTM, {}),
    "gru": (leanlstm.nn.GRU, {"bidirectional": True}),
    "factors": (leanlstm.nn.LSTM, {"rank": 4, "bidirectional": True}),
    "no bias": (leanlstm.nn.GRU, {"rank": 4, "bias": False}),
    "projection": (leanlstm.nn.LSTM, {"proj_size": 8, "rank": 4}),
    "deep": (leanlstm.nn.LSTM, {"gate_hidden": 8}),
}


@pytest.fixture(autouse=True)
def exact_and_flat():
    torch.manual_seed(0)
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.filterwarnings("error", "RNN module weights are not part of single contiguous chunk")
        yield


class Classifier(nn.Module):
    def __init__(self, hidden=32):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 16), nn.Linear(hidden, 4)
        self.lstm, self.scale = nn.LSTM(16, hidden, 2, batch_first=True), torch.ones(4)

    def forward(self, words, lengths=None):
        x = self.embed(words)
        if lengths is None:
            return self.head(self.lstm(x)[0][:, -1]) * self.scale
        return self.head(self.lstm(pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][0][-1])


def labelled(count, device="cpu"):
    return [(words.to(device), (words[:, -1] % 4).to(device)) for words in torch.randint(20, (count, 16, 6))]


def gradients(layer, x):
    return torch.autograd.grad(layer(x)[0].square().sum(), list(layer.parameters()))


@pytest.mark.parametrize("memory", ["full", "recompute"])
@pytest.mark.parametrize("name", LAYERS)
def test_no_step_of_a_layer_strays_to_the_cpu(name, memory):
    kind, options = LAYERS[name]
    layer = kind(12, 16, 2, dropout=0.2, memory=memory, **options).to(META)
    assert all(each.is_meta for each in gradients(layer, torch.empty(6, 2, 12, device=META)))


@pytest.mark.parametrize("recipe", [Recipe("int8", rank=4), Recipe("int4", density=0.5), Recipe("float16")])
def test_no_step_of_fine_tuning_strays_to_the_cpu(recipe):
    model, words = Classifier().eval(), labelled(1)[0][0]
    there = ModelOnDevice(model, None, META, words)
    parts = {name: rewrite_part(current_part(getattr(model, name), name), recipe) for name in ("lstm", "head")}
    students = {there.modules[name]: student_of(part, name, there.modules, META) for name, part in parts.items()}
    tensors = [tensor for each in students.values() for matrix in each.maps.values() for tensor in matrix.tensors]
    with there.calling(words, standing_in(students)) as output:
        assert all(each.is_meta for each in torch.autograd.grad(output.sum(), tensors))
    assert all(each.is_cpu for each in (*model.parameters(), model.scale))


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.front, self.head = nn.Embedding(20, 16), nn.Conv1d(16, 16, 3, padding=1), nn.Linear(32, 4)
        self.gru = nn.GRU(16, 32, batch_first=True)

    def forward(self, words, lengths):
        x = self.front(self.embed(words).mT).relu().mT
        return self.head(self.gru(pack_padded_sequence(x, lengths, True, enforce_sorted=False))[1][0])


def with_lengths(count):
    return [(words.numpy(), np.arange(16) % 6 + 1) for words, _ in labelled(count)]


@pytest.fixture(scope="module")
def whole():
    torch.manual_seed(0)
    return leanlstm.Model(Listener().eval(), tuple(map(torch.tensor, with_lengths(1)[0])))


@pytest.mark.parametrize("device", [META, pytest.param(torch.device("cuda"), marks=cuda)], ids=str)
def test_no_step_of_a_graph_strays_to_the_cpu(whole, device):
    graph, (sample,) = whole.graph, with_lengths(1)

    def gradients_on(device):
        feeds = {port.name: each for port, each in zip(graph.inputs, sample, strict=True)}
        there = GraphModel(graph, None, lambda given, module: nullcontext(module(given)[0]), device)
        students = {there.modules[n]: student_of(graph.parts[n], n, there.modules, device) for n in ("front", "gru")}
        tensors = [tensor for each in students.values() for matrix in each.maps.values() for tensor in matrix.tensors]
        with there.calling(feeds, standing_in(students)) as output:
            return torch.autograd.grad(output.square().sum(), tensors)

    assert all(each.device.type == device.type for each in gradients_on(device))
    if device != META:
        expected = gradients_on(torch.device("cpu"))
        torch.testing.assert_close(gradients_on(device), expected, check_device=False, atol=1e-3, rtol=1e-3)


def test_flat_weights_keep_their_values_and_gradients():
    weights = list(nn.LSTM(3, 4, 2).parameters())
    flat = in_one_buffer(weights, 2, biased=True)
    torch.testing.assert_close(flat, weights)
    assert len({each.untyped_storage().data_ptr() for each in flat}) == 1
    torch.testing.assert_close(torch.autograd.grad(sum(each.square().sum() / 2 for each in flat), weights), weights)


def test_a_device_that_cannot_be_used_is_named():
    for device in "cuda:99", "gpu":
        with pytest.raises(ValueError, match=f"device='{device}' cannot be used"):
            leanlstm.optimize(Classifier(), [labelled(1)[0][0]], device=device)


@cuda
@pytest.mark.parametrize("memory", ["full", "recompute"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_cpus_gradients_and_hands_cudnn_flat_weights(name, memory):
    kind, options = LAYERS[name]
    layer, x = kind(12, 16, 2, memory=memory, **options), torch.randn(40, 3, 12)
    there = leanlstm.nn.convert(copy.deepcopy(layer).cuda(), memory=memory)
    torch.testing.assert_close(
        gradients(there, x.cuda()), gradients(layer, x), check_device=False, atol=1e-3, rtol=1e-3
    )


@cuda
def test_recomputing_repeats_the_dropout_and_leaves_the_generator_alone():
    x, found = torch.randn(300, 64, 12, device="cuda"), []
    for options in {"skip": 1e-9}, {"memory": "recompute"}:  # a plain layer would leave the dropout to cuDNN
        torch.manual_seed(1)
        layer = leanlstm.nn.LSTM(12, 16, 2, dropout=0.5, **options).cuda()
        loss, state = layer(x)[0].square().mean(), torch.cuda.get_rng_state()
        found.append(torch.autograd.grad(loss, list(layer.parameters())))
        assert torch.equal(torch.cuda.get_rng_state(), state)
    torch.testing.assert_close(*found, atol=1e-6, rtol=1e-3)


@cuda
@pytest.mark.parametrize("options", [{}, {"grow_prune": 0.3}, {"decompose": False}])
def test_fit_trains_there(options, tmp_path):
    model, train = Classifier().cuda(), labelled(40, "cuda")
    model.scale = model.scale.cuda()
    fitted = leanlstm.nn.fit(model, train, nn.CrossEntropyLoss(), epochs=8, checkpoint=tmp_path, **options)
    words, labels = labelled(1, "cuda")[0]
    assert (fitted(words).argmax(-1) == labels).float().mean() > 0.9


@cuda
@pytest.mark.parametrize(("home", "packs"), [("cpu", False), ("cuda", False), ("cpu", True)])
def test_optimize_fine_tunes_there_and_returns_a_model_for_the_cpu(home, packs):
    model = leanlstm.nn.fit(Classifier(128), labelled(60), nn.CrossEntropyLoss(), epochs=2, decompose=False).to(home)
    model.scale, before, devices = model.scale.to(home), copy.deepcopy(model.state_dict()), set()
    lengths, valid = torch.full((16,), 6), labelled(8)
    train = [((words, lengths) if packs else words, labels) for words, labels in labelled(60, home)]

    class Loss(nn.CrossEntropyLoss):
        def forward(self, output, target):
            devices.add(output.device.type)
            return super().forward(output, target)

    def score(candidate):
        return sum(float((candidate(words).argmax(-1) == labels).float().mean()) for words, labels in valid) / len(
            valid
        )

    options = {"train": train, "loss": Loss(torch.ones(4)), "score": score, "max_drop": 0.02, "minutes": 0.3}
    options["plan"] = Plan({"lstm.l0.input": Recipe("int8", rank=1)})  # which cannot pass without training
    state = torch.cuda.get_rng_state()
    result = leanlstm.optimize(model, [x for x, _ in train], device="cuda" if home == "cpu" else None, **options)
    assert devices == {"cuda"}
    assert result.plan.measured["recovered"]
    assert score(result.model) > 0.95
    assert all(each.is_cpu for each in result.model.parameters())
    assert torch.equal(torch.cuda.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@cuda
@pytest.mark.parametrize("recipe", [Recipe("int8", rank=8), Recipe("int4", density=0.25)])
def test_a_plan_is_fine_tuned_there_without_labels(recipe):
    model, samples = Classifier().eval(), [words for words, _ in labelled(60)]
    plan = Plan(dict.fromkeys(["lstm.l0.recurrent", "lstm.l1.input"], recipe))

    def errors(device):
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            result = leanlstm.optimize(model, samples, plan=plan, max_error=0.005, minutes=0.15, device=device)
        trials = [each for each in result.plan.measured["trials"] if each["error"] > 1e-4]
        return trials[0]["error"], min(each["error"] for each in trials if each["recovered"])

    (untrained, there), (_, here) = errors("cuda"), errors("cpu")
    assert there < 2 * here
    assert there < untrained or recipe.density  # for random weights, gradual pruning loses to one fit on any device


@cuda
@pytest.mark.parametrize("has_labels", [False, True])
def test_a_model_is_fine_tuned_there_from_its_graph(whole, has_labels):
    samples, devices = with_lengths(60), set()

    def loss(output, target):
        devices.update([output.device.type, target.device.type])
        return nn.functional.mse_loss(output, target)

    options = {"train": [(x, whole(*x)) for x in samples], "loss": loss} if has_labels else {"train": samples}
    plan = Plan({"gru.l0.recurrent": Recipe("int8", rank=4)})
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        result = leanlstm.optimize(whole, samples, plan=plan, max_error=0.001, minutes=0.15, device="cuda", **options)
    trials = [each for each in result.plan.measured["trials"] if each["error"] > 1e-4]
    assert min(each["error"] for each in trials if each["recovered"]) < trials[0]["error"]
    assert devices == ({"cuda"} if has_labels else set())


class Tagger(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 16), nn.Linear(48, classes)
        self.lstm = nn.LSTM(16, 48, 2, batch_first=True)

    def forward(self, words):
        return self.head(self.lstm(self.embed(words))[0])


def of_every_step(output, target):
    return nn.functional.cross_entropy(output.mT, target)


def connectionist(output, target):
    return nn.functional.ctc_loss(output.log_softmax(-1).transpose(0, 1), target[:, ::3], [6] * 16, [2] * 16)


@cuda
@pytest.mark.parametrize("kind", ["module", "Model"])
@pytest.mark.parametrize(
    ("classes", "loss"), [(5, of_every_step), (2048, of_every_step), (5, connectionist)], ids=["soap", "sampled", "ctc"]
)
def test_a_fresh_student_learns_there_as_on_the_cpu(classes, loss, kind, monkeypatch):
    train = [(words, words % 4 + 1) for words, _ in labelled(40)]
    model, (words, labels) = leanlstm.nn.fit(Tagger(classes), train, loss, epochs=8, decompose=False), train.pop()
    given = torch.Tensor.numpy if kind == "Model" else torch.Tensor.clone
    source = leanlstm.Model(model, words) if kind == "Model" else model
    monkeypatch.setattr("leanlstm.nn.train.fine_tuning.MOST_STEPS", 300)

    @torch.no_grad()
    def score(each):
        return -float(loss(torch.as_tensor(each(given(words))), labels))

    def student(device):
        plan = Plan({}, widths={"lstm.l0": 24}, depths={"lstm": 1})
        options = {"train": train, "loss": loss, "score": score, "max_drop": 0.2, "plan": plan, "minutes": 0.6}
        return leanlstm.optimize(source, [given(x) for x, _ in train], device=device, **options)

    there, here = student("cuda"), student("cpu")
    assert there.plan.depths == {"lstm": 1}
    assert score(there.model) > score(here.model) - 0.1
