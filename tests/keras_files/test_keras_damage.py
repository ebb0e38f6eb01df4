"""Files that are damaged, too large, of another kind, or that point at other files."""

import json
import pickle
import sys
import zipfile

import numpy as np
import pytest
from keras_two import h5py, layer, random_weights, scoped, write

from leanlstm.core.format.container import FormatError
from leanlstm.formats.keras import read_keras

KERNEL = "model_weights/lstm/lstm/kernel:0"


@pytest.fixture
def path(rng, tmp_path):
    return write(tmp_path / "model.h5", {"lstm": scoped("lstm", random_weights(rng))}, [layer("LSTM", "lstm", units=2)])


def virtual(file, other):
    layout = h5py.VirtualLayout((3, 8), "f")
    layout[:] = h5py.VirtualSource(other, "kernel", (3, 8))
    file.create_virtual_dataset(KERNEL, layout)


@pytest.mark.parametrize(
    ("replace_kernel", "message"),
    [
        (lambda file, other: file.update({KERNEL: h5py.ExternalLink(other, "kernel")}), "external or symbolic link"),
        (lambda file, other: file.create_dataset(KERNEL, (3, 8), "f", external=other), "external storage"),
        (virtual, "a virtual dataset"),
        (lambda file, _: file.create_dataset(KERNEL, (10**10, 8), "f", chunks=(8, 8)), "too large"),
        (lambda file, _: file.create_dataset(KERNEL, (3, 8), "f"), "never written"),
        (lambda file, _: file.update({KERNEL: file["model_weights"]}), "contain themselves"),
        (lambda file, _: file.update({KERNEL: np.ones((3, 7))}), "'lstm', weights of shapes"),
        (lambda file, _: file.update({KERNEL: np.ones((3, 8), "S1")}), "not of floating-point"),
        (lambda file, _: file.update({KERNEL: np.full((3, 8), np.nan)}), "'lstm'.*finite"),
        (lambda file, _: None, "lists the weight .* but lacks it"),
    ],
)
def test_a_bad_weight(path, replace_kernel, message):
    with h5py.File(path, "r+") as file:
        del file[KERNEL]
        replace_kernel(file, str(path.with_name("other.h5")))
    with pytest.raises(FormatError, match=message):
        read_keras(path)


def nested(depth):
    return layer("Sequential", "inner", layers=[nested(depth - 1)]) if depth else layer("Dense", "dense")


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("model_config", "{", "cannot be read as JSON"),
        pytest.param("model_config", "[" * 100_000, "cannot be read as JSON", id="brackets"),
        pytest.param("model_config", json.dumps(nested(40)), "nested more than", id="nested"),
        ("model_config", "[1]", "lacks 'class_name'"),
        ("model_config", '{"class_name": "Model", "config": 3}', "damaged"),
        ("keras_version", "1.2.2", "only versions 2 and 3"),
        ("keras_version", 2, "not text"),
    ],
)
def test_a_bad_attribute(path, attribute, value, message):
    with h5py.File(path, "r+") as file:
        file.attrs[attribute] = value
    with pytest.raises(FormatError, match=message):
        read_keras(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[: len(data) // 2], "damaged or cut short"),
        (lambda data: data[: (at := data.index(b"GCOL") + 16)] + bytes(16) + data[at + 16 :], "HDF5 heap"),
        (lambda data: pickle.dumps({}), "neither HDF5"),
        (lambda data: b"PK\x03\x04" + data, "damaged or cut short"),
    ],
)
def test_other_bytes(path, change, message):
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(FormatError, match=f"model.h5: .*{message}"):
        read_keras(path)


def test_other_kinds_of_file(path):
    h5py.File(path, "w").close()
    with pytest.raises(FormatError, match="not one that Keras wrote"):
        read_keras(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", b"")
    with pytest.raises(FormatError, match=r"without config\.json"):
        read_keras(path)
    with pytest.raises(FormatError, match="a directory"):
        read_keras(path.parent)
    with pytest.raises(FileNotFoundError):
        read_keras(path.with_name("missing.h5"))


def test_a_zip_bomb_is_not_unpacked(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("metadata.json", "{}")
        archive.writestr("model.weights.h5", bytes(65 << 20))
    with pytest.raises(FormatError, match=r"too large: model\.weights\.h5"):
        read_keras(path)


def test_without_h5py_the_message_names_the_extra(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="pip install h5py"):
        read_keras(path)
