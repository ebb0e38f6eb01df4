"""The matrix products of a training step."""

import pytest
import torch
from torch.nn import functional

from leanlstm.nn.backends.products import linear


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(210, 401, 77), (1, 2100, 2000), (9000, 1, 513), (7000, 700, 1)]
)
def test_a_linear_layer_has_pytorchs_outputs_and_two_derivatives(isa, rows, inputs, outputs):
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, requires_grad=True) for shape in [(1, rows, inputs), (outputs, inputs), outputs]
    )

    def found(function):
        y = function(x, weight, bias)
        first = torch.autograd.grad(y.square().mean(), [x, weight, bias], create_graph=True)
        return y, *first, *torch.autograd.grad(first[0].sum(), weight)

    for ours, theirs in zip(found(linear), found(functional.linear), strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    assert "Product" in linear(x, weight, bias).grad_fn.next_functions[0][0].next_functions[0][0].name()
    assert linear(x, weight).is_contiguous()


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    x, weight, found = torch.randn(301, 200), torch.randn(500, 200, requires_grad=True), []
    for threads in 1, 3:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.append([y := linear(x, weight), *torch.autograd.grad(y.square().sum(), weight)])
    torch.testing.assert_close(*found, rtol=0, atol=0)
