"""The fewer and the more unlike the samples, the further a result keeps from its budget."""

import numpy as np
import pytest
from search_cases import Tagger, error_on, optimize, sequences

from leanlstm.core.confidence import student_factor
from leanlstm.search.errors import LEAST_MARGIN, Tally


def tallied(errors):
    tally = Tally()
    for error in errors:
        tally.add({"y": np.ones(4)}, {"y": np.ones(4) + error})
    return tally.error()


def test_the_margin_shrinks_with_the_samples_and_grows_with_their_spread():
    margins = [tallied([0.01] * count).bound / 0.01 for count in (1, 3, 12, 100)]
    assert margins == sorted(margins, reverse=True)
    assert (margins[0], margins[-1]) == pytest.approx((3, LEAST_MARGIN))
    uneven = tallied([0.001] * 11 + [0.0345])
    assert uneven.value == pytest.approx(0.01, rel=0.01)
    assert uneven.bound > 1.5 * tallied([0.01] * 12).bound


@pytest.mark.parametrize("count", [3, 12])
def test_the_bound_covers_the_true_error_nine_times_in_ten_even_if_errors_are_skewed(count, rng):
    population = 0.01 * np.exp(0.4 * rng.standard_normal(10_000))
    truth = np.sqrt(np.mean(population**2))
    assert np.mean([tallied(rng.choice(population, count)).bound >= truth for _ in range(300)]) >= 0.9


def test_changed_decisions_count_beside_floats_but_leave_the_plain_error_as_documented():
    tally = Tally()
    tally.add({"y": np.ones(4), "ids": np.arange(10)}, {"y": np.ones(4) + 0.01, "ids": np.arange(10) % 7})
    assert tally.error()[:2] == pytest.approx((0.01, 0.3))


@pytest.mark.parametrize(("degrees", "factor"), [(1, 12.71), (2, 4.303), (5, 2.571), (30, 2.042)])
def test_students_factor(degrees, factor):
    assert student_factor(degrees) == pytest.approx(factor, rel=0.01)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_too_few_samples_give_a_warning_and_a_wide_margin(count):
    model = Tagger()
    with pytest.warns(UserWarning, match="too few samples.*give a few dozen"):
        result = optimize(model, sequences(count), max_error=0.06)
    assert 0 < result.plan.measured["held_back"]["error"] < 0.03
    assert error_on(sequences(), result.model, model) < 0.06


def test_copies_of_a_sample_count_once():
    with pytest.warns(UserWarning, match="too few samples, 1"):
        result = optimize(Tagger(), [x.clone() for x in sequences(3) for _ in range(12)], max_error=0.06)
    assert "33 of the samples repeat others, and were left out." in result.notes


def test_enough_samples_need_no_remark():
    assert not any("few" in note for note in optimize(Tagger(), sequences(24), techniques=["precision"]).notes)
