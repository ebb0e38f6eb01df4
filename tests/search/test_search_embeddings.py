"""A smaller model trains its embedding too, if nothing else reads that."""

import copy
import pickle

import numpy as np
import pytest
import torch
from search_cases import optimize
from torch import nn
from torch.nn.functional import mse_loss

import leanlstm
from leanlstm import Plan
from leanlstm.core.plan import Choice

WORDS, COLUMNS = 12, 6


class Reader(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.embed = nn.Embedding(WORDS, COLUMNS, **options)
        self.lstm, self.head = nn.LSTM(COLUMNS, 24, 2, batch_first=True), nn.Linear(24, 3)

    def forward(self, ids):
        return self.head(self.lstm(self.embed(ids))[0])


class Skips(Reader):
    def forward(self, ids):
        return super().forward(ids) + self.embed(ids)[..., :3]


class Tied(Reader):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(COLUMNS, WORDS)
        self.spare.weight = self.embed.weight


def texts(count):
    return list(torch.randint(WORDS, (count, 8, 5), generator=torch.Generator().manual_seed(count)))


def narrowed(model, **options):
    train = [(ids, model(ids).detach()) for ids in texts(3)]
    plan = Plan({"lstm.l0.input": Choice(table=True)}, widths={"lstm.l0": 8}, depths={"lstm": 1})
    result = optimize(model, texts(24), train=train, loss=mse_loss, plan=plan, max_error=0.5, **options)
    assert result.plan.widths == {"lstm.l0": 8}
    return result


def test_the_trained_rows_go_wherever_the_result_goes(tmp_path):
    model, ids = Reader(padding_idx=0).eval(), texts(1)[0]
    before = copy.deepcopy(model.state_dict())
    result = narrowed(model)
    fast, wanted = result.model, result.model(ids)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert fast.embed.weight.ne(model.embed.weight).any(1).tolist() == [False] + [True] * (WORDS - 1)
    assert result.plan.maps["lstm.l0.input"].table
    leanlstm.save(fast, tmp_path / "fast")
    for other in leanlstm.load(tmp_path / "fast", like=model), pickle.loads(pickle.dumps(fast)), leanlstm.restore(fast):
        torch.testing.assert_close(other(ids), wanted)
    np.testing.assert_allclose(leanlstm.Model(fast, ids)(ids.numpy()), wanted.detach(), atol=1e-5)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_weights_read_start_from_the_original_and_count_only_the_rows_looked_up():
    ids = texts(1)[0][:1, :3]
    result = narrowed(Reader().eval(), request=ids)
    measured, lstm = result.plan.measured, 4 * 96 * (COLUMNS + 24 + 2 * 3 * 24)
    assert measured["original_bytes_moved"] == lstm + 4 * 3 * 24
    assert measured["maps"]["lstm.l0.input"]["bytes_moved"]["after"] == 4 * 3 * 32
    printed = next(line for line in str(result).splitlines() if "weights read" in line)
    assert printed.split()[5] == f"{measured['original_bytes_moved'] / 1e3:.0f}"


def test_in_place_the_model_gets_the_rows_that_were_checked():
    model, ids = Reader().eval(), texts(1)[0]
    original = copy.deepcopy(model)
    assert narrowed(model, inplace=True).model is model
    assert not torch.equal(model.embed.weight, original.embed.weight)
    assert (model(ids) - original(ids)).norm() < 0.5 * original(ids).norm()


@pytest.mark.parametrize(("kind", "options"), [(Skips, {}), (Tied, {}), (Reader, {"exclude": ["embed"]})])
def test_an_embedding_that_is_also_used_elsewhere_or_left_out_stays_as_it_is(kind, options):
    model = kind().eval()
    assert torch.equal(narrowed(model, **options).model.embed.weight, model.embed.weight)
