"""The functions of leanlstm.h, through ctypes."""

import ctypes
import sys
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from dataclasses import replace

import numpy as np
import pytest
from nam_files import nam_file
from voice_detector import RATE, chances, detector, noise, windows

import leanlstm
from leanlstm.core.files import write_archive
from leanlstm.machine.shapes import Shape
from leanlstm.runtime.libraries import OPERATOR_LIBRARY
from leanlstm.runtime.model_file import to_archive

INVALID_ARGUMENT, CANNOT_READ, INVALID_FILE = 1, 2, 3
TYPES = {"float32": 1, "int32": 2, "int64": 3, "bool": 4}


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("type", c_int32), ("rank", c_int32), ("shape", c_int64 * 8))


class Port(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("type", c_int32), ("rank", c_int32), ("shape", c_int64 * 8), ("state", c_int32))


c = ctypes.CDLL(str(OPERATOR_LIBRARY).replace("leanlstm_onnxruntime", "leanlstm"))
c.leanlstm_error_message.restype = c.leanlstm_model_digest.restype = c_char_p
c.leanlstm_input.restype = c.leanlstm_output.restype = POINTER(Port)
SR = np.array(RATE)


class Failed(Exception):
    pass


def check(status):
    if status:
        raise Failed(status, c.leanlstm_error_message().decode())


def made(function, *arguments):
    check(function(*arguments, byref(handle := c_void_p(1))))
    return handle


def loaded(content):
    return made(c.leanlstm_load_bytes, content, c_size_t(len(content)))


def tensor(array):
    if array is None or isinstance(array, Tensor):
        return array or Tensor()
    return Tensor(array.ctypes.data, TYPES[array.dtype.name], array.ndim, (c_int64 * 8)(*array.shape))


def call(function, handle, *arrays, outputs=2):
    inputs, outputs = (Tensor * len(arrays))(*map(tensor, arrays)), (Tensor * outputs)()
    check(function(handle, inputs, c_size_t(len(arrays)), outputs, c_size_t(len(outputs))))
    return [
        np.ctypeslib.as_array(ctypes.cast(t.data, POINTER(ctypes.c_float)), t.shape[: t.rank]).copy() for t in outputs
    ]


def step(stream, window, state=None):
    return call(c.leanlstm_stream_run, stream, window, state, SR)[0][0, 0]


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    leanlstm.save(detector(3, 2), path := tmp_path_factory.mktemp("c") / "model")
    return path.read_bytes()


def test_a_model_describes_itself_and_runs_at_any_batch(content, rng):
    model = loaded(content)
    ports = [c.leanlstm_input(model, c_size_t(at)).contents for at in range(c.leanlstm_input_count(model))]
    described = [(each.name, each.type, each.shape[: each.rank], each.state) for each in ports]
    assert described == [(b"input", 1, [-1, -1], -1), (b"state", 1, [2, -1, 3], 1), (b"sr", 3, [], -1)]
    assert c.leanlstm_output(model, c_size_t(1)).contents.state == 1
    assert not c.leanlstm_output(model, c_size_t(2))
    assert c.leanlstm_abi_version() == 1
    for rows in (1, 5, 2):
        inputs = rng.standard_normal((rows, 48), np.float32), rng.standard_normal((2, rows, 3), np.float32), SR
        np.testing.assert_equal(call(c.leanlstm_run, model, *inputs), list(detector(3, 2)(*inputs)))


def test_a_stream_is_copied_reset_given_a_state_and_outlives_errors_and_its_model(content):
    stream, frames, wanted = (
        made(c.leanlstm_stream_open, model := loaded(content)),
        windows(noise()),
        chances(detector(3, 2), noise()),
    )
    c.leanlstm_model_free(model)
    assert [step(stream, each) for each in frames[:3]] == list(wanted[:3])
    with pytest.raises(Failed, match="cannot become"):
        step(stream, frames[0][:, :7].copy())
    copy = made(c.leanlstm_stream_copy, stream)
    check(c.leanlstm_stream_reset(stream))
    assert (step(stream, frames[0]), step(copy, frames[3])) == (wanted[0], wanted[3])
    assert (step(copy, frames[0], np.zeros((2, 1, 3), np.float32)), step(copy, frames[1])) == tuple(wanted[:2])
    for each in (stream, copy, None):
        c.leanlstm_stream_free(each)


