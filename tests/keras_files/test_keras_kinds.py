"""GRU and SimpleRNN layers that Keras 3 wrote, against its outputs. saved/make_keras_kinds.py made both."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from keras_two import h5py

from leanlstm import Engine, FormatError, read_keras
from leanlstm.core.cells import GRU, GRU_RESET_FIRST, RNN_RELU, RNN_TANH

pytestmark = pytest.mark.filterwarnings("ignore:.*(left out|were assumed|may be one shard)")

SAVED = Path(__file__).with_name("saved")
KERAS = dict(np.load(SAVED / "kinds.npz"))
GRUS = ["gru", "first", "unbiased", "unbiased_first", "hard", "both", "unlike", "stacked", "mine"]
RNNS = ["simple", "relu", "soft", "simple_both", "simple_stack", "my_cell"]
SUBCLASSES = ["MyGru", "MyCell"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with zipfile.ZipFile(SAVED / "kinds.zip") as archive:
        archive.extractall(found := tmp_path_factory.mktemp("keras"))
    return found


@pytest.fixture(scope="module", params=["model.keras", "model.h5"])
def networks(request, folder):
    return read_keras(folder / request.param, subclasses=SUBCLASSES)


def assert_is_keras(network, name):
    for case, mask in (("whole", None), ("masked", KERAS["mask"])):
        y, state = Engine(network).run(KERAS["x"], mask=mask)
        np.testing.assert_allclose(y, KERAS[f"{name} {case} y"], atol=1e-5, err_msg=name)
        np.testing.assert_allclose(state.h, KERAS[f"{name} {case} h"], atol=1e-5, err_msg=name)
        assert state.c is None


@pytest.mark.parametrize("name", GRUS + RNNS)
def test_each_layer_matches_keras_with_and_without_a_mask(networks, name):
    assert_is_keras(networks[name], name)


def test_plain_layers_have_their_kind_and_no_variant(networks):
    for name, kind in {"gru": GRU, "first": GRU_RESET_FIRST, "simple": RNN_TANH, "relu": RNN_RELU}.items():
        assert (networks[name].kind, networks[name].layers[0][0].variant) == (kind, None)


def test_every_kind_is_read_and_the_rest_is_left_out_by_name(networks):
    assert [name for name in networks if name != "lstm"] == [*GRUS, *RNNS]
    assert next(iter(networks)) != "lstm" in networks
    assert set(networks.skipped) == {"mixed", "summed"}
    assert "GRU and LSTM" in networks.skipped["mixed"]
    assert "'sum'" in networks.skipped["summed"]
    assert "'gru': GRU, 3 inputs" in repr(networks)


def test_a_subclass_must_be_named(folder):
    skipped = read_keras(folder / "model.keras").skipped
    assert "subclasses=['MyGru']" in skipped["mine"]
    assert "subclasses=['MyCell']" in skipped["my_cell"]


@pytest.mark.parametrize("file", ["model.weights.h5", "sharded.weights.json"])
def test_weights_alone_show_the_kind(folder, file):
    with pytest.warns(UserWarning, match="assumed.*simple.*: activation='tanh', go_backwards"):
        found = read_keras(
            folder / file,
            activation={"hard": "elu", "relu": "relu", "soft": "softsign"},
            recurrent_activation={"hard": "hard_sigmoid"},
            go_backwards={"hard": True, "relu": True},
            zero_output_for_mask={"soft": True},
            merge_mode={"summed": "sum"},
            subclasses=SUBCLASSES,
        )
    assert set(found.skipped) == {"unbiased", "unbiased_first", "mixed", "summed"}
    assert "reset_after" in found.skipped["unbiased"]
    for name in {*GRUS, *RNNS} - {*found.skipped, "simple_stack"}:  # whose cells differ in their activations
        assert_is_keras(found[name], name)


def test_a_simple_rnn_has_no_recurrent_activation(folder):
    with pytest.raises(ValueError, match="does not apply to the layer 'simple'"):
        read_keras(folder / "model.weights.h5", recurrent_activation={"simple": "sigmoid"})


def test_cells_that_a_model_steps_itself(folder):
    found = {network.kind: network for network in read_keras(folder / "stepper.weights.h5").values()}
    assert_is_keras(found[GRU], "one")
    assert_is_keras(found[RNN_TANH], "other")


def test_one_shard_is_refused(folder):
    with pytest.raises(FormatError, match="shards"):
        read_keras(folder / "sharded_00000.weights.h5")


def test_a_stack_of_unknown_order_is_left_out(folder, tmp_path):
    with h5py.File(path := shutil.copy(folder / "model.weights.h5", tmp_path), "r+") as file:
        file["layers/rnn/cell/cells"].move("gru_cell_1", "my_gru")
    assert "order" in read_keras(path, subclasses=SUBCLASSES).skipped["stacked"]


def test_a_renamed_cell_without_a_bias_may_end_a_shard(tmp_path):
    with h5py.File(path := tmp_path / "model.weights.h5", "w") as file:
        file.create_group("vars").attrs["name"] = "sequential"
        file.create_group("layers/rnn/cell/vars").attrs["name"] = "renamed"
        file["layers/rnn/cell/vars"].update({"0": np.ones((3, 2)), "1": np.ones((2, 2))})
    with pytest.warns(UserWarning, match="may be one shard.*no bias"):
        read_keras(path)
    with pytest.warns(UserWarning, match="may be one shard"):
        read_keras(path.rename(tmp_path / "epoch_00000.weights.h5"))
