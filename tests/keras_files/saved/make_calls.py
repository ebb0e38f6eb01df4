"""Writes calls-VERSION.zip for the installed Keras: models that turn on masks, arguments and classes.

    KERAS_BACKEND=torch python make_calls.py

Keras 2 needs TensorFlow. A model that is to be refused is saved without outputs.
"""

import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
from keras import layers

RELEASE = tuple(map(int, keras.__version__.split(".")[:2]))
if RELEASE < (3, 0):
    from tensorflow import constant

    to_numpy = np.asarray
else:
    constant, to_numpy = keras.ops.array, keras.ops.convert_to_numpy

rng = np.random.default_rng(0)
IDS = np.array([[3, 0, 4, 0, 0], [7, 7, 2, 8, 3], [0, 0, 0, 0, 0]], np.int32)
LIVE = np.array([[1, 1, 0, 1, 0], [0, 1, 1, 0, 0], [1, 0, 0, 1, 1]], bool)
DATA = [IDS, rng.standard_normal((3, 5, 2), np.float32) * LIVE[..., None], LIVE[::-1].copy()]
own = keras.saving.register_keras_serializable("mine")


def drawn(*shape):
    return constant(rng.standard_normal(shape, np.float32))


def steps(**options):
    return layers.GRU(2, return_sequences=True, **options)


def last(x):
    """Shows which mask x has."""
    return layers.SimpleRNN(2)(x)


def nested(function, shape=(5, 2), **options):
    x = keras.Input(shape, batch_size=3, **options)
    return keras.Model(x, function(x))


def mask_ends(words, frames, **_):
    passers = [steps(), layers.Bidirectional(steps()), layers.TimeDistributed(layers.Dense(2)), layers.Identity()]
    passers += [nested(steps()), keras.Sequential([layers.Dense(2)]), layers.Conv1D(2, 1)]
    return [*(last(each(words)) for each in passers), last(layers.Dense(2, dtype="float64")(frames))]


def explicit_mask(words, frames, ids, live, **_):
    masks = [live]
    if RELEASE >= (3, 0):
        masks += [keras.ops.logical_and(keras.ops.not_equal(ids, 0), live), keras.ops.greater(ids, 3)]
    logits = layers.Flatten()(layers.Dense(1)(words))
    outputs = [last(steps()(frames, mask=mask)) for mask in masks] + [layers.Softmax()(logits, mask=live)]
    return [*outputs, nested(last)(layers.Dense(2)(words), mask=live)]


def initial_state(words, x, live, **_):
    h = layers.GlobalMaxPooling1D()(x)
    y, both = steps()(words, initial_state=h), layers.Bidirectional(layers.GRU(2))
    return [y, last(y), layers.LSTM(2)(words, [h, h]), both(words, initial_state=[h, h], mask=constant(IDS > 0))]


def merges(words, frames, x, **_):
    kinds = layers.Add, layers.Multiply, layers.Maximum, layers.Concatenate
    merged = [kind()(inputs) for kind in kinds for inputs in ([words, frames], [frames, x, words])]
    return [steps()(each) for each in (*merged, layers.Concatenate(axis=1)([words, frames]))]


def constants(x, **_):
    outputs = [layers.Add()([x, drawn(3, 5, 2)]), layers.GRU(2)(x, initial_state=drawn(3, 2))]
    return outputs if RELEASE < (3, 0) else [*outputs, 1 - 2 * x + drawn(2)]


def options(x, **_):
    kinds = [layers.BatchNormalization(), layers.BatchNormalization(1, scale=False), layers.Softmax([1, 2])]
    kinds += [layers.LayerNormalization([1, 2]), nested(layers.Dense(2), (10, 1))]
    if RELEASE >= (3, 14) or RELEASE < (3, 0):
        kinds += [layers.BatchNormalization(renorm=True)]
    if RELEASE >= (3, 14):
        kinds += [layers.LayerNormalization(rms_scaling=True)]
    a, b = keras.Input((5, 2), name="b"), keras.Input((5, 2), name="a")
    by_name = keras.Model([a, b], layers.Subtract()([a, b]))({"b": x, "a": layers.Dense(2)(x)})
    flat = layers.Flatten()(x)
    return [by_name, layers.Dense(2)(inputs=x), *(each(flat if isinstance(each, keras.Model) else x) for each in kinds)]


def refused_classes(x, **_):
    def mine(base):
        return own(type(base.__name__, (base,), {"__module__": __name__}))

    kinds = [mine(layers.Dense)(2, name="dense"), mine(layers.LSTM)(2, name="lstm"), layers.GRU(2, name="stock")]
    kinds += [layers.RNN(mine(layers.GRUCell)(2), name="cell"), layers.Bidirectional(mine(layers.GRU)(2), name="both")]
    kinds += [
        layers.TimeDistributed(mine(layers.Dense)(2), name="each"),
        mine(keras.Sequential)([steps()], name="stack"),
    ]
    kinds += [layers.GRU(2, activation=mine(layers.LeakyReLU)(), name="leaky")]
    kinds += [layers.GRU(2, dtype=mine(keras.mixed_precision.Policy)("float32"), name="policy")]
    return [each(x) for each in kinds]


def refused_calls(x, live, **_):
    y = layers.Dropout(0.5, name="noisy")(x, training=True)
    y = layers.Dense(2, "mish", name="odd")(layers.UpSampling1D(name="longer")(y[:, 1:]))
    return [y, keras.Sequential([steps()], name="remasked")(x, mask=live), layers.Dense(2)(x)]


def refused_shared(x, **_):
    twice = layers.Dense(2, name="twice")
    return [last(y := twice(twice(x))), y]


with (
    tempfile.TemporaryDirectory() as folder,
    zipfile.ZipFile(Path(__file__).with_name(f"calls-{keras.__version__}.zip"), "w", zipfile.ZIP_LZMA) as archive,
):
    makers = [mask_ends, explicit_mask, initial_state, merges]
    if RELEASE in ((2, 15), (3, 16)):
        makers += [constants, options, refused_classes, refused_calls]
    for make in [refused_shared] if RELEASE == (3, 2) else makers:
        inputs = ids, x, live = [keras.Input(each.shape[1:], 3, dtype=each.dtype.name) for each in DATA]
        words, frames = layers.Embedding(9, 2, mask_zero=True)(ids), layers.Masking()(x)
        outputs = make(words=words, frames=frames, ids=ids, x=x, live=live)
        model = keras.Model(inputs, [*outputs, layers.GRU(1)(layers.Add()([words, frames]), mask=live)])
        stem = Path(folder, make.__name__)
        if not make.__name__.startswith("refused"):
            for weight in model.weights:
                weight.assign(rng.uniform(0.5 if "variance" in weight.name else -0.9, 0.9, weight.shape))
            np.savez(stem, *DATA, *map(to_numpy, model([constant(each) for each in DATA])))
        model.save(stem.with_suffix(".keras"))
        if make in (constants, options, refused_classes, refused_calls):
            model.save(stem.with_suffix(".h5"))
    for path in sorted(Path(folder).iterdir()):
        archive.write(path, path.name)
