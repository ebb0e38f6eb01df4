"""Under torch.compile the engine still runs. It is told by its int8, whose numbers PyTorch's operators do not give."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch_hosts import INT8, Tagger, assert_close, assert_same, words

from leanlstm import accelerate, restore

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.head = nn.LSTMCell(4, 16), nn.GRUCell(16, 32), nn.Linear(32, 520)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x, self.lstm(x))[0]))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_layer_runs_in_the_engine(layer):
    fast = accelerate(layer(4, 16, 2, bidirectional=True).eval(), INT8)
    compiled = torch.compile(lambda x: fast(x)[1], backend="eager")
    for x in torch.randn(5, 2, 4), pack_sequence([torch.randn(5, 4), torch.randn(3, 4)]):
        assert_same(compiled(x), fast(x)[1])


def test_cells_and_linear_layers_stand_in_one_graph_with_their_gradients():
    fast, x = accelerate(Stepper().eval(), INT8, include=["lstm", "gru", "head"]), torch.randn(3, 4, requires_grad=True)
    y = torch.compile(fast, backend="aot_eager", fullgraph=True)(x)
    assert_same(y, fast(x))
    assert not torch.equal(y, restore(fast)(x))
    inputs = [x, *fast.parameters()]
    assert_close(torch.autograd.grad(y.mean(), inputs), torch.autograd.grad(fast(x).mean(), inputs))


@torch.no_grad()
def test_each_model_keeps_its_own_weights_and_sees_them_change():
    first, x = accelerate(Stepper().eval()), torch.randn(3, 4)
    second, run = copy.deepcopy(first), torch.compile(lambda model, x: model(x), backend="eager", fullgraph=True)
    before = run(first, x)
    second.head.weight.mul_(2)
    assert_same(run(second, x), second(x))
    assert_same(run(first, x), before)
    first.gru.weight_ih.zero_()
    assert_close(run(first, torch.cat([x, x])), restore(first)(torch.cat([x, x])))


@torch.no_grad()
def test_layers_join_the_graph_where_dynamo_is_allowed_to_take_them():
    fast, x = accelerate(Tagger().eval(), INT8), words()
    with torch._dynamo.config.patch(allow_rnn=True):
        assert_same(torch.compile(fast, backend="aot_eager", fullgraph=True)(x), fast(x))


def test_a_strict_export_holds_only_pytorchs_operators():
    fast, x = accelerate(Stepper().eval()), torch.randn(3, 4)
    with pytest.warns(UserWarning, match="export"):
        program = torch.export.export(fast, (x,), strict=True)
    assert not any("leanlstm" in str(node.target) for node in program.graph.nodes)
    assert_close(program.module()(x), fast(x))
