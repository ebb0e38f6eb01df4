"""The timer, against a clock that only the contestants move."""

import itertools

import pytest

from leanlstm.machine import laps, race, stopwatch, timing
from leanlstm.machine.timing import Laps


class Clock:
    READING = 1e-7

    def __init__(self):
        self.now, self.order, self.waited = 0.0, [], 0.0

    def read(self):
        self.now += self.READING
        return self.now

    def contestant(self, name, seconds):
        def call():
            self.now += seconds() if callable(seconds) else seconds
            self.order.append(name)

        return call


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "perf_counter", clock.read)
    monkeypatch.setattr(stopwatch, "perf_counter", clock.read)
    monkeypatch.setattr(stopwatch, "thread_time", lambda: clock.now - clock.waited)
    monkeypatch.setattr(stopwatch.Stopwatch, "_wait", lambda self: 0.0 if self._file is None else clock.waited)
    return clock


@pytest.mark.parametrize(
    ("costs", "budget"), [([1e-6, 2e-6], 0.02), ([1e-6, 4e-3], 0.1), ([0.03, 0.05], 0.5), ([1, 0.3, 1e-3], 5)]
)
def test_calls_of_any_length_are_timed_within_the_budget(clock, costs, budget):
    times = race({cost: clock.contestant(cost, cost) for cost in costs}, seconds=budget)
    assert times == {cost: pytest.approx(cost, rel=0.01) for cost in costs}
    assert 0.5 * budget < clock.now <= 1.05 * budget


def test_a_call_longer_than_the_budget_is_made_only_twice(clock):
    assert race({"slow": clock.contestant("slow", 1)}, seconds=0.1) == {"slow": pytest.approx(1)}
    assert len(clock.order) == 2


def test_contestants_take_turns(clock):
    race({name: clock.contestant(name, 1e-3) for name in "ab"}, seconds=0.1, rounds=3)
    assert "".join(name for name, _ in itertools.groupby(clock.order)) == "ababab"


def test_a_slow_first_call_and_a_slow_spell_do_not_count(clock):
    def cost():
        return 0.05 if not clock.order else 3e-3 if 0.4 < clock.now < 0.6 else 1e-3

    times = race({name: clock.contestant(name, cost) for name in "ab"}, seconds=1)
    assert times == pytest.approx({"a": 1e-3, "b": 1e-3}, rel=0.01)


def test_an_empty_race_has_no_results():
    assert race({}, seconds=1) == {}


@pytest.mark.parametrize(("seconds", "rounds"), [(0, 5), (float("nan"), 5), (float("inf"), 5), (1, 0)])
def test_a_race_needs_time_and_rounds(seconds, rounds):
    with pytest.raises(ValueError, match="positive time and at least one round"):
        race({"a": int}, seconds=seconds, rounds=rounds)


def sharing(clock, seconds, every=3e-3):
    """A call on a core that goes to three other processes after each time slice."""

    def call():
        slices = (clock.now - clock.waited + seconds) // every - (clock.now - clock.waited) // every
        clock.waited += 3 * every * slices
        clock.now += seconds + 3 * every * slices

    return call


@pytest.mark.skipif(not (stopwatch.THREADS.parent / "schedstat").exists(), reason="the system does not report waits")
@pytest.mark.parametrize(("slow", "fast"), [(9e-3, 1e-3), (0.2, 2e-3), (4e-3, 1e-4)])
def test_time_spent_waiting_for_the_core_does_not_count(clock, slow, fast):
    found = laps({"slow": sharing(clock, slow), "fast": sharing(clock, fast)}, seconds=20, rounds=7)
    assert found.gain("fast", "slow") == (pytest.approx(slow / fast, rel=0.02), pytest.approx(0, abs=0.02), True)


def test_where_the_system_does_not_report_waits_a_shared_core_makes_a_race_unreliable(clock, monkeypatch, tmp_path):
    monkeypatch.setattr(stopwatch, "THREADS", tmp_path)
    quiet = laps({name: clock.contestant(name, 1e-3) for name in "ab"}, seconds=1, rounds=7)
    shared = laps({"a": sharing(clock, 9e-3), "b": sharing(clock, 1e-3)}, seconds=1, rounds=7)
    assert (quiet.gain("a", "b").reliable, shared.gain("a", "b").reliable) == (True, False)


def test_a_gain_counts_only_beyond_its_noise():
    steady = Laps({"old": [1.0] * 7, "new": [0.9, 0.91, 0.89, 0.9, 0.9, 0.91, 0.89]}).gain("new", "old")
    erratic = Laps({"old": [1.0] * 7, "new": [0.9, 1.3, 0.6, 1.2, 0.7, 0.8, 1.1]}).gain("new", "old")
    assert steady.ratio == erratic.ratio == pytest.approx(1 / 0.9)
    assert (steady.exceeds(1.05), steady.reliable) == (True, True)
    assert (erratic.exceeds(1.05), erratic.reliable) == (False, False)


def test_drift_that_hits_both_alike_is_no_noise_and_one_round_is_never_reliable():
    drift = [1, 2, 3, 2, 1, 4, 1]
    assert Laps({"old": drift, "new": [each / 2 for each in drift]}).gain("new", "old") == (2, 0, True)
    assert not Laps({"old": [2], "new": [1]}).gain("new", "old").reliable
