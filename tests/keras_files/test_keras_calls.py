"""Masks, arguments and classes, against what each release of Keras gave; see saved/make_calls.py."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from keras_two import layer, random_weights, scoped, write
from test_keras_whole import assert_is_keras, edited

import leanlstm
from leanlstm import Model

RELEASES = ["2.15.0", "3.3.3", "3.10.0", "3.13.2", "3.15.1", "3.16.0"]
IN_BOTH = [f"{release}/{{}}.{suffix}" for release in ("2.15.0", "3.16.0") for suffix in ("keras", "h5")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    for release in (*RELEASES, "3.2.1"):
        with zipfile.ZipFile(Path(__file__).parent / f"saved/calls-{release}.zip") as archive:
            archive.extractall(folder / release)
    return folder


def refusal(path):
    with pytest.raises(ValueError, match="cannot run wholly") as caught:
        Model(path)
    assert not isinstance(caught.value, leanlstm.FormatError)
    return str(caught.value)


def with_last_layer(folder, tmp_path, edit):
    return edited(folder / "3.16.0/options.h5", tmp_path / "a.h5", lambda config: edit(config["config"]["layers"][-1]))


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", ["mask_ends", "explicit_mask", "initial_state", "merges"])
def test_masks_go_where_the_release_sends_them(folder, release, name):
    assert_is_keras(Model(path := folder / release / f"{name}.keras"), path)


@pytest.mark.parametrize("file", IN_BOTH)
@pytest.mark.parametrize("name", ["constants", "options"])
def test_constants_and_options_are_computed(folder, file, name):
    assert_is_keras(Model(path := folder / file.format(name)), path)


@pytest.mark.parametrize("file", IN_BOTH)
def test_own_classes_with_stock_names_are_all_refused(folder, file):
    message = refusal(folder / file.format("refused_classes"))
    for name in ("dense", "lstm", "cell", "both", "each", "stack", "leaky", "policy"):
        assert f"the layer '{name}' is not supported" in message
    assert "mine>Dense" in message
    assert "'stock'" not in message


@pytest.mark.parametrize("file", IN_BOTH)
def test_read_keras_leaves_out_own_classes_with_stock_names(folder, file):
    path, lost = folder / file.format("refused_classes"), {"cell", "both", "leaky", "policy"}
    with pytest.warns(UserWarning, match="left out"):
        plain, trusted = leanlstm.read_keras(path), leanlstm.read_keras(path, subclasses="LSTM")
    assert {"lstm", *lost} <= plain.skipped.keys()
    assert "stock" in plain
    assert "lstm" in trusted
    assert lost <= trusted.skipped.keys()


@pytest.mark.parametrize("file", IN_BOTH)
def test_a_refusal_lists_every_obstacle(folder, file):
    message = refusal(folder / file.format("refused_calls"))
    for reason in ("'noisy'", "training=True", "'remasked'"):
        assert reason in message
    assert ("SlicingOpLambda" in message) == file.startswith("2")
    assert message.count("is not supported") == 2 + file.startswith("2")


def test_calls_that_keras_misnumbered_are_refused(folder):
    assert "'twice' is not supported: it is called several times" in refusal(folder / "3.2.1/refused_shared.keras")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda last: last["inbound_nodes"][0]["kwargs"].update(constants=[1.0]), "called with 'constants'"),
        (lambda last: last["inbound_nodes"][0]["kwargs"].update(initial_state=0.5), "one matrix for each state"),
        (lambda last: last["inbound_nodes"][0]["args"].extend([None] * 4), "5 positional arguments"),
        (lambda last: last["config"].update(tilt=False), "option 'tilt'"),
        (lambda last: last["config"].update(dtype="int8_from_float32"), "dtype policy is int8_from_float32"),
    ],
)
def test_nothing_in_a_call_is_passed_over(folder, tmp_path, edit, reason):
    assert reason in refusal(with_last_layer(folder, tmp_path, edit))


def test_an_option_that_is_not_set_is_no_obstacle(folder, tmp_path):
    path = with_last_layer(folder, tmp_path, lambda last: last["config"].update(tilt=None))
    assert_is_keras(Model(path), folder / "3.16.0/options")


def test_a_long_chain_is_not_damage(folder, tmp_path):
    def edit(config):
        model = config["config"]
        for at in range(2000):
            node = {"args": [model["output_layers"][0]], "kwargs": {}}
            model["layers"].append({**layer("Dropout", f"link_{at}"), "name": f"link_{at}", "inbound_nodes": [node]})
            model["output_layers"][0] = [f"link_{at}", 0, 0]

    path = folder / "3.16.0/constants.h5"
    assert_is_keras(Model(edited(path, tmp_path / "long.h5", edit)), path)


def test_a_frozen_kernel_is_listed_after_its_bias(rng, tmp_path):
    kernel, bias, x = (rng.standard_normal(shape, np.float32) for shape in ((2, 2), 2, (3, 2)))
    dense = layer("Dense", "dense", units=2, batch_input_shape=[None, 2])
    path = write(tmp_path / "a.h5", {"dense": {"dense/bias:0": bias, "dense/kernel:0": kernel}}, [dense])
    np.testing.assert_allclose(Model(path)(x), x @ kernel + bias, atol=1e-6)


def test_a_negative_id_counts_from_the_end_only_where_keras_does_that(folder):
    ids, *others = list(np.load(folder / "3.16.0/merges.npz").values())[:3]
    model, negative = Model(folder / "3.16.0/merges.keras"), np.where(ids > 0, ids - 9, 0)
    np.testing.assert_array_equal(model(negative, *others)[0], model(ids, *others)[0])
    with pytest.raises(ValueError, match="cannot be negative"):
        Model(folder / "2.15.0/merges.keras")(negative, *others)


@pytest.mark.parametrize(("version", "repeats"), [("2.2.4", True), ("2.2.4-tf", False)])
def test_bidirectional_repeats_its_outputs_on_masked_steps_outside_tensorflow(rng, tmp_path, version, repeats):
    weights = scoped("both/forward_lstm", random_weights(rng)) | scoped("both/backward_lstm", random_weights(rng))
    both = layer("Bidirectional", "both", layer=layer("LSTM", "lstm", return_sequences=True))
    stack = [layer("Masking", "masking", batch_input_shape=[None, None, 3]), both]
    x = rng.standard_normal((1, 3, 3), np.float32) * np.float32([[1], [0], [1]])
    (y,) = Model(write(tmp_path / "a.h5", {"masking": {}, "both": weights}, stack, version))(x)
    np.testing.assert_array_equal(y[1], np.r_[y[0, :2], y[2, 2:]] * repeats)
