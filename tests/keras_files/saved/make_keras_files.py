"""Writes the files beside it with Keras 3.11.3 (KERAS_BACKEND=torch), and records what each layer puts out."""

import zipfile
from pathlib import Path

import keras
import numpy as np
from keras import layers

HERE = Path(__file__).parent
ALL = {"return_sequences": True, "return_state": True}


class Mine(layers.LSTM):
    pass


def recorded(layer, x, mask):
    """(y, h, c), with the batch on axis 1."""
    y, *states = (keras.ops.convert_to_numpy(each) for each in keras.tree.flatten(layer(x, mask=mask)))
    return {"y": y.swapaxes(0, 1), "h": np.stack(states[::2]), "c": np.stack(states[1::2])}


def main():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4, 5, 3), np.float32)
    mask = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)
    usable = [
        layers.LSTM(2, name="plain", **ALL),
        layers.LSTM(2, name="zeros", zero_output_for_mask=True, use_bias=False, activation="softsign", **ALL),
        layers.LSTM(2, name="hard", recurrent_activation="hard_sigmoid", activation="elu", **ALL),
        layers.LSTM(2, name="backwards", go_backwards=True, activation="leaky_relu", **ALL),
        layers.LSTM(2, name="stateful", stateful=True, **ALL),
        layers.Bidirectional(layers.LSTM(2, **ALL), name="both"),
        layers.Bidirectional(
            layers.LSTM(2, activation="relu", **ALL),
            backward_layer=layers.LSTM(2, activation=None, go_backwards=True, name="other", **ALL),
            name="unlike",
        ),
        layers.RNN(layers.LSTMCell(2, activation=layers.LeakyReLU(0.1)), name="cell", **ALL),
        layers.RNN([layers.LSTMCell(2), layers.LSTMCell(2, activation="softplus")], name="stacked", **ALL),
        Mine(2, name="mine", **ALL),
    ]
    refused = [
        layers.GRU(2, name="gru"),
        layers.LSTM(2, activation="gelu", name="gelu"),
        layers.Bidirectional(layers.LSTM(2), merge_mode="sum", name="summed"),
        layers.Bidirectional(layers.LSTM(2), backward_layer=layers.LSTM(1, go_backwards=True), name="unequal"),
        layers.Dense(2, name="dense"),
    ]
    nested, inner_input = layers.LSTM(2, name="deep", **ALL), keras.Input((5, 3))
    inner = keras.Model(inner_input, nested(inner_input), name="inner")
    given = keras.Input((5, 3), batch_size=4)
    model = keras.Model(given, keras.tree.flatten([layer(given) for layer in (*usable, *refused, inner)]))
    model.set_weights([rng.uniform(-1, 1, each.shape) for each in model.get_weights()])

    outputs = {"x": x.swapaxes(0, 1), "mask": mask.T}
    for name, layer in {**{layer.name: layer for layer in usable}, "inner/deep": nested}.items():
        for case, flags in (("whole", None), ("masked", keras.ops.convert_to_tensor(mask))):
            outputs |= {f"{name} {case} {key}": value for key, value in recorded(layer, x, flags).items()}
    np.savez_compressed(HERE / "outputs.npz", **outputs)

    # HDF5 is mostly padding at this size, so the files are kept in one compressed archive.
    with zipfile.ZipFile(HERE / "models.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for name, save in (
            ("model.keras", model.save),
            ("model.h5", model.save),
            ("model.weights.h5", model.save_weights),
        ):
            save(HERE / name)
            archive.write(HERE / name, name)
            (HERE / name).unlink()


if __name__ == "__main__":
    main()
