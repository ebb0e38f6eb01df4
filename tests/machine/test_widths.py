"""The latency profile over widths."""

import pytest

from leanlstm.machine import widths


@pytest.fixture
def timings(monkeypatch, tmp_path):
    """Counts the profiles that are timed, on a machine with tiles of 16 units and a slow spot at 32."""
    calls = []

    def timed(grid, threads):
        calls.append(threads)
        return {width: 9.0 if 16 < width <= 32 else float(-(-width // 16)) for width in grid}

    monkeypatch.setattr(widths, "time_widths", timed)
    monkeypatch.setattr(widths, "_known", {})
    monkeypatch.setenv("LEANLSTM_CACHE", str(tmp_path))
    return calls


def test_a_good_width_is_one_that_no_larger_width_matches(timings):
    assert widths.good_widths(widths.profile(64)) == [16, 48, 64]
    assert [widths.next_good_width(width, 62) for width in (1, 16, 17, 49, 61)] == [16, 16, 48, 60, 62]


def test_a_profile_is_timed_once_for_each_machine(timings):
    first = widths.profile(64)
    widths._known.clear()
    assert widths.profile(64) == first
    assert len(timings) == 1
    widths.profile(64, refresh=True)
    assert len(timings) == 2


@pytest.mark.parametrize("damage", ["", "[]", '{"4": 1.0}', '{"4": null}'])
def test_a_damaged_cache_is_timed_again(timings, tmp_path, damage):
    first = widths.profile(64)
    next(tmp_path.glob("widths-*")).write_text(damage)
    widths._known.clear()
    assert widths.profile(64) == first
    assert len(timings) == 2


def test_the_real_kernels_give_a_time_for_every_width():
    times = widths.time_widths([3, 16])
    assert list(times) == [3, 16]
    assert min(times.values()) > 0