def test_calls_that_repeat_their_shapes_see_whatever_came_between(tmp_path, rng):
    leanlstm.save(own := leanlstm.Model(nam_file(tmp_path / "amplifier.nam")), tmp_path / "model")
    model, twin = loaded((tmp_path / "model").read_bytes()), own.stream()
    stream, whole = made(c.leanlstm_stream_open, model), np.zeros((64,), np.float32)
    together = (c_void_p * 1)(stream), c_size_t(1)
    for action in rng.choice(["run", "step", "reset", "reserve", "given", "wrong"], 400, p=[0.75, *[0.05] * 5]):
        x = rng.standard_normal(rng.choice([1, 3, 9], p=[0.8, 0.1, 0.1]), np.float32)
        if action == "reset":
            check(c.leanlstm_stream_reset(stream)), twin.reset()
        elif action == "reserve":
            check(c.leanlstm_stream_reserve(stream, (Tensor * 3)(tensor(whole)), c_size_t(3)))
        elif action == "wrong":
            with pytest.raises(Failed, match="must have shape"):
                call(c.leanlstm_stream_run, stream, x[None], None, None, outputs=3)
        elif action == "step":
            found = call(lambda *rest: c.leanlstm_step(rest[0], *together, *rest[1:]), model, x, None, None, outputs=3)
            np.testing.assert_equal(found[0][0], twin(x))
        else:
            h = rng.standard_normal(twin.state["h"].shape, np.float32) if action == "given" else None
            if h is not None:
                twin._start({"h": h, "c": twin.state["c"]})
            np.testing.assert_equal(call(c.leanlstm_stream_run, stream, x, h, None, outputs=3)[0], twin(x))


def test_many_streams_step_as_each_does_alone_and_a_failure_changes_none(content, rng):
    model, x = loaded(content), rng.standard_normal((2, 5, 1, 32), np.float32)
    streams, solos = ([made(c.leanlstm_stream_open, model) for _ in range(5)] for _ in range(2))

    def together(chosen, frames):
        handles = (c_void_p * len(chosen))(*chosen), c_size_t(len(chosen))
        return call(lambda model, *rest: c.leanlstm_step(model, *handles, *rest), model, frames, None, SR)[0][:, 0, 0]

    for frames in x:
        assert list(together(streams, frames)) == list(map(step, solos, frames))
        for last, message in (
            (streams[0], "twice"),
            (None, "NULL"),
            (made(c.leanlstm_stream_open, loaded(content)), "model"),
        ):
            with pytest.raises(Failed, match=message):
                together([*streams[:4], last], frames)


def test_a_state_moves_between_c_and_python_but_not_to_another_model(content):
    model, frames, wanted = loaded(content), windows(noise()), chances(detector(3, 2), noise())
    step(stream := made(c.leanlstm_stream_open, model), frames[0])
    check(c.leanlstm_stream_state(stream, state := (Tensor * 3)(), c_size_t(3)))
    digest = c.leanlstm_model_digest(model)
    assert step(made(c.leanlstm_stream_resume, loaded(content), digest, state, c_size_t(3)), frames[1]) == wanted[1]
    values = np.ctypeslib.as_array(ctypes.cast(state[1].data, POINTER(ctypes.c_float)), (2, 1, 3))
    in_python = detector(3, 2).stream(state=values, model_digest=np.frombuffer(bytes.fromhex(digest.decode()), "u1"))
    assert in_python(frames[1], SR) == wanted[1]
    with pytest.raises(Failed, match="another model"):
        made(c.leanlstm_stream_resume, model, digest[::-1], state, c_size_t(3))


def test_the_digest_covers_the_record_of_a_search(content, tmp_path):
    model = detector(3, 2)
    model._record = {"cpu": "a CPU \u00e9", "error": 1 / 3, "state": model.state}
    leanlstm.save(model, tmp_path / "model")
    digests = [c.leanlstm_model_digest(loaded(each)).decode() for each in ((tmp_path / "model").read_bytes(), content)]
    assert model._digest == leanlstm.Model(tmp_path / "model")._digest == digests[0] != digests[1]


