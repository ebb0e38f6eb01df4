"""Sharded weights are read whole or not at all, wherever a shard ends."""

import json
import shutil
import zipfile

import numpy as np
import pytest
from keras_two import h5py, layer, random_weights, run_lstm

from leanlstm import Engine, FormatError, read_keras
from leanlstm.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*were assumed", "error:.*may be one shard")

# The groups in the order in which Keras writes them, with their names. Those named lstm_cell hold weights.
MODELS = {
    "two layers": {"lstm": "a", "lstm/cell": "lstm_cell", "lstm_1": "b", "lstm_1/cell": "lstm_cell"},
    "bidirectional": {
        "bidirectional": "a",
        "bidirectional/backward_layer": "backward_lstm",
        "bidirectional/backward_layer/cell": "lstm_cell",
        "bidirectional/forward_layer": "forward_lstm",
        "bidirectional/forward_layer/cell": "lstm_cell",
    },
    "stacked": {
        "rnn": "a",
        "rnn/cell": "stacked_rnn_cells",
        "rnn/cell/cells/lstm_cell": "lstm_cell",
        "rnn/cell/cells/lstm_cell_1": "lstm_cell",
    },
}
X = np.random.default_rng(0).standard_normal((5, 3, 2), np.float32)


@pytest.fixture
def weights(rng):
    return [random_weights(rng, inputs=2), random_weights(rng, inputs=2)]


def save(folder, model, weights, cuts=(), stem="m"):
    """As Keras 3 does. A new shard begins before each weight whose number is in `cuts`."""
    files, listed, cells, count = [], {}, iter(weights), 0

    def begin_shard():
        files.append(h5py.File(folder / f"{stem}_{len(files):05}.weights.h5", "w"))

    begin_shard()
    files[0].create_group("vars").attrs["name"] = "sequential"
    for place, name in MODELS[model].items():
        files[-1].create_group(group := f"/layers/{place}/vars").attrs["name"] = name
        for key, value in enumerate(next(cells) if name == "lstm_cell" else ()):
            if count in cuts:
                begin_shard()
            files[-1][f"{group}/{key}"], count = value, count + 1
            listed.setdefault(group, {})[f"{stem}_{len(files) - 1:05}.weights.h5"] = None
    for file in files:
        file.close()
    total = sum(each.nbytes for cell in weights for each in cell)
    index = {"metadata": {"total_size": total}, "weight_map": {group: list(names) for group, names in listed.items()}}
    (path := folder / f"{stem}.weights.json").write_text(json.dumps(index, indent=4))
    return path


def assert_right(networks, model, weights):
    y, (first, second) = Engine(networks["a"]).run(X)[0], weights
    if model == "bidirectional":
        expected = np.concatenate([run_lstm(X, second), run_lstm(X[::-1], first)[::-1]], axis=2)
    else:
        y = Engine(networks["b"]).run(y)[0] if model == "two layers" else y
        expected = run_lstm(run_lstm(X, first), second)
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("cuts", [(1,), (2,), (3,), (4,), (5,), (1, 2, 3, 4, 5)], ids=str)
def test_the_index_is_read_and_a_shard_is_not(tmp_path, weights, model, cuts):
    assert_right(read_keras(save(tmp_path, model, weights, cuts)), model, weights)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for number, shard in enumerate(sorted(tmp_path.glob("*.h5"))):
        with pytest.raises(FormatError, match=rf"one of {len(cuts) + 1} shards; read .*m\.weights\.json"):
            read_keras(shard)
        with pytest.raises(FormatError, match=r"is one shard.*\.weights\.json"):
            read_keras(shutil.copy(shard, elsewhere))
        only_a_bias = not number and (cuts[0] == 5 or (cuts[0] == 2 and model != "bidirectional"))
        with pytest.raises(UserWarning if only_a_bias else FormatError, match="one shard"):
            read_keras(shutil.copy(shard, elsewhere / "renamed.weights.h5"))


def test_whole_files_that_look_like_shards_are_read(tmp_path, weights):
    index, shard = save(tmp_path, "two layers", weights), tmp_path / "m_00000.weights.h5"
    assert_right(read_keras(shard), "two layers", weights)
    index.unlink()
    with pytest.warns(UserWarning, match="may be one shard.*named as the first"):
        assert_right(read_keras(shard), "two layers", weights)
    assert_right(read_keras(shard := shard.rename(tmp_path / "epoch_00012.weights.h5")), "two layers", weights)
    with h5py.File(shard, "r+") as file:
        del file["layers/lstm/cell/vars/2"]  # use_bias=False, with a layer after it
    weights[0][2] = np.zeros(8)
    assert_right(read_keras(shard), "two layers", weights)


def test_shards_inside_an_archive_are_read(tmp_path, weights):
    save(tmp_path, "two layers", weights, (2, 4), "model")
    config = layer("Sequential", "model", layers=[layer("LSTM", name, units=2) for name in "ab"])

    def archived(*files):
        with zipfile.ZipFile(path := tmp_path / "m.keras", "w") as archive:
            archive.writestr("config.json", json.dumps(config))
            archive.writestr("metadata.json", '{"keras_version": "3.11.3"}')
            for file in files:
                archive.write(file, file.name)
        return path

    files = sorted(tmp_path.iterdir())
    assert_right(read_keras(archived(*files)), "two layers", weights)
    with pytest.raises(FormatError, match=r"without model_00002\.weights\.h5"):
        read_keras(archived(*files[:-1]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("m_00001", "../m_00001", "only .h5 files beside the index"),
        ("m_00001", "/m_00001", "only .h5 files beside the index"),
        ("m_00001", "m_00009", "'m_00009.weights.h5' is not a file beside it"),
        ("m_00001", "m_00000", "counts 320 bytes of weights, and the shards hold 288"),
        ("m_00002", "other_00000", "holds the weight .* twice"),
        ("lstm_1", "lstm_2", "lists 'layers/lstm_2/cell/vars', which no shard holds"),
        ("weight_map", "layers", "not the index of sharded weights"),
    ],
)
def test_an_index_that_does_not_match_its_shards_is_refused(tmp_path, weights, old, new, message):
    save(tmp_path, "two layers", weights, stem="other")
    index = save(tmp_path, "two layers", weights, (2, 3))
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(FormatError, match=message):
        read_keras(index)


def test_the_command_line_takes_an_index(tmp_path, weights, capsys):
    assert main(["inspect", str(save(tmp_path, "two layers", weights, (2,))), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["format"], len(found["modules"])) == ("keras", 2)
