"""Writes layers.zip: models with an output for each of many layers, an input, and what Keras makes of it.

KERAS_BACKEND=torch python make_layers.py
"""

import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)
X = rng.standard_normal((2, 9, 4), np.float32)
X[0, 6:] = 0
ACTIVATIONS = "selu softsign relu6 hard_silu mish celu log_sigmoid hard_tanh tanh_shrink"


def convolutions(y):
    image = layers.Reshape((9, 3, 2))(y)
    for count, x in ((1, y), (2, image)):

        def layer(name, *arguments, count=count, x=x, **options):
            return getattr(layers, name.format(f"{count}D"))(*arguments, **options)(x)

        for padding in ("same", "valid"):
            yield layer("Conv{}", 4, 2, strides=2, padding=padding, groups=2)
            yield from (layer("Conv{}Transpose", 2, size, strides=2, padding=padding) for size in (1, 3, 4))
            yield from (layer(name, 2, padding=padding) for name in ("MaxPooling{}", "AveragePooling{}"))
        yield layer("SeparableConv{}", 3, 2, depth_multiplier=2, activation="relu")
        yield layer("DepthwiseConv{}", 2, dilation_rate=2, padding="same")
        yield from map(layer, ["GlobalAveragePooling{}", "ZeroPadding{}", "UpSampling{}"])
        yield layer("Cropping{}", (1, 0))
    yield layers.TimeDistributed(layers.Conv1D(2, 2))(image)
    yield layers.TimeDistributed(layers.Flatten())(image)


def attention(y, given):
    masked = layers.Masking()(layers.Multiply()([y, layers.Dense(6, use_bias=False)(given)]))
    for x in (y, masked):
        yield layers.Attention(use_scale=True)([x, x], use_causal_mask=True)
        yield layers.Attention(use_scale=True, score_mode="concat")([y, x, y])
        yield layers.AdditiveAttention()([x, x])
    yield layers.MultiHeadAttention(2, 3)(y, y, use_causal_mask=True)
    yield layers.MultiHeadAttention(3, 2, 4, output_shape=5, use_bias=False)(y[:, :4], y, key=layers.Dense(2)(y))


def others(y):
    yield from (layers.Activation(name)(9 * y) for name in ACTIVATIONS.split())
    yield from (layers.PReLU(shared_axes=[1])(y), layers.PReLU()(y), layers.ELU(0.4)(y))
    yield from (y[:, -1], y[..., 1:-1], y[:, ::2, None, 0], keras.ops.mean(y, 1))
    yield layers.Normalization(mean=np.arange(6.0), variance=np.arange(1.0, 7))(y)
    for axis, invert in ((-1, False), (1, True), (None, False)):
        scaler = layers.Normalization(axis, invert=invert)
        scaler.adapt(rng.normal(2, 3, (20, 9, 6)))
        yield scaler(y)


with (
    tempfile.TemporaryDirectory() as folder,
    zipfile.ZipFile(Path(__file__).with_name("layers.zip"), "w", zipfile.ZIP_LZMA) as archive,
):
    for make in (convolutions, attention, others):
        x = keras.Input((9, 4))
        y = layers.GRU(6, return_sequences=True)(x)
        model = keras.Model(x, list(make(y, x) if make is attention else make(y)))
        for weight in model.trainable_weights:
            weight.assign(rng.uniform(-0.7, 0.7, weight.shape))
        stem = Path(folder, make.__name__)
        model.save(stem.with_suffix(".keras"))
        model.save(stem.with_suffix(".h5"))
        np.savez(stem, X, *map(keras.ops.convert_to_numpy, model(X)))
    for path in sorted(Path(folder).iterdir()):
        archive.write(path, path.name)
