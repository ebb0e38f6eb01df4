"""Files that Keras 3 wrote, against the outputs that it computed. saved/make_keras_files.py made both."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from random_networks import assert_close

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.core import reference
from leanlstm.formats.keras import read_keras

pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("ignore:.*(left out|were assumed)")

SAVED = Path(__file__).with_name("saved")
KERAS = dict(np.load(SAVED / "outputs.npz"))
USABLE = ["plain", "zeros", "hard", "backwards", "stateful", "both", "unlike", "cell", "stacked", "mine", "inner/deep"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with zipfile.ZipFile(SAVED / "models.zip") as archive:
        archive.extractall(found := tmp_path_factory.mktemp("keras"))
    return found


@pytest.fixture(scope="module", params=["model.keras", "model.h5"])
def networks(request, folder):
    return read_keras(folder / request.param, subclasses=["Mine"])


def recorded(name, case):
    y, h, c = (KERAS[f"{name} {case} {key}"] for key in "yhc")
    return y, (h, c)


def assert_is_keras(network, name):
    state = recorded(name, "whole")[1] if name == "stateful" else None
    for run in (Engine(network).run, lambda x, state, mask: reference.run(network, x, state, mask)):
        assert_close(run(KERAS["x"], None, mask=None), recorded(name, "whole"))
        assert_close(run(KERAS["x"], state, mask=KERAS["mask"]), recorded(name, "masked"))


@pytest.mark.parametrize("name", USABLE)
def test_each_layer_matches_keras_with_and_without_a_mask(networks, name):
    assert_is_keras(networks[name], name)


@pytest.mark.parametrize("file", ["model.keras", "model.h5"])
def test_what_is_left_out_is_named(folder, file):
    with pytest.warns(UserWarning, match="left out.*'gelu'") as caught:
        found = read_keras(folder / file)
    assert "dense" not in str(caught[0].message)
    assert [name for name in found if name != "gru"] == [name for name in USABLE if name != "mine"]
    assert "gru" in found
    reasons = {"mine": "subclasses=['Mine']", "gelu": "'gelu'", "summed": "'sum'", "unequal": "widths"}
    assert set(found.skipped) == {*reasons, "dense"}
    for name, reason in reasons.items():
        assert reason in found.skipped[name]
        assert found.skipped[name] in repr(found)


def test_weights_alone_take_their_settings_from_the_caller(folder):
    with pytest.warns(UserWarning, match="assumed.*keras_version='3'"):
        found = read_keras(
            folder / "model.weights.h5",
            activation={"zeros": "softsign", "hard": "elu", "backwards": "leaky_relu"},
            recurrent_activation={"hard": "hard_sigmoid"},
            go_backwards={"backwards": True},
            zero_output_for_mask={"zeros": True},
            merge_mode={"summed": "sum"},
        )
    assert set(found.skipped) == {"mine", "unequal", "summed", "dense"}
    for name in ("plain", "zeros", "hard", "backwards", "both", "inner/deep"):
        assert_is_keras(found[name], name)


def test_the_caller_can_give_a_missing_version(folder):
    found = read_keras(folder / "model.weights.h5", recurrent_activation="hard_sigmoid", keras_version="2")
    assert found["hard"].layers[0][0].variant.activations[0].alpha == 0.2


@pytest.mark.parametrize(
    ("file", "options"),
    [("model.keras", {"activation": "relu"}), ("model.weights.h5", {"activation": {"typo": "relu"}})],
)
def test_an_argument_that_applies_to_nothing_is_an_error(folder, file, options):
    with pytest.raises(ValueError, match="activation= is only for what the file does not say"):
        read_keras(folder / file, **options)


def test_output_options_survive_recipes_and_files(networks, tmp_path):
    leanlstm.save(Engine(networks["backwards"], Recipe("float16")), tmp_path / "saved.safetensors")
    engine = leanlstm.load(tmp_path / "saved.safetensors")
    assert_close(engine.run(KERAS["x"], mask=KERAS["mask"]), recorded("backwards", "masked"), 2e-3)
    assert engine.run(KERAS["x"][:0], mask=KERAS["mask"][:0])[0].shape == (0, 4, 2)


def test_output_options_of_version_1_open_for_ever():
    engine = leanlstm.load(SAVED.parents[1] / "data" / "version-1-keras-outputs.safetensors")
    assert_close(engine.run(KERAS["x"], mask=KERAS["mask"]), recorded("backwards", "masked"))


def test_a_stateful_layer_is_a_stream(networks):
    stream = Engine(networks["stateful"]).stream()
    y = np.concatenate([stream.run(KERAS["x"][:2]), stream.run(KERAS["x"][2:])])
    assert_close((y, stream.state), recorded("stateful", "whole"))


def test_pytorch_refuses_repeated_outputs_by_name(networks, tmp_path):
    torch = pytest.importorskip("torch")
    leanlstm.save(networks["plain"], tmp_path / "saved.safetensors")
    with pytest.raises(ValueError, match="outputs repeated on masked steps, which PyTorch's LSTM lacks"):
        leanlstm.load(tmp_path / "saved.safetensors", like=torch.nn.LSTM(3, 2))
