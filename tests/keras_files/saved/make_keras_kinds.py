"""Writes kinds.zip and kinds.npz with Keras 3.11.3 (KERAS_BACKEND=torch): GRU and SimpleRNN layers, and outputs."""

import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
from keras import layers

HERE = Path(__file__).parent
ALL = {"return_sequences": True, "return_state": True}


class MyGru(layers.GRU):
    pass


class MyCell(layers.SimpleRNNCell):
    pass


class Stepper(keras.Model):
    """Holds cells that are in no RNN."""

    def __init__(self):
        super().__init__()
        self.one, self.other = layers.GRUCell(2), layers.SimpleRNNCell(2)

    def call(self, x):
        return [cell(x, [x[:, :2]])[0] for cell in (self.one, self.other)]


def recorded(layer, x, mask):
    """(y, h), with the batch on axis 1."""
    y, *states = (keras.ops.convert_to_numpy(each) for each in keras.tree.flatten(layer(x, mask=mask)))
    return {"y": y.swapaxes(0, 1), "h": np.stack(states)}


def usable_layers():
    return [
        layers.GRU(2, name="gru", **ALL),
        layers.GRU(2, name="first", reset_after=False, **ALL),
        layers.GRU(2, name="unbiased", use_bias=False, zero_output_for_mask=True, **ALL),
        layers.GRU(2, name="unbiased_first", use_bias=False, reset_after=False, **ALL),
        layers.GRU(2, name="hard", recurrent_activation="hard_sigmoid", activation="elu", go_backwards=True, **ALL),
        layers.Bidirectional(layers.GRU(2, **ALL), name="both"),
        layers.Bidirectional(
            layers.GRU(2, **ALL),
            backward_layer=layers.GRU(2, reset_after=False, go_backwards=True, name="other", **ALL),
            name="unlike",
        ),
        layers.RNN([layers.GRUCell(2, reset_after=False), layers.GRUCell(2)], name="stacked", **ALL),
        MyGru(2, name="mine", **ALL),
        layers.SimpleRNN(2, name="simple", **ALL),
        layers.SimpleRNN(2, name="relu", activation="relu", go_backwards=True, **ALL),
        layers.SimpleRNN(2, name="soft", activation="softsign", use_bias=False, zero_output_for_mask=True, **ALL),
        layers.Bidirectional(layers.SimpleRNN(2, **ALL), name="simple_both"),
        layers.RNN([layers.SimpleRNNCell(2, activation="relu"), layers.SimpleRNNCell(2)], name="simple_stack", **ALL),
        layers.RNN(MyCell(2), name="my_cell", **ALL),
    ]


def main():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4, 5, 3), np.float32)
    mask = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]], bool)
    usable = usable_layers()
    others = [
        layers.RNN([layers.GRUCell(2), layers.LSTMCell(2)], name="mixed"),
        layers.Bidirectional(layers.GRU(2), merge_mode="sum", name="summed"),
        layers.LSTM(2, name="lstm"),
    ]
    given, stepper = keras.Input((5, 3)), Stepper()
    model = keras.Model(given, keras.tree.flatten([layer(given) for layer in (*usable, *others)]))
    stepper(x[:, 0])
    for each in (model, stepper):
        each.set_weights([rng.uniform(-1, 1, weight.shape) for weight in each.get_weights()])

    outputs = {"x": x.swapaxes(0, 1), "mask": mask.T}
    bare = [layers.RNN(getattr(stepper, name), name=name, **ALL) for name in ("one", "other")]
    for layer in (*usable, *bare):
        for case, flags in (("whole", None), ("masked", keras.ops.convert_to_tensor(mask))):
            outputs |= {f"{layer.name} {case} {key}": value for key, value in recorded(layer, x, flags).items()}
    np.savez_compressed(HERE / "kinds.npz", **outputs)

    with (
        tempfile.TemporaryDirectory() as name,
        zipfile.ZipFile(HERE / "kinds.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive,
    ):
        folder = Path(name)
        model.save(folder / "model.keras")
        model.save(folder / "model.h5")
        model.save_weights(folder / "model.weights.h5")
        model.save_weights(folder / "sharded.weights.json", max_shard_size=1e-6)
        stepper.save_weights(folder / "stepper.weights.h5")
        for path in sorted(folder.iterdir()):
            archive.write(path, path.name)


if __name__ == "__main__":
    main()
