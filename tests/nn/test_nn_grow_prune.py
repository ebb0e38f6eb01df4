"""Grow and prune from scratch, and its way into the engine."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.core import Sparse, maps_of


class Echo(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm = leanlstm.nn.LSTM(8, 80, **options)
        self.head = nn.Linear((self.lstm.proj_size or 80) * (1 + self.lstm.bidirectional), 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


@pytest.fixture
def batches():
    inputs = [torch.randn(5, 16, 8) for _ in range(20)]
    return [(x, torch.cat([torch.zeros_like(x[:1]), x[:-1]])[..., :2]) for x in inputs]


@pytest.fixture(autouse=True)
def tiles_of_eight(monkeypatch):
    """A machine on which just the multiples of eight are good widths."""
    times = lambda most: {width: -(-width // 8) for width in range(4, most + 1, 4)}  # noqa: E731
    monkeypatch.setattr("leanlstm.machine.widths.profile", times)


def loss_on(model, batches):
    with torch.no_grad():
        return sum(float(mse_loss(model(x), y)) for x, y in batches) / len(batches)


def count(layer):
    return sum(int(weight.count_nonzero()) for weight in layer.parameters() if weight.ndim == 2)


def fast_adam(parameters):
    return torch.optim.Adam(parameters, 0.02)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_layers": 2, "bidirectional": True}, {"gate_hidden": 32}, {"bias": False}, {"proj_size": 32}],
    ids=str,
)
def test_it_learns_with_the_share_asked_for_and_runs_narrow_and_sparse(batches, options, tmp_path, capsys):
    model = Echo(**options)
    before = count(model.lstm)
    small = leanlstm.nn.fit(model, batches, mse_loss, epochs=10, optimizer=fast_adam, grow_prune=0.25)
    assert count(model.lstm) == before
    assert 0.2 * before < count(small.lstm) <= 0.25 * before
    assert loss_on(small, batches) < 0.2 * loss_on(model, batches)

    network = Engine(small.lstm).network
    assert all(isinstance(found.factors[0], Sparse) for found in maps_of(network).values())
    if not options.keys() & {"proj_size", "bias"}:
        assert "80 units cut to 68, and grown to 72" in capsys.readouterr().err
        assert {cell.hidden for _, cell in network.cells()} == {72}
    x, fast = batches[0][0], leanlstm.accelerate(small)
    torch.testing.assert_close(fast(x), small(x), rtol=0, atol=1e-5)
    state = tuple(map(torch.randn_like, small.lstm(x)[1]))
    for each in (fast, leanlstm.nn.convert(fast)):
        torch.testing.assert_close(each.lstm(x, state), small.lstm(x, state), rtol=0, atol=1e-5)
    fast.load_state_dict(model.state_dict())
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=1e-5)
    leanlstm.save(leanlstm.accelerate(small, Recipe(precision="int8")), tmp_path / "small.safetensors")
    loaded = leanlstm.load(tmp_path / "small.safetensors", like=Echo(**options))
    torch.testing.assert_close(loaded(x), small(x), rtol=0, atol=0.15)


def test_a_layer_that_the_loss_hardly_needs_keeps_fewer_weights(batches):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.loud, self.faint = Echo(), Echo()

        def forward(self, x):
            return self.loud(x) + 1e-4 * self.faint(x)

    small = leanlstm.nn.fit(Pair(), batches, mse_loss, epochs=2, grow_prune=0.2)
    whole = count(Echo().lstm)
    assert count(small.loud.lstm) + count(small.faint.lstm) <= 0.4 * whole
    assert 0.04 * whole < count(small.faint.lstm) < 0.08 * whole


def test_without_a_score_a_tenth_is_kept(batches):
    model = Echo()
    small = leanlstm.nn.fit(model, batches, mse_loss, epochs=2, grow_prune=True)
    assert count(small.lstm) / count(model.lstm) == pytest.approx(0.1, abs=0.01)


def test_a_cut_that_lowers_the_score_is_undone_and_halved(batches, capsys):
    model = Echo()
    least = 0.3 * count(model.lstm)
    small = leanlstm.nn.fit(
        model, batches, mse_loss, epochs=5, score=lambda each: float(count(each.lstm) >= least), grow_prune=True
    )
    assert least <= count(small.lstm) < 1.5 * least
    progress = capsys.readouterr().err
    assert "a cut of 70% took the score from 1 to 0, and is undone" in progress
    assert "a cut of 35%" in progress


@pytest.mark.parametrize("value", [0.0, 1.0, -0.5, 2, float("nan"), "yes", None])
def test_a_share_that_is_none_is_refused(batches, value):
    with pytest.raises(ValueError, match="grow_prune must be True, False or the share to keep"):
        leanlstm.nn.fit(Echo(), batches, mse_loss, grow_prune=value)


def test_what_cannot_be_pruned_is_refused_by_name(batches):
    frozen = Echo()
    frozen.lstm.bias_ih_l0.requires_grad_(False)
    cases = {"'lstm' holds factors": (Echo(rank=8), batches), "'lstm' is partly frozen": (frozen, batches)}
    for message, (model, train) in (cases | {"at least 20 steps": (Echo(), batches[:1])}).items():
        with pytest.raises(ValueError, match=message):
            leanlstm.nn.fit(model, train, mse_loss, grow_prune=True)
