"""The arrays that the training kernels are given."""

import weakref

import numpy as np
import pytest
import torch

from leanlstm.nn import GRU, LSTM
from leanlstm.nn.backends.fused import as_rows
from leanlstm.runtime.training import aligned

LAYOUTS = {
    "plain": lambda x: x,
    "parameter": torch.nn.Parameter,
    "rows apart": lambda x: x[1::2, 1:],
    "transposed": lambda x: x.T,
    "lone feature": lambda x: x.T[:, :1],
    "expanded": lambda x: x[:1, :1].expand(6, 4),
    "lazily negated": lambda x: torch.complex(x, x).conj().imag,
    "unaligned": lambda x: torch.frombuffer(bytearray(b"0" + x.numpy().tobytes()), dtype=x.dtype, offset=1).view(6, 4),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_have_the_tensors_values_and_adjacent_features(layout):
    tensor = LAYOUTS[layout](torch.arange(24.0).reshape(6, 4))
    rows = as_rows(tensor)
    assert rows.tolist() == tensor.tolist()
    assert rows.flags.aligned
    assert rows.strides[-1] == 4 or rows.shape[-1] == 1


def test_a_view_is_no_copy_and_holds_its_memory_no_longer_than_it_lives():
    memory = np.zeros((3, 4), np.float32)
    alive, rows = weakref.ref(memory), as_rows(torch.from_numpy(memory))
    assert np.shares_memory(rows, memory)
    del memory
    assert alive() is not None
    del rows
    assert alive() is None


def test_aligned_arrays_start_on_a_cache_line():
    assert {aligned(rows, 3).ctypes.data % 64 for rows in range(1, 40)} == {0}


def test_the_memory_of_a_dead_array_is_used_again_and_that_of_a_living_one_is_not():
    first = aligned(1001, 333)
    address, tensor = first.ctypes.data, torch.from_numpy(first[1:])
    first[:] = 1
    del first
    second = aligned(1001, 333, zeroed=True)
    assert tensor.eq(1).all()
    del tensor
    third = aligned(1001, 333, zeroed=True)
    assert third.ctypes.data == address != second.ctypes.data
    assert not third.any()


def test_an_impossible_size_is_refused():
    with pytest.raises(MemoryError):
        aligned(1 << 62, 1 << 10)


@pytest.mark.parametrize("memory", ["full", "compact", "recompute"])
@pytest.mark.parametrize("options", [{}, {"proj_size": 5}, {"rank": 3}, {"bidirectional": True}, {"kind": GRU}])
def test_no_result_depends_on_what_reused_memory_held(memory, options):
    torch.manual_seed(0)
    options = dict(options)
    layer, x = options.pop("kind", LSTM)(7, 19, 2, memory=memory, **options), torch.randn(40, 3, 7, requires_grad=True)

    def results(stale):
        spares = [aligned(1, int(1.25**power)) for power in range(18, 50) for _ in range(4)]
        for each in spares:
            each[:] = stale
        del spares
        y = layer(x)[0]
        return [each.detach().clone() for each in (y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]))]

    torch.testing.assert_close(results(np.nan), results(0), rtol=0, atol=0)
