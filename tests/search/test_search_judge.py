"""Which scores are believed."""

from types import SimpleNamespace

import numpy as np
import pytest

from leanlstm.core.plan import Choice
from leanlstm.search.errors import Error
from leanlstm.search.evaluator import root_probabilities
from leanlstm.search.job import Job
from leanlstm.search.judge import Judge, Trial


def judged(*errors_and_drops, resized=False, from_scratch=()):
    judge = Judge(Job(samples=[], score=len, max_drop=1))
    judge.original_score = 0.0
    for index, (error, drop) in enumerate(errors_and_drops):
        sized = SimpleNamespace(is_resized=resized, trained=True, from_scratch=index in from_scratch, by_labels=False)
        judge.trials.append(Trial(sized, {"map": Choice("int8")}, {}, Error.exactly(error), -drop, True))
    return judge


def verdicts(*errors_and_drops, **options):
    judge = judged(*errors_and_drops, **options)
    return [judge.passes(trial) for trial in judge.trials]


@pytest.mark.parametrize(("drop", "passes"), [(0.7, True), (0.9, False), (1.1, False)])
def test_a_lone_score_keeps_a_fifth_of_the_budget_back(drop, passes):
    assert verdicts((0.1, drop)) == [passes]


def test_a_lucky_score_beyond_two_bad_ones_is_not_believed():
    assert verdicts((0.10, 1.4), (0.11, 1.6), (0.12, 0.0)) == [False, False, False]


def test_a_bad_score_further_out_does_not_spoil_a_good_one():
    assert verdicts((0.10, 0.1), (0.11, 0.2), (0.15, 9.0)) == [True, True, False]


def test_a_model_that_learnt_from_scratch_is_not_judged_by_the_cuts():
    assert verdicts((0.10, 1.4), (0.11, 1.6), (0.12, 0.0), from_scratch=[2]) == [False, False, True]


def by_labels(*widths_and_drops):
    """The verdicts on students of the labels alone. The later ones happen to be the further from the original."""
    judge = judged(*((0.5 + 0.01 * index, drop) for index, (_, drop) in enumerate(widths_and_drops)))
    for trial, (width, _) in zip(judge.trials, widths_and_drops, strict=True):
        trial.sized.by_labels, trial.sized.widths = True, {"lstm.l0": width}
    return [judge.passes(trial) for trial in judge.trials]


def test_a_student_of_the_labels_must_score_as_well_as_the_original():
    assert by_labels((64, -0.1), (48, 0.1)) == [True, False]


def test_only_its_own_later_rounds_count_against_a_student_of_the_labels():
    assert by_labels((32, 9.0), (64, 7.0), (64, -2.0)) == [False, False, True]
    assert by_labels((64, -0.5), (64, 2.0)) == [False, False]


@pytest.mark.parametrize(
    ("drops", "passes"), [((-3.0, -2.0, 40.0), [True, True, False]), ((4.0, 5.0, -1.0), [False, False, False])]
)
def test_the_forms_of_a_student_of_the_labels_are_ranked_by_speed_and_not_by_distance(drops, passes):
    """Here each is faster than the last, and happens to be nearer to the original."""
    judge = judged(*zip((0.77, 0.76, 0.75), drops, strict=True), resized=True)
    student = judge.trials[0].sized
    student.by_labels, student.seconds = True, lambda selection: selection["map"].rank
    for trial, rank in zip(judge.trials, (32, 16, 8), strict=True):
        trial.sized, trial.selection, trial.was_trained = student, {"map": Choice("int8", rank)}, False
    assert [judge.passes(trial) for trial in judge.trials] == passes


def of_real_values(*errors_and_drops, predicts_values=True):
    """Without its matrices, at a distance of 1, the model loses 100 budgets."""
    judge = judged(*errors_and_drops, resized=True)
    judge.drop_per_square = 100.0 * predicts_values
    return judge


@pytest.mark.parametrize("predicts_values", [False, True])
def test_a_good_score_far_from_the_original_is_believed_of_classes_and_not_of_real_values(predicts_values):
    judge = of_real_values((0.1, 0.3), (0.35, -0.5), predicts_values=predicts_values)
    near, far = judge.trials
    assert (judge.passes(near), judge.passes(far)) == (True, not predicts_values)


def test_many_lucky_rounds_of_one_model_do_not_vouch_for_each_other():
    judge = of_real_values(*[(0.35 - index / 1000, -2.0) for index in range(8)])
    assert not any(map(judge.passes, judge.trials))


def test_real_values_far_from_the_original_pass_if_they_beat_it_by_far():
    judge = of_real_values((0.35, -5.0))
    assert judge.passes(judge.trials[0])


@pytest.mark.parametrize(("rank", "passes"), [(None, True), (8, False)])
def test_what_is_fitted_to_a_few_samples_takes_the_error_margin_twice(rank, passes):
    judge = Judge(Job(samples=[], max_error=0.02))
    sized = SimpleNamespace(is_resized=False, trained=False)
    few, many = (
        Trial(sized, {"map": Choice("int8", rank)}, {}, Error(0.013, 0.013, 0.013 * margin), None, False)
        for margin in (1.4, 1.1)
    )
    assert (judge.passes(few), judge.passes(many)) == (passes, True)


def test_noisy_scores_cost_a_wider_margin():
    steady, noisy = [(0.10, 0.4), (0.11, 0.5), (0.12, 0.6)], [(0.10, 2.0), (0.11, -1.6), (0.12, 0.6)]
    assert (verdicts(*steady)[2], verdicts(*noisy)[2]) == (True, False)


@pytest.mark.parametrize("drop", [np.nan, np.inf, -np.inf])
def test_a_score_that_is_not_finite_never_passes(drop):
    assert verdicts((0.1, 0.0), (0.1, drop)) == [True, False]


def test_logits_are_compared_by_their_probabilities():
    logits = np.float32([[2, 1, -30, -np.inf]])
    roots = root_probabilities(logits)
    np.testing.assert_allclose(roots**2, [[0.731, 0.269, 0, 0]], atol=1e-3)
    np.testing.assert_allclose(root_probabilities(logits + np.float32([500, 500, 480, 0])), roots, atol=1e-6)


@pytest.mark.parametrize(("error", "passes"), [(None, True), (max, False)])
def test_an_error_of_the_worst_sample_keeps_to_the_budget_itself_on_variations(error, passes):
    judge, sized = Judge(Job(samples=[], max_error=0.05, error=error)), SimpleNamespace(is_resized=False, trained=False)
    judge.fainter["quieter"] = 1
    trial = Trial(sized, {"map": Choice("int8")}, {}, Error.exactly(0.01), None, False, beyond={"quieter": 0.04})
    trial.varied_bound = 0.06
    assert judge.passes(trial) == passes
