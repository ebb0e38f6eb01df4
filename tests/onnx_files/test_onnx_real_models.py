from pathlib import Path

import deployed
import numpy as np
import pytest
from onnx_cases import forced

import leanlstm

SHARED = Path(__file__).resolve().parents[3] / "shared"
pytestmark = pytest.mark.skipif(not (SHARED / "models").is_dir(), reason="other people's models are not in ../shared")


def test_they_match_onnx_runtime_over_whole_clips_and_words():
    soundfile = pytest.importorskip("soundfile")
    clip, _ = soundfile.read(min((SHARED / "data/librispeech_clips").rglob("*.flac")), dtype="float32")
    for path, drive in deployed.drivers(SHARED / "models", clip).items():
        session = forced(path)
        found = leanlstm.inspect(session)
        assert found.fast
        assert not found.skipped
        assert len(found.modules) == len(leanlstm.inspect(path).modules)
        np.testing.assert_allclose(drive(session), drive(deployed.stock(path)), rtol=1e-4, atol=1e-4, err_msg=path.name)


@pytest.mark.parametrize("name", ["dtln/model_2.onnx", "silero-vad/silero_vad_6.3.onnx"])
def test_cells_that_are_spelled_out_are_read(name):
    found = leanlstm.inspect(SHARED / "models" / name)
    assert [entry.kind[-4:] for entry in found.modules] == ["128)"] * 2
    assert not found.skipped
