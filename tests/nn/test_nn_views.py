"""The arrays that the training kernels are given."""

import weakref

import numpy as np
import pytest
import torch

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
