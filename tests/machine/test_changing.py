"""A timed call gets other values each time, and the same work."""

import numpy as np

from leanlstm.machine import changing


def seen_by_calls(*inputs, count=200):
    seen = []
    call = changing(lambda: seen.append([each.copy() for each in inputs]), inputs)
    for _ in range(count):
        call()
    return seen


def test_values_hardly_ever_repeat_and_are_put_back(rng):
    x = rng.standard_normal((50, 40), np.float32)[:, ::2]
    before = x.copy()
    assert len({each.tobytes() for (each,) in seen_by_calls(x)}) > 190
    np.testing.assert_array_equal(x, before)


def test_ids_stay_ids_and_padding_and_lengths_stay_as_they_are(rng):
    lengths = np.array([40, 25, 9])
    ids = np.where(np.arange(40) < lengths[:, None], rng.integers(2, 500, (3, 40)), 1)
    seen = seen_by_calls(ids, lengths)
    assert len({each.tobytes() for each, _ in seen}) > 190
    for changed, own_lengths in seen:
        assert np.isin(changed, ids).all()
        assert (changed != 1).sum(1).tolist() == own_lengths.tolist() == [40, 25, 9]


def test_a_model_that_refuses_a_change_gets_the_request_itself():
    times = np.arange(1.0, 9)

    def total():
        if (np.diff(times) <= 0).any():
            raise ValueError("times must rise")
        return times.sum()

    call = changing(total, [times, "a name", np.array([]), np.array(3)])
    assert {call() for _ in range(20)} == {36}
