"""Files of Neural Amp Modeler, and what its own player computes from them."""

import json

import numpy as np


def nam_file(path, hidden=20, layers=1, **changes):
    count = sum(4 * hidden * (hidden + (hidden if at else 1)) + 6 * hidden for at in range(layers)) + hidden + 1
    weights = np.random.default_rng(0).normal(0, 0.3, count).tolist()
    config = {"input_size": 1, "hidden_size": hidden, "num_layers": layers}
    file = {"version": "0.5.4", "architecture": "LSTM", "config": config, "weights": weights, "sample_rate": 48000}
    path.write_text(json.dumps(file | changes))
    return path


def played(path, audio):
    file = json.loads(path.read_text())
    weights, hidden, layers = iter(file["weights"]), file["config"]["hidden_size"], []

    def take(*shape):
        return np.fromiter(weights, float, np.prod(shape)).reshape(shape)

    for at in range(file["config"]["num_layers"]):
        layers.append([take(4 * hidden, hidden + (hidden if at else 1)), take(4 * hidden), take(hidden), take(hidden)])
    head, offset, found = take(hidden), next(weights), []
    for x in audio[:, None]:
        for layer in layers:
            matrix, bias, h, c = layer
            i, f, g, o = np.split(matrix @ np.concatenate([x, h]) + bias, 4)
            c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
            layer[2:] = x, c = np.tanh(c) / (1 + np.exp(-o)), c
        found.append(head @ x + offset)
    return np.array(found)
