"""LSTMs of Neural Amp Modeler."""

import json

import numpy as np
import pytest
from nam_files import nam_file, played

import leanlstm
from leanlstm.cli import main


@pytest.mark.parametrize(("hidden", "layers"), [(20, 1), (7, 3)])
def test_a_file_plays_in_blocks_of_any_size_from_its_own_first_state(hidden, layers, tmp_path, rng):
    path, audio = nam_file(tmp_path / "amp.nam", hidden, layers), rng.uniform(-1, 1, 200).astype(np.float32)
    stream = leanlstm.Model(path).stream()
    found = np.concatenate([stream(block) for block in np.split(audio, [1, 2, 66, 70])])
    np.testing.assert_allclose(found, played(path, audio), atol=2e-5)


def test_a_file_that_an_editor_saved_is_the_same(tmp_path):
    path, audio = nam_file(tmp_path / "amp.nam"), np.ones(5)
    text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "AMP 2.NAM").write_bytes(text.encode("utf-8-sig"))
    np.testing.assert_array_equal(*(leanlstm.Model(each).stream()(audio) for each in (path, tmp_path / "AMP 2.NAM")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "WaveNet"}, "'WaveNet'"),
        ({"weights": [0.5] * 30}, "needs 1821 finite weights"),
        ({"config": {"hidden_size": 20}}, "lacks 'num_layers'"),
        ({"config": {"input_size": 3, "hidden_size": 20, "num_layers": 1}}, "parameters beside the audio"),
        ({"config": {"hidden_size": 20, "num_layers": 10**12}}, "fit its weights"),
    ],
)
def test_another_kind_of_file_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        leanlstm.Model(nam_file(tmp_path / "amp.nam", **changes))


def test_the_command_line_speeds_a_file_up(tmp_path, rng):
    path, audio = nam_file(tmp_path / "amp.nam"), rng.uniform(-1, 1, (40, 64)).astype(np.float32)
    np.save(tmp_path / "x.npy", audio)
    command = ["optimize", path, "--samples", tmp_path / "x.npy", "--minutes", 0.02, "-o", tmp_path / "fast"]
    assert main(list(map(str, command))) == 0
    np.testing.assert_allclose(leanlstm.load(tmp_path / "fast").stream()(audio[0]), played(path, audio[0]), atol=0.05)
