import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import leanlstm
from leanlstm.pytorch.patching.embedding import HAS_READ_ONLY_POINTER
from leanlstm.pytorch.patching.no_ops import take_shortcuts

IDS = torch.arange(24).view(4, 6) % 7


def pair(**options):
    stock = nn.Embedding(7, 5, **options)
    take_shortcuts([fast := copy.deepcopy(stock)])
    return stock, fast


@pytest.mark.skipif(not HAS_READ_ONLY_POINTER, reason="this PyTorch cannot lend a weight for reading")
@pytest.mark.parametrize("ids", [IDS, IDS.T, IDS[1], IDS[:, 2], IDS[1:, ::2], IDS[:1].expand(3, 6)])
def test_the_rows_are_pytorchs_without_its_operator(ids):
    stock, fast = pair(padding_idx=2)
    with torch.no_grad():
        fast.weight.data[3] = stock.weight.data[3] = 9
        expected = stock(ids)
        with mock.patch.object(nn.Embedding, "forward", side_effect=AssertionError):
            found = pickle.loads(pickle.dumps(fast))(ids)
    assert torch.equal(found, expected)
    assert found.stride() == expected.stride()


@pytest.mark.parametrize("ids", [IDS.int(), IDS[0, 0], IDS[None], IDS[:0], IDS.repeat(60, 60)])
def test_other_ids_go_to_pytorch(ids):
    stock, fast = pair()
    with torch.no_grad():
        assert torch.equal(fast(ids), stock(ids))


@pytest.mark.parametrize("wrong", [-1, 7])
def test_an_id_out_of_range_gets_pytorchs_error(wrong):
    with torch.no_grad(), pytest.raises(IndexError, match="out of range"):
        pair()[1](torch.tensor([0, wrong]))


def test_other_weights_and_gradients_behave_as_in_pytorch():
    stock, fast = pair(max_norm=0.5)
    with torch.no_grad():
        assert torch.equal(fast(IDS), stock(IDS))
        fast.max_norm = None
        for weight in torch.randn(5, 7).T, torch.randn(7, 5).double(), torch.randn(9, 3)[2:]:
            fast.weight = nn.Parameter(weight)
            assert torch.equal(fast(IDS), weight[IDS])
    fast(IDS[0]).sum().backward()
    assert fast.weight.grad.sum() == 18


def test_a_tied_layer_stays_armed_and_restore_gives_the_stock_class():
    model = nn.ModuleList([nn.Embedding(700, 32), nn.LSTM(32, 32), nn.Linear(32, 700)])
    model[2].weight = model[0].weight
    take_shortcuts(fast := leanlstm.accelerate(model, include="*"))
    with torch.no_grad():
        fast[2](fast[0](IDS))
        fast[0](IDS)
    assert fast[2]._leanlstm.watch.quiet(fast[2]) is not None
    assert type(leanlstm.restore(fast)[0]) is nn.Embedding


def test_a_trace_follows_its_ids():
    stock, fast = pair()
    with torch.no_grad():
        assert torch.equal(torch.export.export(fast, (IDS,)).module()(6 - IDS), stock(6 - IDS))
