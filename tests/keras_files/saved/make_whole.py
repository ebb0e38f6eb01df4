"""Writes whole.zip: small models with random weights, their inputs, and what Keras makes of those.

KERAS_BACKEND=torch python make_whole.py
"""

import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)
X = rng.standard_normal((3, 9, 4), np.float32)
IDS = np.array([[0, 0, 3, 1, 0, 7, 2, 0, 0], [4, 5, 6, 1, 2, 3, 9, 8, 7], [0, 0, 0, 0, 0, 0, 0, 0, 2]])
PADDED = X * (IDS > 0)[..., None]


def forecaster():
    stack = [layers.Conv1D(5, 3, padding="causal", dilation_rate=2, activation="relu"), layers.BatchNormalization()]
    stack += [layers.MaxPooling1D(2), layers.GRU(6), layers.Dropout(0.5), layers.RepeatVector(3)]
    stack += [layers.LSTM(4, return_sequences=True), layers.TimeDistributed(layers.Dense(2, activation="elu"))]
    return keras.Sequential([keras.Input((None, 4)), *stack]), [X]


def classifier():
    stack = [layers.Embedding(10, 4, mask_zero=True), layers.Bidirectional(layers.LSTM(3, return_sequences=True))]
    stack += [layers.Bidirectional(layers.GRU(3)), layers.Dense(4, activation="softmax")]
    return keras.Sequential([keras.Input((None,)), *stack]), [IDS]


def denoiser():
    x, h, c = keras.Input((None, 4), name="x"), keras.Input((5,), name="h"), keras.Input((5,), name="c")
    encoded = layers.Conv1D(6, 1, use_bias=False)(x)
    lstm = layers.LSTM(5, return_sequences=True, return_state=True, name="lstm")
    y, *state = lstm(layers.LayerNormalization()(encoded), initial_state=[h, c])
    gains = layers.Activation("sigmoid")(layers.Dense(6)(y))
    decoded = layers.Conv1D(4, 2, padding="same")(layers.Multiply()([encoded, gains]))
    return keras.Model([x, h, c], [decoded, *state]), [X, *rng.standard_normal((2, 3, 5), np.float32)]


def attention():
    ids = keras.Input((None,), dtype="int32")
    rows = layers.SpatialDropout1D(0.1)(layers.Embedding(10, 4)(ids))
    first = layers.LSTM(5, return_sequences=True)(rows)
    joined = layers.Concatenate()([rows, first, layers.LSTM(5, return_sequences=True)(first)])
    weights = layers.Softmax(axis=1)(layers.Dense(1)(joined))
    return keras.Model(ids, layers.Dense(10)(layers.Flatten()(layers.Dot(1)([weights, joined])))), [IDS]


def masks():
    x = keras.Input((9, 4), batch_size=3)
    masked = layers.Masking()(x)
    held = layers.LSTM(3, return_sequences=True)(masked)
    backwards = layers.GRU(3, return_sequences=True, go_backwards=True)(masked)
    joined = layers.Concatenate()([held, layers.Dense(2)(masked)])
    last, *state = layers.SimpleRNN(3, return_state=True, go_backwards=True)(joined)
    pooled = layers.GlobalAveragePooling1D()(layers.Dense(2)(held))  # on PyTorch it masks its input in place
    return keras.Model(x, [held, backwards, pooled, last, *state]), [PADDED]


def own_mask():
    x, ids = keras.Input((None, 4)), keras.Input((None,), dtype="int64")
    y = layers.LSTM(3, return_sequences=True, zero_output_for_mask=True)(x, mask=keras.ops.not_equal(ids, 0))
    return keras.Model([x, ids], y), [X, IDS]


def nested():
    inner = keras.Input((9, 4))
    encoder = keras.Model(inner, layers.Dense(6)(layers.GRU(3)(inner)))
    head = keras.Sequential([keras.Input((6,)), layers.Dense(6), layers.LeakyReLU(0.1), layers.Reshape((2, 3))])
    a, b = keras.Input((9, 4)), keras.Input((9, 4))
    first, second = encoder(a), encoder(b)
    grid = layers.Permute((2, 1))(layers.Average()([head(first), head(layers.Subtract()([first, second]))]))
    pooled = layers.GlobalMaxPooling1D()(layers.ReLU(0.5)(layers.AveragePooling1D(2, 1)(grid)))
    return keras.Model([a, b], [layers.Add()([grid, pooled]), layers.Dot(-1)([first, second]), second]), [X, PADDED]


def windows():
    stack = [layers.Conv1D(6, 4, strides=2, padding="same", groups=2, activation="gelu")]
    stack += [layers.Conv1D(6, 2, padding="same", groups=6, activation="softplus")]
    stack += [layers.MaxPooling1D(2, padding="same"), layers.GRU(2, return_sequences=True)]
    return keras.Sequential([keras.Input((None, 4)), *stack]), [X]


def shared():
    lstm, dense = layers.LSTM(3), layers.Dense(2)
    inner, outer = ([keras.Input((9, 4)) for _ in range(2)] for _ in range(2))
    towers = [keras.Model(x, dense(lstm(x))) for x in inner]
    return keras.Model(outer, [tower(x) for tower, x in zip(towers, outer, strict=True)]), [X, PADDED]


def lambdas():
    return keras.Sequential([keras.Input((9, 4)), layers.GRU(2), layers.Lambda(abs, name="mine")]), [X]


def stateful():
    return keras.Sequential([keras.Input((9, 4), batch_size=3), layers.GRU(2, stateful=True)]), [X]


def masked_sum():
    x = keras.Input((9, 4), batch_size=3)
    masked = layers.Masking()(x)
    return keras.Model(x, layers.Add()([masked, layers.GRU(4, return_sequences=True)(masked)])), [PADDED]


with (
    tempfile.TemporaryDirectory() as folder,
    zipfile.ZipFile(Path(__file__).with_name("whole.zip"), "w", zipfile.ZIP_LZMA) as archive,
):
    in_both = (forecaster, classifier, denoiser, attention, nested)
    for make in (*in_both, masks, own_mask, windows, lambdas, stateful, masked_sum, shared):
        model, inputs = make()
        for weight in model.weights:
            least = 0.5 if weight.name == "moving_variance" else -0.7
            weight.assign(rng.uniform(least, 0.7, weight.shape))
        outputs = keras.tree.flatten(model(inputs if inputs[1:] else inputs[0]))
        stem = Path(folder, make.__name__)
        model.save(stem.with_suffix(".keras"))
        if make in in_both:
            model.save(stem.with_suffix(".h5"))
        np.savez(stem, *inputs, *map(keras.ops.convert_to_numpy, outputs))
    for path in sorted(Path(folder).iterdir()):
        archive.write(path, path.name)
