"""`model.step`, and a state that moves."""

import pickle
import resource

import numpy as np
import pytest
import safetensors.numpy
from c_library.voice_detector import RATE, detector
from fresh_process import run_python

import leanlstm

SR = np.array(RATE)


def frames(rng, count, length=48):
    return rng.standard_normal((count, 1, length), np.float32)


def test_each_stream_equals_its_solo_run_as_streams_join_and_leave(rng, isa):
    model, pairs = detector(), []
    for _ in range(30):
        pairs += [(model.stream(), model.stream()) for _ in range(rng.integers(12))]
        pairs = [pair for pair in pairs if rng.random() < 0.95]
        chosen = [pairs[at] for at in rng.permutation(len(pairs))[: rng.integers(len(pairs) + 1)]]
        x = frames(rng, len(chosen), 16 * rng.integers(1, 4))
        found = model.step([stream for stream, _ in chosen], x, SR)
        assert found.shape == (len(chosen), 1, 1)
        np.testing.assert_equal(list(found), [solo(each, SR) for (_, solo), each in zip(chosen, x, strict=True)])
    np.testing.assert_equal(*zip(*[(stream.state, solo.state) for stream, solo in pairs], strict=True))


def test_an_input_has_a_row_for_each_stream_or_goes_to_all(rng):
    model, x, rates = detector(), frames(rng, 3), np.array([8000, 16000, 24000])
    found = model.step([model.stream() for _ in x], sr=rates, input=x[0].astype(float))
    np.testing.assert_array_equal(found, [model.stream()(x[0], rate) for rate in rates])


def test_a_nan_stays_in_its_stream(rng, isa):
    model, x = detector(), frames(rng, 9)
    clean = model.step([model.stream() for _ in x], x, SR)
    x[4, 0, 7] = np.nan
    found = model.step([model.stream() for _ in x], x, SR)
    assert np.isnan(found[4])
    np.testing.assert_array_equal(np.delete(found, 4), np.delete(clean, 4))


def test_a_bad_call_is_named_and_changes_no_state(rng):
    model, x = detector(), frames(rng, 3)
    model.step(streams := [model.stream() for _ in x], x, SR)
    before, wide = [each.state for each in streams], model.stream(state=np.zeros((2, 5, 12)))
    for given, inputs, message in [
        (streams, (x[:2], SR), "a row for each of the 3 streams"),
        (streams, (x[..., :7], SR), "cannot become"),
        (streams, (x,), "lacks the input 'sr'"),
        (streams, (x, 0.5), "must be int64"),
        ([*streams[:2], streams[0]], (x, SR), "twice"),
        ([*streams[:2], detector().stream()], (x, SR), "model"),
        ([*streams[:2], None], (x, SR), "stream"),
        ([*streams[:2], wide], (x, SR), "shape"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            model.step(given, *inputs)
    np.testing.assert_equal([each.state for each in streams], before)


def test_a_state_goes_on_in_another_process(rng, tmp_path):
    leanlstm.save(model := detector(), tmp_path / "model")
    (stream := model.stream())(frames(rng, 1)[0], SR)
    safetensors.numpy.save_file(stream.state, tmp_path / "state")
    code = f"""
        import leanlstm, numpy, safetensors.numpy, sys
        stream = leanlstm.load(sys.argv[1]).stream(**safetensors.numpy.load_file(sys.argv[2]))
        print(float(stream(numpy.ones((1, 16)), {RATE})[0, 0]))
    """
    copied = pickle.loads(pickle.dumps(stream))
    found = float(run_python(code, tmp_path / "model", tmp_path / "state"))
    assert found == copied(np.ones((1, 16)), SR) == stream(np.ones((1, 16)), SR)


def test_a_state_of_another_model_is_refused_though_it_has_the_same_shapes():
    with pytest.raises(ValueError, match="another model"):
        detector(features=8).stream(**detector(features=4).stream().state)


@pytest.mark.skipif(not hasattr(resource, "RUSAGE_THREAD"), reason="it reads /proc")
def test_a_stream_costs_its_state_and_memory_stays_flat():
    code = f"""
        import numpy as np
        from c_library.voice_detector import detector
        def used():
            return int(open("/proc/self/statm").read().split()[1]) * {resource.getpagesize()}
        model, x, rng = detector(), np.ones((64, 1, 16), "f"), np.random.default_rng(0)
        def churn(calls):
            for _ in range(calls):
                live[rng.integers(64)] = model.stream()
                count = rng.integers(65)
                model.step(live[:count], x[:count], {RATE})
        live = [model.stream() for _ in x]
        churn(1000)
        first = used()
        churn(20_000)
        second = used()
        live = [model.stream() for _ in range(10_000)]
        for at in range(0, 9_984, 64):
            model.step(live[at : at + 64], x, {RATE})
        print(second - first, (used() - second) / 10_000)
    """
    grown, each = map(float, run_python(code).split())
    assert grown < 200_000
    assert each < 2 * 12 * 4 + 1000
