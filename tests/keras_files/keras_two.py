"""Files as Keras 2 laid them out, and its LSTM in NumPy."""

import json

import numpy as np
import pytest

h5py = pytest.importorskip("h5py")

DEFAULTS = {
    "activation": "tanh",
    "recurrent_activation": "sigmoid",
    "go_backwards": False,
    "zero_output_for_mask": False,
}


def random_weights(rng, inputs=3, units=2, biases=4):
    shapes = (inputs, 4 * units), (units, 4 * units), (biases * units,)
    return [rng.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


def scoped(scope, weights):
    return {
        f"{scope}/{key}:0": each for key, each in zip(("kernel", "recurrent_kernel", "bias"), weights, strict=False)
    }


def layer(kind, name, **options):
    return {"class_name": kind, "config": {"name": name, **options}}


def write(path, groups, layers=None, version="2.9.0"):
    """`groups` holds each outermost layer's weights by name. Without `layers` the file has only weights."""
    with h5py.File(path, "w") as file:
        root = file if layers is None else file.create_group("model_weights")
        file.attrs["keras_version"] = np.bytes_(version)
        if layers is not None:
            file.attrs["model_config"] = json.dumps(layer("Sequential", "model", layers=layers)).encode()
        root.attrs["layer_names"] = np.array(list(groups), "S")
        for name, weights in groups.items():
            group = root.create_group(name)
            group.attrs["weight_names"] = np.array(list(weights), "S")
            group.update(weights)
    return path


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def hard_sigmoid(x):
    return np.clip(0.2 * x + 0.5, 0, 1)


def run_lstm(x, weights, gate=sigmoid):
    kernel, recurrent, bias = weights
    h = c = np.zeros((x.shape[1], len(recurrent)))
    outputs = []
    for frame in x:
        i, f, g, o = np.split(frame @ kernel + h @ recurrent + bias, 4, axis=1)
        c = gate(f) * c + gate(i) * np.tanh(g)
        outputs.append(h := gate(o) * np.tanh(c))
    return np.stack(outputs)


def from_cudnn(weights):
    """What Keras 2 does on loading a CuDNNLSTM's weights into an LSTM."""
    kernel, recurrent, bias = weights
    return [
        np.hstack([gate.T.reshape(gate.shape, order="F") for gate in np.hsplit(kernel, 4)]),
        np.hstack([gate.T for gate in np.hsplit(recurrent, 4)]),
        sum(np.split(bias, 2)),
    ]
