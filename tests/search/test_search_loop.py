"""Whom the search's loop gives its time to, among made-up candidates on a made-up clock."""

import math
from types import SimpleNamespace

import pytest

from leanlstm.search import clock
from leanlstm.search.loop import Best, Candidate, Loop

JUDGE = SimpleNamespace(
    excess=lambda trial, _: trial.excess,
    passes=lambda trial, _: trial.excess <= 1,
    harm=lambda trial: 0.0 if trial.sized.by_labels else trial.distance**2,
)


@pytest.fixture
def searched(monkeypatch):
    """Gives the best size, the size of each round, and the seconds taken of 600."""
    now = [0.0]
    monkeypatch.setattr(clock, "perf_counter", lambda: now[0])

    def search(excess, sizes, *, trains=True, distance=None, by_labels=False, **options):
        """`excess(size, seconds of training)`, and `distance` likewise; `sizes(best)` are the ladder."""
        rounds = []

        def candidate(size):
            def advance(seconds):
                now[0] += seconds + 1
                rounds.append(size)
                found = excess(size, made.spent + seconds)
                return SimpleNamespace(
                    excess=found,
                    distance=distance(size, made.spent + seconds) if distance else found**0.5,
                    sized=SimpleNamespace(by_labels=by_labels),
                )

            made = Candidate(size * size, advance, trains)
            return made

        loop = Loop(JUDGE, clock.Clock(10), Best(256 * 256))
        loop.run([lambda best: list(map(candidate, sizes(math.isqrt(best.cost))))], rounds=24 * trains, **options)
        return math.isqrt(loop.best.cost), rounds, now[0]

    return search


def cuts(best):
    return [size for size in (best * 3 // 4, best // 2, best * 3 // 8) if size >= 8]


@pytest.mark.parametrize("least", [1, 37, 200, 256])
def test_without_training_it_bisects(searched, least):
    best, rounds, _ = searched(lambda size, _: least / size, lambda _: range(255, 0, -1), trains=False)
    assert (best, len(rounds)) == (least, 8)


def test_it_secures_a_moderate_size_and_then_works_downward(searched):
    best, rounds, _ = searched(lambda size, seconds: 150 / size / seconds**0.5, cuts, patience=0.65)
    assert rounds[:2] == [128, 64]
    assert best <= 16


@pytest.mark.parametrize("least", [24, 48, 96, 192])
def test_a_size_that_always_just_misses_costs_a_little_and_not_everything(searched, least):
    assert searched(lambda size, _: 0.5 if size >= least else 1.01, cuts, patience=0.65)[0] <= least * 4 // 3


def test_where_nothing_comes_close_the_time_is_left_to_later_stages(searched):
    best, rounds, seconds = searched(lambda *_: 50.0, cuts, patience=0.65)
    assert (best, rounds[:2]) == (256, [128, 192])
    assert seconds < 600 / 5


def test_a_miss_trains_on_only_while_it_comes_closer_to_the_original(searched):
    def rounds(distance):
        return len(searched(lambda *_: 1.5, lambda _: [128], distance=distance, patience=0.5)[1])

    assert rounds(lambda _, seconds: 1 / seconds) > rounds(lambda *_: 0.1) == 2


def test_one_candidate_that_stalls_spares_its_ladder_a_second_round(searched):
    assert sorted(searched(lambda *_: 9.0, cuts, patience=0.65)[1]) == [128, 128, 192]


def test_a_model_that_is_small_already_has_time_for_a_long_shot(searched):
    def best(small):
        """A student can sit on a plateau for two rounds, and then learn the task all at once."""
        return searched(lambda _, seconds: 50.0 if seconds < 100 else 0.2, lambda _: [48], patience=0.65, small=small)[
            0
        ]

    assert (best(small=255 * 255), best(small=256 * 256)) == (256, 48)


def test_a_near_miss_trains_on_before_a_far_wider_candidate_is_begun(searched):
    _, rounds, _ = searched(lambda _, seconds: 30 / seconds, lambda _: [128, 64, 32], patience=0.65)
    assert rounds[:2] == [64, 64]


def test_where_progress_cannot_be_seen_only_a_far_miss_is_given_up(searched):
    def best(excess):
        def noisy(_, seconds):
            return excess if seconds < 30 else excess + 1 if seconds < 100 else 0.5

        return searched(noisy, lambda _: [64], by_labels=True, patience=0.65)[0]

    assert (best(5.0), best(200.0)) == (64, 256)


@pytest.mark.parametrize("early", [(37.0, 8.0), (160.0, 40.0)])
def test_a_student_that_starts_slowly_is_not_left_for_a_wider_one(searched, early):
    def excess(size, seconds):
        return 160.0 if size > 64 else early[0] if seconds < 30 else early[1] if seconds < 100 else 0.5

    best, rounds, _ = searched(excess, lambda _: [128, 96, 64, 32, 16], by_labels=True, patience=0.65)
    assert rounds[:3] == [64, 64, 64]
    assert best <= 64


@pytest.mark.parametrize(("excess", "given"), [(160.0, 2), (math.inf, 1)])
def test_one_that_learns_nothing_soon_makes_way(searched, excess, given):
    _, rounds, _ = searched(lambda *_: excess, lambda _: [128, 64, 32], by_labels=True, patience=0.65)
    assert rounds[: given + 1] == [64] * given + [128]


def test_after_an_unlucky_one_a_narrower_one_is_begun(searched):
    def excess(size, seconds):
        return 70.0 if seconds < 30 else 10.0 if seconds < 100 else 0.5 if size == 48 else 4.0

    best, rounds, _ = searched(excess, lambda _: [128, 96, 80, 64, 48, 32, 16, 8], by_labels=True, patience=0.65)
    assert (best, rounds[:4]) == (48, [64, 64, 64, 48])


def test_no_time_is_kept_for_training_the_forms_of_a_student_of_the_labels(searched):
    def rounds(by_labels):
        def excess(size, _):
            return 0.5 if size == 64 else 1.5

        return searched(excess, lambda _: [96, 64, 32], by_labels=by_labels, patience=0.3)[1].count(32)

    assert rounds(by_labels=True) > rounds(by_labels=False)


def test_it_keeps_to_its_time(searched):
    assert 500 < searched(lambda *_: 50.0, cuts)[2] <= 601
