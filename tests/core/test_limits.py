import json
import sys

import numpy as np
import pytest
from fresh_process import run_python

from leanlstm.core import Affine, LinearMap
from leanlstm.core.files import MODEL, Archive, write_archive
from leanlstm.core.maps.linear_map import Units

DENSE = {"kind": "dense", "values": "w"}
ARRAYS = {
    "w": np.ones((512, 512), np.float32),
    "bits": np.zeros(1 << 23, np.uint8),
    "none": np.zeros((0, 16, 4), np.float32),
    "column": np.ones((1 << 18, 1), np.float32),
    "bias": np.ones(1 << 18, np.float32),
    "places": np.arange(512, dtype=np.int32),
}
SPARSE = {"kind": "sparse", "shape": [1 << 16, 1 << 16], "gates": False, "values": "none", "kept": "bits"}


def manifest(part=None, tensors=None):
    return json.dumps({"parts": {"": part} if part else {}, "tensors": tensors or {}, "notes": {}})


MANIFESTS = {
    "one array many times": lambda: manifest({"kind": "affine", "map": [DENSE] * 20_000}),
    "one tensor under many names": lambda: manifest(tensors=dict.fromkeys(map(str, range(20_000)), "w")),
    "all zeros": lambda: manifest({"kind": "affine", "map": [SPARSE]}),
    "a long table": lambda: manifest({"kind": "network", "layers": [[{"table": "column", "bias": "bias"}]]}),
    "many entries": lambda: manifest({"kind": "network", "layers": [[]] * 4_000_000}),
    "wide": lambda: manifest({"kind": "affine", "map": [DENSE], "units": {"places": "places", "width": 1 << 30}}),
    "deep": lambda: "[" * 100_000 + "]" * 100_000,
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on memory and time")
def test_a_small_file_that_asks_for_much_is_refused_under_a_cap(tmp_path):
    for name, text in MANIFESTS.items():
        (tmp_path / name).write_bytes(MODEL.seal(text(), ARRAYS))
    code = """
        import pathlib, resource, sys
        import leanlstm
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        for path in pathlib.Path(sys.argv[1]).iterdir():
            try:
                leanlstm.load(path)
            except leanlstm.FormatError as error:
                print(error)
    """
    lines = run_python(code, tmp_path).splitlines()
    assert len(lines) == len(MANIFESTS)
    assert all("the limit" in line or "nested too deeply" in line for line in lines), lines


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    part = Affine(LinearMap.of(ARRAYS["w"]), units=Units(ARRAYS["places"], 1 << 21))
    with pytest.raises(ValueError, match=r"not saved.*2,097,152 units"):
        write_archive(Archive({"": part}), tmp_path / "model")
    assert not list(tmp_path.iterdir())
