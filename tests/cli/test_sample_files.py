import io
import pickle
import zipfile

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

from small_graphs import write_model

import leanlstm
from leanlstm.cli import build_parser, samples
from leanlstm.cli.common import CommandError
from leanlstm.cli.samples import arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X = np.random.default_rng(0).standard_normal((6, 5, 3)).astype("f")
STATE = ("--state", "hn=h", "--state", "cn=c")


@pytest.fixture
def read(tmp_path):
    """`content` is an array for .npy, a dict for .npz, a list of rows for CSV, a path, or bytes."""

    def run(content, *options, **model):
        path = tmp_path / "samples"
        if isinstance(content, np.ndarray):
            np.save(path := path.with_suffix(".npy"), content)
        elif isinstance(content, dict):
            np.savez(path := path.with_suffix(".npz"), **content)
        elif isinstance(content, list):
            np.savetxt(path, content, delimiter=",")
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path = content
        session = leanlstm.accelerate(write_model(tmp_path / "model.onnx", **model), include="*")
        return samples.read(build_parser().parse_args(["bench", "--samples", str(path), *options]), session)

    return run


def stacked(found):
    return np.array([feeds["x"] for feeds in found])


@pytest.mark.parametrize("shape", [("n", "t", 3), (None, None, 3), (1, "t", 3), (1, 5, 3), ("n", 5, 3)])
@pytest.mark.parametrize("given", [X, X[:, None], X.astype(">f8"), np.asfortranarray(X)], ids=range(4))
def test_an_array_is_split_into_samples_with_a_batch_of_one(read, shape, given):
    assert np.array_equal(stacked(read(given, shape=shape)), X[:, None])


def test_the_batch_axis_goes_where_the_lstm_takes_it(read):
    assert np.array_equal(stacked(read(X, steps_first=True)), X[:, :, None])


def test_an_array_that_is_one_call_already_stays_whole(read):
    assert np.array_equal(stacked(read(X[0][:, None], steps_first=True)), X[:1, :, None])
    assert np.array_equal(stacked(read(X[0])), X[:1, None])


def test_keys_name_inputs_and_a_scalar_is_shared(read):
    found = read({"x": X, "sr": 16000, "labels": np.arange(6)}, rate=True)
    assert np.array_equal(stacked(found), X[:, None])
    assert [feeds["sr"].tolist() for feeds in found] == [16000] * 6
    assert [feeds["sr"].tolist() for feeds in read({"x": X, "sr": np.arange(6.0)}, rate=True)] == list(range(6))


@pytest.mark.parametrize("pick", ["calibration", "x=calibration"])
def test_an_array_can_be_picked(read, pick):
    assert np.array_equal(stacked(read({"test": -X, "calibration": X}, "--array", pick)), X[:, None])


def test_a_lone_array_needs_no_name(read):
    assert np.array_equal(stacked(read({"arr_0": X})), X[:, None])


@pytest.mark.parametrize(
    ("given", "options", "shape"),
    [
        (list(X.reshape(30, 3)), ["--window", "5"], ("n", "t", 3)),
        (list(X.reshape(6, 15)), ["--window", "5"], ("n", "t", 3)),
        (list(X.reshape(30, 3)), [], (1, 5, 3)),
        (list(X.reshape(6, 15)), [], ("n", 5, 3)),
        (np.vstack([*X, X[0, :2]]), ["--window", "5"], ("n", "t", 3)),
    ],
)
def test_rows_are_steps_or_whole_samples(read, given, options, shape):
    assert np.array_equal(stacked(read(given, *options, shape=shape)), X[:, None])


def test_a_folder_mixes_kinds_and_lengths(read, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    np.save(folder / "a.npy", X[0, :2])
    np.savez(folder / "b.npz", x=X[:2])
    np.savetxt(folder / "c.csv", X[0, :4], delimiter=";")
    (folder / "README.md").write_text("no sample")
    (folder / "._a.npy").write_text("as macOS leaves")
    assert [feeds["x"].shape for feeds in read(folder)] == [(1, 2, 3), (1, 5, 3), (1, 5, 3), (1, 4, 3)]


def test_with_a_state_samples_are_clips(read):
    for given, options in [(X, ()), (X[:, :, None, None], ()), (list(X.reshape(30, 3)), ("--window", "5"))]:
        clips = read(given, *STATE, *options, shape=(1, 1, 3), state=True)
        assert np.array_equal([stacked(clip) for clip in clips], X[:, :, None, None])
    (clip,) = read(X[0], *STATE, shape=(1, 1, 3), state=True)
    assert np.array_equal(stacked(clip), X[0, :, None, None])


def test_of_too_many_samples_an_even_spread_is_kept(read):
    found = stacked(read(np.arange(30_000.0).reshape(-1, 1, 3), shape=(1, 1, 3)))
    assert (len(found), found.min(), found.max()) == (4096, 0, 29_999)


def npy_header(shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue()


def zipped(content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", content)
    return file.getvalue()


REFUSED = {
    "keys": ({"calibration": X, "test": X}, [], {}, "calibration, test; pick one with --array KEY"),
    "wrong key": ({"test": X}, ["--array", "tset"], {}, "no array tset; the arrays are test"),
    "wrong input": ({"test": X}, ["--array", "y=test"], {}, "one of the inputs x"),
    "no zip": (X, ["--array", "test"], {}, "picks from an .npz"),
    "open window": (list(X[0]), [], {}, "--window STEPS"),
    "long window": (list(X[0]), ["--window", "9"], {}, "5 row"),
    "other window": (list(X[0]), ["--window", "4"], {"shape": (1, 5, 3)}, "--window 4 does not fit"),
    "shape": (X[..., :2], [], {}, r"\(6, 5, 2\) for the input x \(any, any, 3\)"),
    "state": (X, [], {"state": True}, "--state OUTPUT=INPUT"),
    "fraction": ({"x": X, "sr": 0.5}, [], {"rate": True}, "0.5, and sr takes"),
    "NaN": (np.where(X[2, 1, 0] == X, np.nan, X), [], {}, r"at \(2, 1, 0\) is nan"),
    "empty": (X[:0], [], {}, "empty"),
    "objects": (np.array([X, None], object), [], {}, "pickled"),
    "pickle": (pickle.dumps(X), [], {}, "pickle"),
    "complex": (X.astype("D"), [], {}, "complex128"),
    "lying header": (npy_header((10**12, 5, 3)), [], {}, "cut short"),
    "lying header in a zip": (zipped(npy_header((10**12, 5, 3))), [], {}, "array x: .*cut short"),
    "damaged header": (npy_header((1,))[:20], [], {}, "header is damaged"),
    "damaged zip": (zipped(npy_header((1,)))[:40], [], {}, "damaged"),
}


@pytest.mark.parametrize(("content", "options", "model", "message"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_cause(read, content, options, model, message):
    with pytest.raises(CommandError, match=message):
        read(content, *options, **model)


def test_a_zip_bomb_is_not_unpacked(read, monkeypatch):
    monkeypatch.setattr(arrays, "ANY_COMPRESSION_BYTES", 1 << 20)
    with pytest.raises(CommandError, match="would unpack"):
        read(zipped(npy_header((1 << 18, 1, 3)) + bytes(12 << 18)))
