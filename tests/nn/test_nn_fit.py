import math
from functools import partial

import numpy as np
import pytest
import torch
from factored_hosts import Regressor, assert_state, batches, copied_state, ranks
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils.rnn import pack_padded_sequence
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau
from torch.testing import assert_close

import leanlstm
from leanlstm.nn import LSTM, convert, fit
from leanlstm.nn.layers.ranks import Claim, share_budget


class Passes:
    """Re-iterable and without a length. Each pass is cut to the next of `sizes`, and then to the last of them."""

    def __init__(self, data, *sizes):
        self.data, self.sizes = data, [*sizes] or [len(data)]

    def __iter__(self):
        return iter(self.data[: self.sizes.pop(0) if len(self.sizes) > 1 else self.sizes[0]])


def multiply_adds(model):
    return sum(each.numel() for each in model.lstm.parameters() if each.ndim == 2)


def test_it_learns_with_a_third_of_the_work_and_goes_into_the_engine(capsys):
    model, (x, y) = Regressor(), batches(1)[0]
    before = copied_state(model)
    fitted = fit(model, Passes(batches(60)), mse_loss, epochs=8)
    assert mse_loss(fitted(x), y) < 0.1 * y.var()
    assert multiply_adds(fitted) <= multiply_adds(model) / 3
    assert isinstance(fitted.lstm, LSTM)
    assert not fitted.training
    assert all(each.grad is None for each in (*fitted.parameters(), *model.parameters()))
    assert_state(model, before)
    assert_close(leanlstm.accelerate(fitted)(x), fitted(x))

    rebuilt = convert(Regressor())
    rebuilt.load_state_dict(fitted.state_dict())
    assert_close(rebuilt(x), fitted(x))

    out, err = capsys.readouterr()
    assert not out
    assert "epoch 8/8" in err
    assert "ranks: lstm.weight_ih_l0" in err
    assert "\x1b" not in err


