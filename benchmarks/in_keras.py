"""One of the six applications, built in Keras with the baseline's weights."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn


def save(model: Any, path: Path) -> Path:
    os.environ["KERAS_BACKEND"] = "torch"
    import keras
    from keras import layers

    def holding(layer: Any, x: Any, weights: list[np.ndarray]) -> Any:
        y = layer(x)
        layer.set_weights(weights)
        return y

    lstm, held = model.lstm, {name: each.numpy() for name, each in model.state_dict().items()}
    if isinstance(model.embed, nn.Embedding):
        x = keras.Input((None,), dtype="int64")
        y = holding(layers.Embedding(*held["embed.weight"].shape), x, [held["embed.weight"]])
    else:
        x = y = keras.Input((None, lstm.input_size))
    for level in range(lstm.num_layers):
        weights = []
        for cell in [f"l{level}", f"l{level}_reverse"][: 1 + lstm.bidirectional]:
            bias = held[f"lstm.bias_ih_{cell}"] + held[f"lstm.bias_hh_{cell}"]
            weights += [held[f"lstm.weight_ih_{cell}"].T, held[f"lstm.weight_hh_{cell}"].T, bias]
        layer = layers.LSTM(lstm.hidden_size, return_sequences=model.readout != "last" or level + 1 < lstm.num_layers)
        y = holding(layers.Bidirectional(layer) if lstm.bidirectional else layer, y, weights)
    y = layers.GlobalMaxPooling1D()(y) if model.readout == "max" else y
    y = holding(layers.Dense(model.head.out_features), y, [held["head.weight"].T, held["head.bias"]])
    keras.Model(x, y).save(path)
    return path
