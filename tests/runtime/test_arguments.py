"""Odd arguments that must work, and wrong ones that must be named before native code runs."""

import numpy as np
import pytest
from random_networks import BOTH, assert_same, flat, normal, random_map, random_network, random_state, rows_of

from leanlstm import Engine
from leanlstm.core import PRECISIONS, Affine
from leanlstm.runtime import PackedAffine, active_instruction_set, instruction_sets


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def unaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(array.shape)
    moved[:] = array
    return moved


X, HALF = zeros(4, 3, 5), zeros(2, 3, 19)
LAYOUTS = {
    "transposed": lambda array: array.transpose(1, 0, 2).copy().transpose(1, 0, 2),
    "column-major": np.asfortranarray,
    "every other feature": lambda array: array.repeat(2, axis=2)[:, :, ::2],
    "part of wider rows": lambda array: np.pad(array, 1, constant_values=np.nan)[1:-1, 1:-1, 1:-1],
    "backwards": lambda array: array[::-1, ::-1],
    "mirrored features": lambda array: array[:, :, ::-1],
    "expanded rows": lambda array: np.broadcast_to(array[:1, :1], array.shape),
    "expanded features": lambda array: np.broadcast_to(array[:, :, :1], array.shape),
    "unaligned": unaligned,
    "big-endian": lambda array: array.astype(">f4"),
}


@pytest.fixture
def engine(rng):
    return Engine(random_network(rng))


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_answer_of_a_dense_copy_and_is_left_untouched(rng, layout, precision):
    network = random_network(rng, precision=precision)
    engine, affine = Engine(network), PackedAffine(Affine(network.layers[0][0].input))
    odd = [LAYOUTS[layout](array) for array in (normal(rng, 4, 3, 5), *random_state(rng, network, 3))]
    dense = [np.array(array, np.float32, order="C") for array in odd]
    expected, stream = engine.run(dense[0], dense[1:]), engine.stream(odd[1:])
    assert_same(engine.run(odd[0], odd[1:]), expected)
    assert_same((np.concatenate([stream.run(odd[0][:3]), stream.step(odd[0][3])[None]]), stream.state), expected)
    np.testing.assert_array_equal(affine.run(odd[0]), affine.run(dense[0]))
    for array, copy in zip(odd, dense, strict=True):
        np.testing.assert_array_equal(array, copy)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_with_lengths_each_row_equals_that_row_alone_whatever_the_padding(isa, rng, precision):
    network, lengths = random_network(rng, precision=precision, directions=BOTH, projection=7), [2, 4, 0, 3]
    engine, x, (h, c) = Engine(network), normal(rng, 5, 4, 5), random_state(rng, network, 4)
    x[np.arange(5)[:, None] >= lengths] = [np.nan, np.inf, 1e30, -1, 0]
    batch = engine.run(x, (h, c), lengths)
    for row, length in enumerate(lengths):
        y, state = rows_of(batch, [row])
        assert_same((y[:length], state), engine.run(x[:length, [row]], (h[:, [row]], c[:, [row]])))
        assert not y[length:].any()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("steps", "batch", "lengths"), [(0, 3, None), (4, 0, None), (4, 0, []), (4, 1, [0])])
def test_nothing_to_do_leaves_the_state_unchanged(rng, steps, batch, lengths, threads):
    network = random_network(rng, precision=PRECISIONS, directions=BOTH)
    state = random_state(rng, network, batch)
    found = Engine(network, threads=threads).run(normal(rng, steps, batch, 5), state, lengths)
    assert_same(found, (zeros(steps, batch, 38), state))


def test_a_standalone_map_takes_any_leading_axes(rng):
    packed, x = PackedAffine(Affine(random_map(rng, 7, 5))), normal(rng, 2, 3, 4, 5)
    np.testing.assert_array_equal(packed.run(x)[1, 2, 3], packed.run(x[1, 2, 3]), strict=True)
    assert packed.run(x[:, :0]).shape == (2, 0, 4, 7)