def test_threads_change_no_bit(tmp_path, rng):
    leanlstm.save(wanted := detector(256, 64), tmp_path / "model")
    inputs = rng.standard_normal((32, 320), np.float32), np.zeros((2, 32, 256), np.float32), SR
    model = made(c.leanlstm_load_for_threads, bytes(tmp_path / "model"), 2)
    np.testing.assert_equal(call(c.leanlstm_run, model, *inputs), list(wanted(*inputs)))
    with pytest.raises(Failed, match="threads"):
        made(c.leanlstm_load_for_threads, bytes(tmp_path / "model"), 0)


X, H = np.zeros((1, 16), np.float32), np.zeros((2, 1, 3), np.float32)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((X, H), "has 3 inputs and 2 outputs, not 2 and 2"),
        ((X, None, SR), "state. must be float32"),
        ((X, H, SR.astype(np.int32)), "must be int64"),
        ((X, H[:1], SR), "must have shape"),
        ((Tensor(None, 1, 2, (1, 16)), H, SR), "is NULL"),
        ((Tensor(1, 1, 9), H, SR), "from 0 to 8"),
        ((Tensor(1, 1, 2, (1, -16)), H, SR), "a size of -16"),
        ((Tensor(1, 1, 2, (2**62, 2**62)), H, SR), "which is the limit"),
    ],
)
def test_a_wrong_call_is_a_code_with_a_message(content, inputs, message):
    with pytest.raises(Failed, match=message) as failure:
        call(c.leanlstm_run, loaded(content), *inputs)
    assert failure.value.args[0] == INVALID_ARGUMENT


def test_what_cannot_be_loaded_is_named(tmp_path, rng, capfd):
    leanlstm.save(leanlstm.Engine(Shape(2, 2, 1, 1, 1).random_network(rng)), tmp_path / "engine")
    cases = {
        "missing": (CANNOT_READ, "No such file"),
        "": (CANNOT_READ, "denied" if sys.platform == "win32" else "directory"),
        "engine": (INVALID_FILE, "leanlstm.Model"),
    }
    for name, (status, message) in cases.items():
        assert c.leanlstm_load(bytes(tmp_path / name), byref(model := c_void_p(1))) == status
        assert model.value is None
        assert message in c.leanlstm_error_message().decode()
    assert c.leanlstm_load(None, byref(model)) == c.leanlstm_load(b"x", None) == INVALID_ARGUMENT
    assert c.leanlstm_stream_reset(None) == c.leanlstm_stream_open(None, byref(model)) == INVALID_ARGUMENT
    assert capfd.readouterr() == ("", "")


def test_a_path_need_not_be_ascii(tmp_path):
    leanlstm.save(detector(), path := tmp_path / "größe 模型")
    check(c.leanlstm_load(bytes(path), byref(model := c_void_p())))
    c.leanlstm_model_free(model)
    status = c.leanlstm_load("größe".encode("latin-1"), byref(model))
    assert status == (INVALID_ARGUMENT if sys.platform == "win32" else CANNOT_READ)


def test_a_stream_refuses_a_state_that_would_fill_the_memory(tmp_path):
    graph = detector(3, 2).graph
    inputs = [port._replace(shape=(2, 1 << 28, 3)) if port.name == "state" else port for port in graph.inputs]
    write_archive(to_archive(replace(graph, inputs=tuple(inputs)), {"stateN": "state"}), tmp_path / "model")
    with pytest.raises(Failed, match=r"more than 2\^24 values"):
        made(c.leanlstm_stream_open, loaded((tmp_path / "model").read_bytes()))


def test_every_changed_byte_or_cut_is_an_error_or_the_same_numbers(content):
    x = windows(noise())[0]
    wanted = call(c.leanlstm_run, loaded(content), x, H, SR)
    for at, byte in enumerate(content):
        for damaged in (content[:at], *(content[:at] + bytes([byte ^ bits]) + content[at + 1 :] for bits in (1, 0x29))):
            if (status := c.leanlstm_load_bytes(damaged, c_size_t(len(damaged)), byref(model := c_void_p()))) == 0:
                np.testing.assert_equal(call(c.leanlstm_run, model, x, H, SR), wanted)
                c.leanlstm_model_free(model)
            assert status in (0, INVALID_FILE)