def test_a_terminal_gets_a_bar_and_stdout_stays_the_users(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    fit(Regressor(), batches(2), mse_loss, epochs=1, score=lambda model: print("mine") or 0)
    out, err = capsys.readouterr()
    assert set(out.splitlines()) == {"mine"}
    assert "━" in err


def test_without_decompose_it_is_the_plain_loop():
    model, data = Regressor(), batches()
    options = {"optimizer": partial(torch.optim.SGD, lr=0.1), "schedule": lambda optimizer, steps: None}
    fitted = fit(model, data, mse_loss, epochs=2, clip=0.5, decompose=False, **options)
    optimizer = options["optimizer"](model.parameters())
    for x, y in 2 * data:
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    assert_close(fitted.state_dict(), model.state_dict(), rtol=0, atol=1e-6)
    assert type(fitted.lstm) is nn.LSTM


@pytest.mark.parametrize("sizes", [(8,), (4, 8), (8, 1)])
def test_factories_are_called_for_each_phase_even_if_epochs_vary_in_length(sizes):
    counts, lengths = [], []

    def optimizer(parameters):
        counts.append(len(parameters))
        return torch.optim.Adam(parameters)

    def schedule(optimizer, steps):
        lengths.append(steps)
        return OneCycleLR(optimizer, 0.01, total_steps=steps)

    fitted = fit(Regressor(), Passes(batches(), *sizes), mse_loss, epochs=3, optimizer=optimizer, schedule=schedule)
    assert counts == [10, 10 + len(ranks(fitted))]
    assert sum(lengths) == 3 * sizes[0]


@pytest.mark.parametrize("winner", [3, 4])
def test_the_best_factored_state_is_kept(winner):
    states = []

    def score(model):
        assert not model.training
        assert not torch.is_grad_enabled()
        states.append(copied_state(model))
        return -abs(len(states) - 1 - winner) if ranks(model) else 1

    fitted = fit(Regressor(), batches(2), mse_loss, epochs=4, score=score)
    assert "lstm.weight_hh_l0" in states[0]
    assert_state(fitted, states[winner])


def test_the_mean_of_an_epoch_is_scored_and_does_not_disturb_training():
    model, data, seen = Regressor(), batches(3), []
    options = {"optimizer": partial(torch.optim.SGD, lr=0.1), "schedule": lambda *_: None, "decompose": False}
    fit(model, data, mse_loss, epochs=2, score=lambda model: seen.append(model.head.bias.item()) or 0, **options)
    steps = [fit(model, (2 * data)[:count], mse_loss, epochs=1, **options).head.bias.item() for count in range(1, 7)]
    assert seen == pytest.approx([np.mean(steps[:3]), steps[2], np.mean(steps[3:]), steps[5]])


def test_given_ranks_and_frozen_matrices_are_kept():
    model = Regressor(LSTM(6, 24, rank=12, batch_first=True))
    assert ranks(fit(model, batches(), mse_loss, epochs=1)) == ranks(model)
    model = Regressor()
    model.lstm.weight_hh_l0.requires_grad_(False)
    assert torch.equal(fit(model, batches(), mse_loss, epochs=1).lstm.weight_hh_l0, model.lstm.weight_hh_l0)


class Ragged(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.unused = nn.LSTM(6, 24, 2, bidirectional=True, proj_size=8), nn.LSTM(8, 16)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.lstm(packed, self.lstm(packed)[1])[1][0][-1, :, :1]


@pytest.mark.parametrize("wrap", [lambda *inputs: inputs, lambda x, lengths: {"lengths": lengths, "x": x}])
def test_tuples_dicts_packed_rows_and_a_single_step(wrap):
    data = [(wrap(x, torch.randint(1, 6, (16,))), y) for x, y in batches(4)]
    for train in (data, data[:1]):
        with torch.inference_mode():
            fitted = fit(Ragged(), train, mse_loss, epochs=1)
        assert {"lstm.weight_hh_l1_reverse", "unused.weight_hh_l0"} <= ranks(fitted).keys()


def test_truncation_keeps_the_directions_that_inputs_take():
    directions = torch.randn(2, 32)
    data = [(torch.randn(16, 5, 2) @ directions, torch.zeros(16, 1)) for _ in range(8)]
    model = Regressor(nn.LSTM(32, 32, batch_first=True))
    fitted = fit(model, data, mse_loss, epochs=1, optimizer=partial(torch.optim.SGD, lr=0.0))
    assert ranks(fitted)["lstm.weight_ih_l0"] < 16
    assert_close(fitted.lstm.weight_ih_l0 @ directions.T, model.lstm.weight_ih_l0 @ directions.T, rtol=0, atol=1e-3)


def test_the_budget_goes_where_the_spectrum_is_flat():
    claims = {
        "steep": Claim(512, 128, 0.5 ** np.arange(128)),
        "flat": Claim(512, 128, np.ones(128)),
        "narrow": Claim(512, 3, np.ones(3)),
    }
    assert share_budget(claims, 44_000) == {"steep": 8, "flat": 56}


def test_bad_batches():
    once = iter(batches())

    class Once:
        def __iter__(self):
            return once

    for train, kind, message in [
        (iter(batches()), TypeError, "iterator"),
        (Once(), ValueError, "exhausted"),
        ([], ValueError, "empty"),
        (None, TypeError, "must hold"),
        (torch.zeros(4, 2, 5, 6), TypeError, "pair"),
    ]:
        with pytest.raises(kind, match=message):
            fit(Regressor(), train, mse_loss)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"epochs": 0}, ValueError, "epochs"),
        ({"clip": -1}, ValueError, "clip"),
        ({"loss": lambda output, target: output - target}, TypeError, "one element"),
        ({"loss": lambda output, target: mse_loss(output.detach(), target)}, ValueError, "detached"),
        ({"loss": lambda output, target: output.sum() * math.nan}, RuntimeError, "epoch 1: the loss is nan"),
        ({"loss": lambda output, target: (0 * output).sqrt().sum()}, RuntimeError, "gradient is NaN"),
        ({"optimizer": partial(torch.optim.SGD, lr=1e4)}, RuntimeError, "diverged .* the loss rose"),
        ({"optimizer": torch.optim.Adam([nn.Parameter(torch.ones(1))])}, TypeError, r"function of \(parameters\)"),
        ({"optimizer": lambda _: torch.optim.Adam(Regressor().parameters())}, ValueError, "parameters given"),
        ({"schedule": lambda optimizer, _: ReduceLROnPlateau(optimizer)}, TypeError, "no argument"),
        ({"score": lambda model: 1 / 0}, RuntimeError, "score raised ZeroDivisionError after epoch 1"),
        ({"score": lambda model: math.nan}, ValueError, "score returned NaN"),
        ({"score": lambda model: None}, TypeError, "one number"),
    ],
)
def test_failures_are_named_and_harm_nothing(options, kind, message):
    model = Regressor()
    before = copied_state(model)
    with pytest.raises(kind, match=message):
        fit(model, batches(4), **({"loss": mse_loss, "epochs": 4} | options))
    assert type(model.lstm) is nn.LSTM
    assert model.training
    assert_state(model, before)


def test_late_divergence_returns_the_best_epoch_so_far():
    states = []

    def loss(output, target):
        return mse_loss(output, target) * (math.nan if len(states) == 5 else 1)

    with pytest.warns(UserWarning, match="diverged in epoch 4.*epoch 3 is returned"):
        fitted = fit(Regressor(), batches(2), loss, epochs=4, score=lambda m: states.append(copied_state(m)) or 0)
    assert_state(fitted, states[-1])


def test_a_tie_is_refused_before_any_training():
    model = Regressor()
    model.lstm.weight_hh_l1 = model.lstm.weight_hh_l0
    with pytest.raises(ValueError, match="tied"):
        fit(model, batches(), lambda *_: pytest.fail("trained"))
    fitted = fit(model, batches(), mse_loss, epochs=1, decompose=False)
    assert fitted.lstm.weight_hh_l1 is fitted.lstm.weight_hh_l0


def test_what_would_train_wrongly_is_refused():
    extra, model = nn.Parameter(torch.ones(1)), Regressor()
    with pytest.raises(ValueError, match="and no others"):
        fit(model, batches(), mse_loss, optimizer=lambda given: torch.optim.SGD([*given, extra]))
    model.words = nn.Embedding(3, 2, sparse=True)
    with pytest.raises(ValueError, match="words has sparse gradients"):
        fit(model, batches(), mse_loss)


def test_a_loader_of_several_inputs():
    data = torch.utils.data.DataLoader([((torch.ones(2), torch.ones(3)), torch.zeros(1))] * 4, 2)
    model = fit(nn.Bilinear(2, 3, 1), data, mse_loss, epochs=300, decompose=False)
    assert model(torch.ones(2), torch.ones(3)).abs() < 0.01
