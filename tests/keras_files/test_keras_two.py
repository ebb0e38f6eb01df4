"""The layouts of Keras 2, and two real models."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from keras_two import DEFAULTS, from_cudnn, h5py, hard_sigmoid, layer, random_weights, run_lstm, scoped, sigmoid, write
from random_networks import normal

from leanlstm import Engine
from leanlstm.formats.keras import read_keras

MODELS = Path(__file__).parents[2].parent / "shared" / "models"
needs_models = pytest.mark.skipif(not MODELS.is_dir(), reason="../shared/models is not beside the repository")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"


@pytest.fixture
def x(rng):
    return 2 * normal(rng, 5, 2, 3)


def assert_computes(network, x, expected):
    np.testing.assert_allclose(Engine(network).run(x)[0], expected, atol=1e-5)


@pytest.mark.parametrize("scope", ["lstm", "lstm/lstm_cell_3", "lstm_1"])
def test_hard_sigmoid_has_the_slope_of_keras_2(rng, path, x, scope):
    weights, config = random_weights(rng), layer("LSTM", "lstm", units=2, recurrent_activation="hard_sigmoid")
    found = read_keras(write(path, {"lstm": scoped(scope, weights)}, [config]))
    assert_computes(found["lstm"], x, run_lstm(x, weights, hard_sigmoid))


@pytest.mark.parametrize(
    ("version", "gate"),
    [("2.2.4", hard_sigmoid), ("2.1.6-tf", hard_sigmoid), ("2.2.4-tf", sigmoid), ("2.3.0", sigmoid)],
)
def test_weights_alone_get_the_default_gate_of_their_version(rng, path, x, version, gate):
    weights = random_weights(rng)
    write(path, {"lstm": scoped("lstm", weights)}, version=version)
    with pytest.warns(UserWarning, match=f"assumed.*recurrent_activation='{gate.__name__}'"):
        assert_computes(read_keras(path)["lstm"], x, run_lstm(x, weights, gate))
    with warnings.catch_warnings(action="error"):
        assert_computes(read_keras(path, **DEFAULTS)["lstm"], x, run_lstm(x, weights))


@pytest.mark.filterwarnings("ignore:.*were assumed")
@pytest.mark.parametrize("layers", [None, [layer("CuDNNLSTM", "lstm", units=2)]])
def test_cudnn_layout_and_biases(rng, path, x, layers):
    weights = random_weights(rng, biases=8)
    found = read_keras(write(path, {"lstm": scoped("lstm", weights)}, layers, "2.1.5"))
    assert_computes(found["lstm"], x, run_lstm(x, from_cudnn(weights)))


@pytest.mark.filterwarnings("ignore:.*were assumed")
@pytest.mark.parametrize("layers", [None, [layer("Bidirectional", "both", layer=layer("LSTM", "lstm"))]])
def test_bidirectional_with_a_frozen_direction_listed_last(rng, path, x, layers):
    forward, backward = random_weights(rng), random_weights(rng)
    weights = scoped("both/backward_lstm/lstm_cell_2", backward) | scoped("both/forward_lstm/lstm_cell_1", forward)
    expected = np.concatenate([run_lstm(x, forward), run_lstm(x[::-1], backward)[::-1]], axis=-1)
    assert_computes(read_keras(write(path, {"both": weights}, layers))["both"], x, expected)


@pytest.mark.parametrize(("scopes", "order"), [(("lstm", "lstm_1"), -1), (("lstm_1", "lstm_1_1"), 1)])
def test_nested_layers_are_found_by_name_or_else_by_order(rng, path, x, scopes, order):
    first, second = random_weights(rng), random_weights(rng)
    one, other = [scoped(scopes[0], first), scoped(scopes[1], second)][::order]
    inner = layer("Sequential", "inner", layers=[layer("LSTM", "lstm"), layer("LSTM", "lstm_1")])
    found = read_keras(write(path, {"inner": one | other}, [inner]))
    assert_computes(found["inner/lstm"], x, run_lstm(x, first))
    assert_computes(found["inner/lstm_1"], x, run_lstm(x, second))


def test_bfloat16_is_read_from_its_bytes(rng, path, x):
    weights = [np.round(8 * each) / 8 for each in random_weights(rng)]
    stored = [(each.view(np.uint32) >> 16).astype(np.uint16).view("V2") for each in weights]
    found = read_keras(write(path, {"lstm": scoped("lstm", stored)}, [layer("LSTM", "lstm")]))
    assert_computes(found["lstm"], x, run_lstm(x, weights))


def test_time_distributed_is_looked_through(rng, path, x):
    weights, config = random_weights(rng), layer("TimeDistributed", "each", layer=layer("LSTM", "lstm"))
    assert_computes(
        read_keras(write(path, {"each": scoped("each", weights)}, [config]))["each"], x, run_lstm(x, weights)
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (layer("LSTM", "lstm", zoneout=0.1), "its option 'zoneout' is not supported"),
        (layer("LSTM", "lstm", activation="swish"), "its activation 'swish'"),
        (layer("Custom>Mine", "lstm", go_backwards=False), "the code of Mine is not in the file"),
        (layer("RNN", "lstm", cell=layer("PeepholeLSTMCell", "cell")), "PeepholeLSTMCell"),
        (layer("Bidirectional", "lstm", layer=layer("LSTM", "a"), merge_mode=None), "merge_mode is None"),
        (layer("Bidirectional", "lstm", layer=layer("LSTM", "a", go_backwards=True)), "go_backwards"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(rng, path, config, message):
    with pytest.raises(ValueError, match=f"no usable LSTM.*{message}"):
        read_keras(write(path, {"lstm": scoped("lstm", random_weights(rng))}, [config]))


def test_a_further_weight_is_refused_by_name(rng, path):
    weights = scoped("lstm", random_weights(rng)) | {"lstm/input_gate_peephole_weights:0": np.ones(2)}
    with pytest.raises(ValueError, match="'input_gate_peephole_weights', which an LSTM lacks"):
        read_keras(write(path, {"lstm": weights}))


def test_a_model_without_an_lstm_is_an_error(path):
    with pytest.raises(ValueError, match="has no LSTM"):
        read_keras(write(path, {"code": {}}, [layer("Lambda", "code", function=["4wEAAAA=", None, None])]))


@needs_models
def test_textgenrnn(rng):
    path = MODELS / "textgenrnn" / "textgenrnn_weights.hdf5"
    with pytest.warns(UserWarning, match="recurrent_activation='sigmoid'"):
        found = read_keras(path)
    assert list(found) == ["rnn_1", "rnn_2"]
    with h5py.File(path) as file:
        expected = x = file["embedding/embedding/embeddings:0"][()][rng.integers(1, 100, (40, 4))]
        for name, network in found.items():
            weights = [file[name][key][()] for key in file[name].attrs["weight_names"]]
            x, expected = Engine(network).run(x)[0], run_lstm(expected, from_cudnn(weights))
            np.testing.assert_allclose(x, expected, atol=1e-4)


@needs_models
def test_dtln_against_its_onnx_form(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    session = pytest.importorskip("onnxruntime").InferenceSession(MODELS / "dtln" / "model_1.onnx")
    audio, _ = pytest.importorskip("soundfile").read(
        min((MODELS.parent / "data" / "librispeech_clips").rglob("*.flac"))
    )
    frames = np.lib.stride_tricks.sliding_window_view(audio, 512)[::128]
    found = read_keras(MODELS / "dtln" / "model.h5", **DEFAULTS)
    assert list(found) == ["lstm", "lstm_1", "lstm_2", "lstm_3"]
    streams, state = [Engine(found[name]).stream() for name in ("lstm", "lstm_1")], np.zeros((1, 2, 128, 2), "f")
    for magnitudes in np.abs(np.fft.rfft(frames)).astype(np.float32):
        _, state = session.run(None, {"input_2": magnitudes[None, None], "input_3": state})
        first = streams[0].step(magnitudes)
        np.testing.assert_allclose([first, streams[1].step(first)], state[0, :, :, 0], atol=1e-4)
