"""The timer, against a clock that only the contestants move."""

import itertools

import pytest

from leanlstm.machine import race, timing


class Clock:
    READING = 1e-7

    def __init__(self):
        self.now, self.order = 0.0, []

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
