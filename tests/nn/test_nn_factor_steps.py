"""The pace at which `fit` trains the factors that it makes."""

from copy import deepcopy
from itertools import count

import pytest
import torch
from factored_hosts import Regressor, assert_state, batches, ranks
from torch.nn.functional import mse_loss
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

from leanlstm.nn import LSTM, fit
from leanlstm.nn.train.factor_steps import scale_gradients, scaled_step
from leanlstm.nn.train.plateau import Plateau

OPTIMIZERS = [torch.optim.SGD, torch.optim.Adam]


def moved(kind, lengths, device="cpu"):
    """How one step changes a matrix whose factors have orthogonal directions of these lengths."""
    generator = torch.Generator().manual_seed(0)
    left, right, gradient = (torch.randn(12, 12, generator=generator).double() for _ in range(3))
    left, right = torch.linalg.qr(left).Q[:, :3], torch.linalg.qr(right).Q[:3]
    lengths = torch.tensor(lengths).double()
    down, up = (each.to(device).requires_grad_() for each in (lengths[:, None] * right, left * lengths))
    before = (up @ down).detach()
    (up @ down).backward(gradient.to(device))
    scale_gradients([(down, up)])
    with scaled_step([(down, up)]):
        kind([down, up], lr=1e-6).step()
    return (up @ down).detach() - before


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_matrix_moves_alike_however_far_it_has_grown(kind):
    assert_close(moved(kind, [30, 5, 2]), moved(kind, [1, 1, 1]), rtol=0, atol=1e-10)
    assert moved(kind, [1, 1, 1]).abs().mean() > 1e-7


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_directions_of_no_length_take_no_leap(kind):
    assert moved(kind, [1, 1e-9, 0]).abs().max() < 1e-5


def test_nothing_strays_to_the_cpu():
    assert moved(torch.optim.SGD, [3, 2, 1], "meta").is_meta


@pytest.mark.parametrize(
    ("losses", "reached"),
    [
        ([9, 4, 3, 3], True),
        ([9, 4, 3, 1], False),
        ([1, 1, 2, 3], True),
        ([0, -4, -5, -5], True),
        ([0, -1, -2, -4], False),
        ([0, 0, 0, 0], False),
        ([1, 1], False),
        ([], False),
    ],
)
def test_a_plateau_is_a_loss_that_has_not_halved(losses, reached):
    plateau = Plateau()
    for step, loss in enumerate(losses):
        plateau.note(loss, step, len(losses))
    assert plateau.reached is reached


def falling(by):
    """A loss with the gradient of the squared error, and a value that each step multiplies by `by`."""
    steps = count()

    def loss(output, target):
        error = mse_loss(output, target)
        return error - error.detach() + by ** next(steps)

    return loss


@pytest.mark.parametrize("settles", [True, False])
def test_after_a_plateau_the_rate_rises_quickly_and_falls_in_a_line(settles, capsys):
    rates = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])):
        fit(Regressor(), batches(20), falling(0.99 if settles else 0.8), epochs=4)
    assert rates[20] < rates[21] < rates[22]
    assert rates.index(rates[19], 20) == (22 if settles else 28)
    assert (rates[22:] == pytest.approx([rates[19] * left / 58 for left in range(58, 0, -1)])) is settles
    assert capsys.readouterr().err.count("the loss has settled") == settles


@pytest.mark.parametrize(
    ("by", "optimizer", "kept"), [(0.99, None, True), (0.8, None, False), (0.99, torch.optim.AdamW, False)]
)
def test_after_a_plateau_the_default_optimiser_keeps_the_other_moments(by, optimizer, kept):
    used = []
    with register_optimizer_step_pre_hook(lambda each, *_: used.append(each)):
        model = fit(Regressor(), batches(20), falling(by), epochs=4, optimizer=optimizer)
    for name, parameter in model.named_parameters():
        is_factor = name.endswith(("_up", "_down"))
        assert used[-1].state[parameter]["step"] == (80 if kept and not is_factor else 60), name


@pytest.mark.parametrize(("rank", "by", "slowed"), [(None, 1, True), (None, 0.5, False), (4, 1, False)])
def test_only_the_factors_that_fit_made_after_a_plateau_are_slowed(rank, by, slowed):
    model, seen = Regressor(LSTM(6, 24, batch_first=True, rank=rank)), []
    model.lstm.load_state_dict({name: 8 * each for name, each in model.lstm.state_dict().items()})
    data, options = batches(1), {"optimizer": lambda p: torch.optim.SGD(p, 0.01), "schedule": lambda *_: None}
    fit(model, data, falling(by), epochs=16, clip=None, score=lambda now: seen.append(deepcopy(now)) or 0, **options)
    mse_loss(seen[4](data[0][0]), data[0][1]).backward()
    before, after = (each.lstm.weight_hh_l0_up for each in seen[4:6])
    lengths = seen[4].lstm.weight_hh_l0_down.norm(dim=1)
    assert lengths.min() > 1.5
    assert_close(after, before - 0.01 * before.grad / (lengths**2 / 2 if slowed else 1), rtol=0, atol=1e-6)


class Unequal(torch.nn.Module):
    """Two like layers, of which one hardly reaches the output."""

    def __init__(self):
        super().__init__()
        self.loud = torch.nn.LSTM(6, 24, batch_first=True)
        self.faint = deepcopy(self.loud)

    def forward(self, x):
        return (self.loud(x)[0] + 0.01 * self.faint(x)[0])[:, -1].sum(1, keepdim=True)


@pytest.mark.parametrize("settles", [True, False])
def test_after_a_plateau_rank_goes_where_the_loss_depends_on_it(settles):
    loss = falling(0.99 if settles else 0.8)
    found = ranks(fit(Unequal(), batches(20), loss, epochs=4, optimizer=lambda p: torch.optim.SGD(p, 0.0)))
    loud, faint = (found[f"{name}.weight_hh_l0"] for name in ("loud", "faint"))
    assert loud > 4 * faint if settles else abs(loud - faint) <= 1


@pytest.mark.parametrize("stop", [1, 2, 4])
def test_a_resumed_job_keeps_its_pace(stop, tmp_path, capsys):
    model, data, calls = Regressor(), batches(2), count(1)
    whole = fit(model, data, mse_loss, epochs=8, score=lambda _: 0)
    assert "the loss has settled" in capsys.readouterr().err

    def score(_):
        return 0 / (next(calls) != stop + 1)

    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fit(model, data, mse_loss, epochs=8, score=score, checkpoint=tmp_path)
    assert_state(fit(model, data, mse_loss, epochs=8, score=score, checkpoint=tmp_path), whole.state_dict())
