"""The search's optimiser, with and without an eigenbasis."""

import pytest
import torch

from leanlstm.nn.train.adam import Adam
from leanlstm.nn.train.eigenbasis import Eigenbasis


def fitted(x, y, *, rotates, steps=300):
    weight = torch.zeros(y.shape[1], x.shape[1])
    optimizer = Adam({weight: 1.0}, rotates=rotates)
    for step in range(steps):
        weight.grad = (x @ weight.T - y).T @ x
        optimizer.rate = 0.02 * (1 - step / steps)
        optimizer.update(float(weight.grad.norm()))
    return weight


def test_rotating_copes_with_inputs_that_move_together():
    mixing = torch.linalg.qr(torch.randn(24, 24))[0] * torch.logspace(0, -2, 24)[:, None]
    x, wanted = torch.randn(200, 24) @ mixing, torch.randn(12, 24)
    plain, rotated = ((fitted(x, x @ wanted.T, rotates=each) - wanted).norm() for each in (False, True))
    assert rotated < plain / 4


def test_no_gradient_moves_nothing():
    assert not fitted(torch.zeros(5, 6), torch.zeros(5, 4), rotates=True, steps=45).any()


def test_a_row_without_a_gradient_neither_decays_nor_turns():
    weight, idle = torch.ones(8, 6), torch.arange(8) < 3
    optimizer = Adam({weight: 1.0}, rotates=True, decay=0.5)
    optimizer.rate = 0.02
    for _ in range(45):
        weight.grad = torch.randn(8, 6) * ~idle[:, None]
        optimizer.update(float(weight.grad.norm()))
    assert torch.equal(weight.eq(1).all(1), idle)


def test_the_mean_is_the_same_matrix_after_a_turn():
    basis, mean, square = Eigenbasis(torch.Size((6, 4))), torch.randn(6, 4), torch.rand(6, 4)
    basis.follow(torch.randn(6, 4), mean, square)
    plain, before = basis.unrotated(mean), mean.clone()
    for _ in range(45):
        basis.follow(torch.randn(6, 4), mean, square)
    assert not torch.allclose(mean, before)
    torch.testing.assert_close(basis.unrotated(mean), plain)


@pytest.mark.parametrize(
    ("shape", "axes"), [((192, 48), [0, 1]), ((512, 128), [1]), ((10_000, 128), []), ((1, 9), [1]), ((64,), [])]
)
def test_only_short_axes_of_small_matrices_are_rotated(shape, axes):
    assert Eigenbasis(torch.Size(shape)).axes == axes
