"""Which scores are believed."""

from types import SimpleNamespace

import pytest

from leanlstm.core.plan import Choice
from leanlstm.search.errors import Error
from leanlstm.search.job import Job
from leanlstm.search.judge import Judge, Trial


def verdicts(*errors_and_drops):
    judge = Judge(None, Job(samples=[], score=len, max_drop=1), SimpleNamespace(seconds=[]))
    judge.original_score = 0.0
    sized, selection = SimpleNamespace(narrowed={}), {"map": Choice("int8")}
    judge.trials = [Trial(sized, selection, {}, Error.exactly(e), -drop, True) for e, drop in errors_and_drops]
    return [judge.passes(trial) for trial in judge.trials]


@pytest.mark.parametrize(("drop", "passes"), [(0.7, True), (0.9, False), (1.1, False)])
def test_a_lone_score_keeps_a_fifth_of_the_budget_back(drop, passes):
    assert verdicts((0.1, drop)) == [passes]


def test_a_lucky_score_beyond_two_bad_ones_is_not_believed():
    assert verdicts((0.10, 1.4), (0.11, 1.6), (0.12, 0.0)) == [False, False, False]


def test_a_bad_score_further_out_does_not_spoil_a_good_one():
    assert verdicts((0.10, 0.1), (0.11, 0.2), (0.15, 9.0)) == [True, True, False]
