"""Whole Keras models in the engine, against what Keras gave; see saved/make_whole.py."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import leanlstm
from leanlstm import Model
from leanlstm.cli import main
from leanlstm.graph import reference

h5py = pytest.importorskip("h5py")

IN_BOTH = ["forecaster", "classifier", "denoiser", "attention", "nested"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    for name, inner in (("whole", ""), ("layers", "layers")):
        with zipfile.ZipFile(Path(__file__).parent / f"saved/{name}.zip") as archive:
            archive.extractall(folder / inner)
    return folder


def assert_is_keras(model, path):
    arrays = list(np.load(path.with_suffix(".npz")).values())
    inputs, expected = arrays[: len(model.inputs)], arrays[len(model.inputs) :]
    found = model(*inputs)
    feeds = {port.name: each.astype(port.dtype) for port, each in zip(model.inputs, inputs, strict=True)}
    for outputs in (found if isinstance(found, tuple) else [found], reference.run(model.graph, feeds)):
        for ours, theirs in zip(outputs, expected, strict=True):
            assert ours.shape == theirs.shape
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


def edited(source, target, edit):
    with h5py.File(shutil.copy(source, target), "r+") as file:
        edit(config := json.loads(file.attrs["model_config"]))
        file.attrs["model_config"] = json.dumps(config)
    return target


@pytest.mark.parametrize(
    "name",
    [
        *(f"{name}.keras" for name in [*IN_BOTH, "masks", "own_mask", "windows", "shared", "masked_sum"]),
        *(f"{name}.h5" for name in IN_BOTH),
        *(f"layers/{name}.{kind}" for name in ("convolutions", "attention", "others") for kind in ("keras", "h5")),
    ],
)
def test_it_gives_what_keras_gave(folder, tmp_path, name):
    leanlstm.save(Model(folder / name), tmp_path / "model.safetensors")
    assert_is_keras(leanlstm.load(tmp_path / "model.safetensors"), folder / name)


def test_calls_as_keras_2_writes_them(folder, tmp_path):
    def edit(config):
        for layer in config["config"]["layers"]:
            layer["inbound_nodes"] = [
                [[*each["config"]["keras_history"], {}] for each in np.ravel(node["args"])]
                for node in layer["inbound_nodes"]
            ]

    model = Model(edited(folder / "attention.h5", tmp_path / "two.h5", edit))
    assert_is_keras(model, folder / "attention")


def test_a_stream_carries_the_state_that_a_model_returns(folder):
    model = Model(folder / "denoiser.keras", state={"lstm": "h", "lstm_1": "c"})
    x, stream = np.random.default_rng(0).standard_normal((1, 12, 4)), model.stream()
    _, h, c = model(x[:, :5], *np.zeros((2, 1, 5)))
    stream(x[:, :5])
    np.testing.assert_array_equal(stream(x[:, 5:]), model(x[:, 5:], h, c)[0])


def test_what_is_not_supported_is_refused_by_name(folder):
    with pytest.raises(ValueError, match="the layer 'mine' is not supported: it is a Lambda"):
        Model(folder / "lambdas.keras")


def test_a_stateful_layer_carries_its_state(folder):
    stream, x = Model(folder / "stateful.keras").stream(), np.random.default_rng(0).standard_normal((2, 3, 9, 4), "f")
    (network,) = leanlstm.read_keras(folder / "stateful.keras").values()
    expected, _ = leanlstm.Engine(network).run(np.concatenate(x.swapaxes(1, 2)))
    np.testing.assert_allclose([stream(each) for each in x], expected[8::9], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"data_format": "channels_first"}, "its data_format is"),
        ({"tilt": 3}, "the option 'tilt'"),
        ({"activation": "sparsemax"}, "'sparsemax'"),
    ],
)
def test_an_option_that_would_change_the_result_is_refused(folder, tmp_path, options, reason):
    path = edited(
        folder / "forecaster.h5", tmp_path / "a.h5", lambda c: c["config"]["layers"][1]["config"].update(options)
    )
    with pytest.raises(ValueError, match=reason):
        Model(path)


def test_a_layer_that_feeds_itself_is_damage(folder, tmp_path):
    def edit(config):
        last = config["config"]["layers"][-1]
        last["inbound_nodes"] = [[[last["name"], 0, 0, {}]]]

    with pytest.raises(leanlstm.FormatError, match="damaged"):
        Model(edited(folder / "attention.h5", tmp_path / "loop.h5", edit))


def test_the_commands_take_a_whole_model(folder, tmp_path, capsys):
    x, file = np.random.default_rng(0).standard_normal((30, 40, 4), np.float32), tmp_path / "fast.safetensors"
    np.save(samples := tmp_path / "samples.npy", x)

    def run(*words):
        assert main([*map(str, words), "--samples", str(samples), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert run("optimize", folder / "forecaster.keras", "-o", file, "--minutes", 0.1)["error"] < 0.02
    np.testing.assert_allclose(leanlstm.load(file)(x), Model(folder / "forecaster.keras")(x), atol=0.05)
    assert run("inspect", folder / "forecaster.keras")["verdict"]["obstacle"] is None
    assert run("inspect", file)["verdict"]["shares"]["recurrent layers"] > 0
    assert run("bench", folder / "forecaster.keras")["errors"]["int8"] > 0
    assert run("bench", file)["seconds"]["saved"] > 0
