"""A module's graph tells what reads its layers, and gives just the answers of the experiments that stand in for it."""

from typing import NamedTuple

import pytest
import torch
from search_cases import ModelledTimer, Tagger, error_on, optimize, sequences
from torch import nn

from leanlstm import Plan
from leanlstm.search.hosts.pytorch import TorchHost
from leanlstm.search.hosts.whole_model import WholeModel
from leanlstm.search.stages.experiments import Experiments
from leanlstm.search.stages.tracing import Tracer

QUESTIONS = "readers", "reads_only_outputs", "feeds_only"
IDS = torch.arange(10).reshape(2, 5)


class Network(nn.Module):
    """`ending(self, ids, y, h)` is the rest of its forward."""

    def __init__(self, ending, **modules):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(10, 6), nn.LSTM(6, 8, 2, batch_first=True)
        self.ending, self.head = ending, nn.Linear(8, 6)
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, ids):
        y, (h, _) = self.lstm(self.embed(ids))
        return self.ending(self, ids, y, h)


def traced(model, *, captures, **options):
    with TorchHost(model, **options) as host:
        host.first_call(IDS)
        expected = host.arrays(host.output(IDS))

        def error():
            return max(abs(each - expected[name]).max() for name, each in host.arrays(host.output(IDS)).items())

        assert not captures or host.take_graph(IDS)
        tracer = Tracer(host, IDS, error)
        layers, reasons = tracer.layers()
        return layers, reasons, tracer.shallow(layers), tracer.embeddings(layers)


@pytest.fixture
def experiments(monkeypatch):
    """The questions that have been put to an experiment."""
    asked = set()
    for name in QUESTIONS:
        real = getattr(Experiments, name)
        monkeypatch.setattr(Experiments, name, lambda *given, n=name, real=real: asked.add(n) or real(*given))
    return asked


def last(model, ids, y, h):
    return model.head(y[:, -1])


def tied():
    model = Network(last, head=nn.Linear(8, 10))
    model.embed, model.lstm = nn.Embedding(10, 8), nn.LSTM(8, 8, 2, batch_first=True)
    model.head.weight = model.embed.weight
    return model


class Case(NamedTuple):
    """`readers` are those of the last layer, unless it must stay whole. `doubts` are left to experiments."""

    model: nn.Module
    readers: dict | None
    can_drop_a_layer: bool = False
    has_free_embedding: bool = True
    doubts: tuple = ()


HEAD = {"head": [0]}
CASES = {
    "pooled": lambda: Case(Network(lambda m, ids, y, h: m.head(y.amax(1))), HEAD, True),
    "state": lambda: Case(
        Network(lambda m, ids, y, h: m.head(torch.cat([y.mean(1), h[-1]], 1)), head=nn.Linear(16, 6)), {"head": [0, 8]}
    ),
    "attention": lambda: Case(
        Network(lambda m, ids, y, h: m.head((m.score(y).softmax(1) * y).sum(1)), score=nn.Linear(8, 1)),
        HEAD | {"score": [0]},
        True,
    ),
    "convolved": lambda: Case(
        Network(lambda m, ids, y, h: m.head(y.mT), head=nn.Conv1d(8, 32, 2)), {"head": [0, 8]}, True
    ),
    "tied": lambda: Case(tied(), HEAD, True, False),
    "returned": lambda: Case(Network(lambda m, ids, y, h: (m.head(y), y)), None),
    "skipped": lambda: Case(Network(lambda m, ids, y, h: m.head(y) + m.embed(ids)), HEAD, True, False, QUESTIONS),
    "normalised": lambda: Case(Network(lambda m, ids, y, h: m.head(y.softmax(-1))), HEAD, True, True, QUESTIONS[:2]),
    "scaled": lambda: Case(Network(lambda m, ids, y, h: m.head(y * torch.arange(8))), None, doubts=("readers",)),
    "tied by hand": lambda: Case(
        Network(lambda m, ids, y, h: m.head(y) @ m.embed.weight.T), HEAD, True, False, QUESTIONS
    ),
    "weight read": lambda: Case(
        Network(lambda m, ids, y, h: m.head(y) + m.head.weight[:, 0]), None, doubts=("readers", "feeds_only")
    ),
    "number returned": lambda: Case(
        Network(lambda m, ids, y, h: (m.head(y), y[0, 0, 0].item())), None, doubts=("readers", "feeds_only")
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_edges_and_experiments_agree_and_only_doubts_are_left_to_the_latter(name, experiments):
    case = CASES[name]()
    layers, _, shallow, embeddings = found = traced(case.model, captures=True)
    assert experiments == set(case.doubts)
    assert layers["lstm.l0"].readers == {}
    assert (layers["lstm.l1"].readers if "lstm.l1" in layers else None) == case.readers
    assert (bool(shallow), bool(embeddings)) == (case.can_drop_a_layer, case.has_free_embedding)
    assert traced(case.model, captures=False) == found


class Embeds(Network):
    def features(self, ids):
        return self.lstm(self.embed(ids))[0]


@pytest.mark.parametrize(
    ("kind", "modules", "exclude", "reason"),
    [
        (Embeds, {}, None, "Embeds.features() may show"),
        (Network, {"spare": nn.Linear(8, 2)}, None, "spare may read it"),
        (Network, {"head": nn.utils.parametrizations.weight_norm(nn.Linear(8, 6))}, None, "head is computed"),
        (Network, {}, "head", "is read by more than"),
    ],
)
def test_what_a_graph_does_not_show_still_keeps_a_layer_whole(kind, modules, exclude, reason):
    model = kind(last, **modules)
    assert reason in traced(model, captures=True, exclude=exclude)[1]["lstm.l1"]


@pytest.mark.parametrize("plan", [None, Plan({}, widths={"lstm.l0": 8})], ids=["search", "plan"])
def test_one_capture_serves_a_whole_search(plan, experiments, monkeypatch):
    captures, real = [], WholeModel.captured
    monkeypatch.setattr(WholeModel, "captured", lambda *given: captures.append(given) or real(*given))
    monkeypatch.delattr(ModelledTimer, "take_graph")
    model = Tagger(hidden=16).requires_grad_(False)
    model.lstm.weight_hh_l0[:, 8:] = model.head.weight[:, 8:] = 0
    result = optimize(model, sequences(), minutes=60, plan=plan, techniques=None if plan else ["width"])
    assert (len(captures), experiments, result.plan.widths) == (1, set(), {"lstm.l0": 8})
    assert error_on(sequences(), result.model, model) < 1e-3
