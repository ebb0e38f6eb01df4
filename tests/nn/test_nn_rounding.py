"""Gradients in four bits."""

import pytest
import torch

from leanlstm.nn.distributed.rounding import GROUP, SMALL, decode, encode, residual_for


def sent(gradient, residual):
    total = torch.zeros_like(gradient)
    assert not len(decode(*encode(gradient, residual), total))
    return total


def test_every_pair_of_levels_comes_back_exactly():
    pairs = torch.cartesian_prod(*2 * [torch.arange(-7.0, 8)])
    groups = pairs.repeat_interleave(GROUP // 2, 1)
    groups[:, 0] = 7
    gradient = groups.flatten() / 4
    assert sent(gradient, residual_for(gradient)).equal(gradient)


@pytest.mark.parametrize("size", [SMALL + 1, 40 * GROUP, 40 * GROUP + 77])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("share", [1, 0.3])
def test_what_is_not_sent_stays_owed(size, scale, share):
    torch.manual_seed(0)
    residual = residual_for(torch.empty(size))
    owed = torch.zeros(size, dtype=torch.float64)
    for _ in range(20):
        touched = (torch.rand(len(residual)) < share).repeat_interleave(GROUP)[:size]
        gradient = scale * torch.randn(size) * touched
        arrived = sent(gradient, residual)
        assert not arrived[~touched].any()
        owed += gradient - arrived
    torch.testing.assert_close(owed / scale, residual.flatten()[:size].double() / scale, rtol=0, atol=1e-5)
    assert owed.abs().max() < 0.4 * scale


def test_a_small_value_beside_large_ones_arrives_in_time():
    gradient = torch.tensor([1, 0.01]).repeat(SMALL)
    residual = residual_for(gradient)
    torch.testing.assert_close(sum(sent(gradient, residual) for _ in range(100)), 100 * gradient, rtol=0, atol=0.075)


def test_only_the_rows_that_an_embedding_looked_up_are_sent():
    table = torch.nn.Embedding(1000, GROUP)
    table(torch.tensor([3, 3, 700])).square().sum().backward()
    scales, codes = encode(table.weight.grad.flatten(), residual_for(table.weight))
    assert scales.nonzero().flatten().tolist() == [3, 700]
    assert codes.nbytes == GROUP


def test_each_value_of_a_small_tensor_keeps_its_own_size():
    gradient = torch.logspace(-20, 20, SMALL)
    torch.testing.assert_close(sent(gradient, residual_for(gradient)), gradient, rtol=2**-8, atol=0)


@pytest.mark.parametrize("size", [3, 2 * SMALL])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_divergence_is_not_rounded_away(size, value):
    gradient = torch.zeros(size)
    gradient[1] = value
    assert not sent(gradient, residual_for(gradient)).isfinite().all()


def test_values_too_small_for_a_scale_stay_finite():
    gradient = torch.full((2 * SMALL,), 1e-44)
    assert sent(gradient, residual_for(gradient)).abs().max() < 1e-37
