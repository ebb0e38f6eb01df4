"""The pace at which `fit` trains the factors that it makes."""

from copy import deepcopy

import pytest
import torch
from factored_hosts import Regressor, batches
from torch.nn.functional import mse_loss
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

from leanlstm.nn import LSTM, fit
from leanlstm.nn.train.factor_steps import scale_gradients, scaled_step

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


def test_the_rate_has_one_peak():
    rates = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: rates.append(optimizer.param_groups[0]["lr"])):
        for decompose in (True, False):
            fit(Regressor(), batches(20), mse_loss, epochs=4, decompose=decompose)
    assert rates[19] == max(rates)
    assert rates[20] < rates[21] < rates[22]
    assert rates[22:80] == pytest.approx(rates[102:])


@pytest.mark.parametrize("own", [True, False])
def test_only_the_factors_that_fit_made_are_slowed(own):
    model, seen = Regressor(LSTM(6, 24, batch_first=True, rank=4 if own else None)), []
    model.lstm.load_state_dict({name: 8 * each for name, each in model.lstm.state_dict().items()})
    data, options = batches(1), {"optimizer": lambda p: torch.optim.SGD(p, 0.01), "schedule": lambda *_: None}
    fit(model, data, mse_loss, epochs=2, clip=None, score=lambda now: seen.append(deepcopy(now)) or 0, **options)
    mse_loss(seen[0](data[0][0]), data[0][1]).backward()
    before, after = (each.lstm.weight_hh_l0_up for each in seen)
    lengths = seen[0].lstm.weight_hh_l0_down.norm(dim=1)
    assert lengths.min() > 1.5
    assert_close(after, before - 0.01 * before.grad / (1 if own else lengths**2), rtol=0, atol=1e-6)
