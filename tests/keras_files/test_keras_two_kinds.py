"""GRU and SimpleRNN layers in the layouts of Keras 2, alone and beside an LSTM."""

import numpy as np
import pytest
from keras_two import h5py, hard_sigmoid, layer, random_weights, run_lstm, scoped, sigmoid, write
from random_networks import normal

from leanlstm import Engine, FormatError, read_keras

pytestmark = pytest.mark.filterwarnings("ignore:.*were assumed")

AFTER, FIRST, CUDNN = (2, 6), (6,), (12,)  # the shapes of a GRU's bias
X = 2 * normal(np.random.default_rng(0), 5, 2, 3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"


def drawn(rng, bias, gates=3):
    return [rng.uniform(-1, 1, shape).astype(np.float32) for shape in ((3, 2 * gates), (2, 2 * gates), bias)]


def run_gru(x, weights, gate=sigmoid):
    kernel, recurrent, bias = weights
    first, second = bias if bias.ndim == 2 else (bias, 0)
    h, outputs = np.zeros((x.shape[1], len(recurrent))), []
    for frame in x:
        (xz, xr, xn), (z, r, n) = (np.hsplit(each, 3) for each in (frame @ kernel + first, h @ recurrent + second))
        z, r = gate(xz + z), gate(xr + r)
        n = r * n if bias.ndim == 2 else (r * h) @ np.hsplit(recurrent, 3)[2]
        outputs.append(h := z * h + (1 - z) * np.tanh(xn + n))
    return np.stack(outputs)


def assert_computes(network, expected):
    np.testing.assert_allclose(Engine(network).run(X)[0], expected, atol=1e-5)


@pytest.mark.parametrize(("bias", "options"), [(AFTER, {"reset_after": True}), (FIRST, {})])
def test_a_gru_without_the_option_resets_first(rng, path, bias, options):
    weights, config = drawn(rng, bias), layer("GRU", "gru", recurrent_activation="hard_sigmoid", **options)
    found = read_keras(write(path, {"gru": scoped("gru/gru_cell_1", weights)}, [config]))
    assert_computes(found["gru"], run_gru(X, weights, hard_sigmoid))


@pytest.mark.parametrize(
    ("version", "bias", "gate"),
    [
        ("2.2.4", AFTER, hard_sigmoid),
        ("2.2.4-tf", FIRST, hard_sigmoid),
        ("2.2.4-tf", AFTER, sigmoid),
        ("2.3.0", FIRST, sigmoid),
    ],
)
def test_weights_alone_get_the_default_gate_of_their_version(rng, path, version, bias, gate):
    write(path, {"gru": scoped("gru", weights := drawn(rng, bias))}, version=version)
    with pytest.warns(UserWarning, match=f"assumed.*recurrent_activation='{gate.__name__}'"):
        assert_computes(read_keras(path)["gru"], run_gru(X, weights, gate))


@pytest.mark.parametrize("layers", [None, [layer("CuDNNGRU", "gru", units=2)]])
def test_cudnn_layout_and_biases(rng, path, layers):
    kernel, recurrent, bias = weights = drawn(rng, CUDNN)
    as_keras_loads_them = [
        np.hstack([gate.T.reshape(gate.shape, order="F") for gate in np.hsplit(kernel, 3)]),
        np.hstack([gate.T for gate in np.hsplit(recurrent, 3)]),
        bias.reshape(2, -1),
    ]
    found = read_keras(write(path, {"gru": scoped("gru", weights)}, layers, "2.1.5"))
    assert_computes(found["gru"], run_gru(X, as_keras_loads_them))


def test_bidirectional_weights(rng, path):
    forward, backward = drawn(rng, AFTER), drawn(rng, AFTER)
    weights = scoped("both/forward_gru/gru_cell_1", forward) | scoped("both/backward_gru/gru_cell_2", backward)
    expected = np.concatenate([run_gru(X, forward), run_gru(X[::-1], backward)[::-1]], axis=-1)
    assert_computes(read_keras(write(path, {"both": weights}))["both"], expected)


@pytest.mark.parametrize("layers", [None, [layer("SimpleRNN", "rnn", units=2)]])
def test_simple_rnn(rng, path, layers):
    kernel, recurrent, bias = weights = drawn(rng, (2,), gates=1)
    h = np.zeros((2, 2))
    expected = [h := np.tanh(frame @ kernel + h @ recurrent + bias) for frame in X]
    found = read_keras(write(path, {"rnn": scoped("rnn/simple_rnn_cell", weights)}, layers, "2.2.0"))
    assert_computes(found["rnn"], expected)


@pytest.mark.parametrize(
    ("config", "bias", "message"),
    [
        (layer("GRU", "other", reset_after=True, zoneout=0.1), np.ones(AFTER), "its option 'zoneout'"),
        (layer("GRU", "other", reset_after=True, activation={}), np.ones(AFTER), "damaged"),
        (layer("GRU", "other", reset_after=True), np.full(AFTER, np.nan), "finite"),
        (layer("GRU", "other", reset_after=True), np.ones(FIRST), "do not fit a GRU"),
        (layer("GRU", "other", reset_after=False), np.ones(AFTER), "do not fit a GRU"),
        (layer("GRU", "other", reset_after=False), np.ones(CUDNN), "do not fit a GRU"),
        (layer("SimpleRNN", "other"), np.ones(FIRST), "not those of its class"),
        (layer("LSTM", "other"), np.ones(FIRST), "not those of its class"),
    ],
)
def test_an_unsupported_layer_is_left_out_and_a_damaged_one_is_an_error(rng, path, config, bias, message):
    lstm, gru = random_weights(rng), [*drawn(rng, AFTER)[:2], bias]
    write(path, {"other": scoped("other", gru), "lstm": scoped("lstm", lstm)}, [config, layer("LSTM", "lstm")])
    if message in ("damaged", "finite", "do not fit a GRU"):
        with pytest.raises(FormatError, match=f"'other'.*{message}"):
            read_keras(path)
    else:
        with pytest.warns(UserWarning, match=f"left out.*'other'.*{message}"):
            assert_computes(read_keras(path)["lstm"], run_lstm(X, lstm))


def test_a_damaged_gru_alone_is_a_format_error(rng, path):
    write(path, {"gru": scoped("gru", drawn(rng, FIRST))}, [layer("GRU", "gru")])
    with h5py.File(path, "r+") as file:
        del file["model_weights/gru/gru/recurrent_kernel:0"]
    with pytest.raises(FormatError, match=r"'gru'.*lacks it"):
        read_keras(path)


def test_an_argument_for_the_lstm_leaves_the_gru_to_its_defaults(rng, path):
    lstm, gru = random_weights(rng), drawn(rng, AFTER)
    write(path, {"gru": scoped("gru", gru), "lstm": scoped("lstm", lstm)})
    found = read_keras(path, recurrent_activation={"lstm": "hard_sigmoid"})
    assert_computes(found["lstm"], run_lstm(X, lstm, hard_sigmoid))
    assert_computes(found["gru"], run_gru(X, gru))