def test_results_share_no_memory_so_zeroing_the_state_affects_only_the_next_call(engine, rng):
    x = normal(rng, 1, 3, 5)
    first = engine.run(x)
    kept = [array.copy() for array in flat(first)]
    y, state = engine.run(x, first[1])
    kept_y = y.copy()
    state.h[:] = state.c[:] = 0
    assert_same(engine.run(x, state), (kept[0], kept[1:]))
    assert_same(first, (kept[0], kept[1:]))
    np.testing.assert_array_equal(y, kept_y)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X.astype(np.float64)}, TypeError, "float32, not float64"),
        ({"x": X.astype(np.int32)}, TypeError, "float32, not int32"),
        ({"x": X.tolist()}, TypeError, "not list"),
        ({"x": None}, TypeError, "not NoneType"),
        ({"x": zeros(4, 3, 6)}, ValueError, r"\(steps, batch, 5\), not \(4, 3, 6\)"),
        ({"x": X[None]}, ValueError, r"not \(1, 4, 3, 5\)"),
        ({"x": zeros()}, ValueError, r"not \(\)"),
        ({"state": (HALF, zeros(2, 4, 19))}, ValueError, r"c .*\(2, 3, 19\).*\(2, 4, 19\)"),
        ({"state": (HALF[0], HALF)}, ValueError, r"h .*\(2, 3, 19\).*\(3, 19\)"),
        ({"state": (HALF.astype(np.float64), HALF)}, TypeError, r"float32 of shape \(2, 3, 19\), not float64"),
        ({"state": (HALF, None)}, TypeError, "not NoneType"),
        ({"state": HALF}, TypeError, r"pair \(h, c\)"),
        ({"state": (HALF, HALF, HALF)}, TypeError, r"pair \(h, c\)"),
        ({"lengths": [4, 4]}, ValueError, r"lengths .*\(3,\).*\(2,\)"),
        ({"lengths": [4, 5, 4]}, ValueError, "between 0 and 4"),
        ({"lengths": [4, -1, 4]}, ValueError, "between 0 and 4"),
        ({"lengths": [1.5, 2, 3]}, TypeError, "whole numbers"),
        ({"mask": np.ones((3, 4), bool)}, ValueError, r"mask .*\(4, 3\).*\(3, 4\)"),
        ({"mask": np.full((4, 3), 0.5)}, ValueError, "booleans"),
    ],
)
def test_run_names_what_is_wrong(engine, arguments, error, message):
    with pytest.raises(error, match=message):
        engine.run(**{"x": X, **arguments})


@pytest.mark.parametrize("sizes", [[2, 3], [3, 3], [3, 1], [6, -1], [], [[3, 2]]])
def test_batch_sizes_must_describe_the_data(engine, sizes):
    with pytest.raises(ValueError, match="batch_sizes"):
        engine.run_packed(zeros(5, 5), sizes)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda stream: stream.step(zeros(3, 6)), ValueError, r"not \(3, 6\)"),
        (lambda stream: stream.step(zeros(3, 5, dtype=float)), TypeError, "float32"),
        (lambda stream: stream.step(zeros(2, 5)), ValueError, "3 row"),
        (lambda stream: stream.step(X), ValueError, r"not \(4, 3, 5\)"),
        (lambda stream: stream.run(X, out=zeros(4, 3, 18)), ValueError, r"out .*\(4, 3, 19\)"),
        (lambda stream: stream.run(X, out=zeros(4, 3, 19, dtype=float)), TypeError, "out .*float32"),
        (lambda stream: stream.run(X, out=np.broadcast_to(zeros(19), (4, 3, 19))), ValueError, "writable"),
        (lambda stream: stream.run((both := zeros(4, 3, 19))[..., :5], out=both), ValueError, "overlap"),
        (lambda stream: stream.restore((HALF, HALF[:1])), ValueError, r"\(2, 3, 19\).*\(1, 3, 19\)"),
        (lambda stream: stream.reset([0, 3]), IndexError, "3"),
    ],
)
def test_a_stream_names_what_is_wrong_and_keeps_its_state(engine, rng, mistake, error, message):
    stream = engine.stream()
    stream.run(normal(rng, 2, 3, 5))
    before = stream.state
    with pytest.raises(error, match=message):
        mistake(stream)
    np.testing.assert_array_equal(stream.state, before)


@pytest.mark.parametrize(("threads", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError), (True, TypeError)])
def test_threads_must_be_a_positive_whole_number(rng, threads, error):
    with pytest.raises(error, match="threads"):
        Engine(random_network(rng), threads=threads)


def test_an_unknown_instruction_set_is_refused_with_the_choices(rng, monkeypatch):
    monkeypatch.setenv("LEANLSTM_ISA", "mmx")
    with pytest.raises(ValueError, match=r"LEANLSTM_ISA is 'mmx'.*portable"):
        Engine(random_network(rng))


def test_wide_tiles_can_be_emulated_but_never_are_by_default(monkeypatch):
    monkeypatch.delenv("LEANLSTM_ISA", raising=False)
    built = instruction_sets().values()
    assert not active_instruction_set().emulated
    if not any(found.emulated for found in built):
        pytest.skip("this is a release build, without the kernels for tests")
    assert {found.lanes for found in built if found.emulated and found.supported} == {8, 16}
