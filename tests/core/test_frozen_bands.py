"""A file with bands, fast activations and a dropped layer must keep its numbers. Never write it anew."""

from pathlib import Path

import numpy as np

from leanlstm.core.files import read_archive
from leanlstm.core.network import fast_maps
from leanlstm.runtime import pack


def test_it_opens_whole_and_gives_what_it_gave(isa):
    archive = read_archive(Path(__file__).parents[1] / "data/version-1-bands.safetensors")
    network, head = archive.parts["lstm"], archive.parts["head"]
    assert (network.spare_layers, list(fast_maps(network))) == (1, ["l0.recurrent"])
    assert sorted(set(head.map.banded.ranks)) == [2, 4, 8]
    y, state = pack(network).run(archive.tensors["x"])
    assert not state.h[1].any()
    np.testing.assert_allclose(pack(head).run(y), archive.tensors["y"], atol=2e-3)
