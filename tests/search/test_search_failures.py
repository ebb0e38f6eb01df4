"""Bad input is named before any work, and a search that is cut short returns what it had checked."""

import itertools
import math

import pytest
import torch
from search_cases import Tagger, assert_untouched, error_on, forms, machine, optimize, sequences, weights_of
from torch import nn
from torch.nn.functional import mse_loss

import leanlstm
from leanlstm.search.evaluator import Evaluator


def batches(model):
    with torch.no_grad():
        return [(x, model(x)) for x in sequences()]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"samples": []}, ValueError, "there are no samples"),
        ({"samples": iter(())}, ValueError, "already exhausted"),
        ({"samples": {"x": 1}}, TypeError, "samples must be an iterable"),
        ({"samples": [torch.ones(1, 3, 16), torch.full((1, 3, 16), math.nan)]}, ValueError, "sample 1.*NaN"),
        ({"request": torch.full((1, 3, 16), math.inf)}, ValueError, "the request"),
        ({"max_error": -1}, ValueError, "max_error must be finite and at least 0"),
        ({"minutes": 0}, ValueError, "minutes must be finite and above 0"),
        ({"minutes": "2"}, TypeError, "minutes must be a number"),
        ({"max_drop": 0.1}, ValueError, "max_drop is in the units of score="),
        ({"techniques": ["magic"]}, ValueError, "no technique 'magic'"),
        ({"score": 0.9}, TypeError, "score= must be a function"),
        ({"score": lambda model: math.nan}, ValueError, "score returned nan for the original model"),
        ({"score": lambda model: 1 / 0}, ValueError, "score raised ZeroDivisionError on the original model"),
        ({"score": lambda model: [1, 2]}, ValueError, "score must return one number"),
        ({"loss": mse_loss}, ValueError, "loss= is for the batches of train="),
        ({"train": [(torch.ones(2, 3, 16), None)]}, ValueError, "without loss=, the model must take a batch"),
        ({"train": iter([]), "loss": mse_loss}, TypeError, "exhausted after one pass"),
        ({"train": [], "loss": mse_loss}, ValueError, "train= holds no batches"),
        ({"train": [torch.ones(2, 3, 16)], "loss": mse_loss}, ValueError, "must be a pair"),
        ({"train": [(torch.ones(2, 3, 16), None)], "loss": mse_loss}, ValueError, "on the first batch of train="),
    ],
)
@pytest.mark.parametrize("inplace", [False, True])
def test_bad_input_is_named_and_the_model_stays_as_it_was(options, error, words, inplace):
    model = Tagger().train()
    before = weights_of(model)
    with pytest.raises(error, match=words):
        leanlstm.optimize(model, **{"samples": sequences(), **options}, inplace=inplace)
    assert_untouched(model, before)
    assert model.training


def test_a_form_that_cannot_hold_the_weights_is_left_out_with_a_note():
    model = Tagger()
    model.lstm.weight_hh_l0.data[3, 3] = 1e5
    result = optimize(model, sequences(), machine=machine(cache_bytes=2 << 10, memory_rate=1e8))
    notes = [note for note in result.notes if "left out" in note]
    assert notes == [
        "One way to store a matrix was left out: lstm.l0.recurrent: a weight of 1e+05 is beyond the range of float16."
    ]


def test_a_model_without_an_lstm_or_with_nan_is_refused():
    with pytest.raises(ValueError, match=r"found no nn\.LSTM"):
        leanlstm.optimize(nn.Linear(16, 4), sequences())
    model = Tagger()
    model.lstm.weight_hh_l0.data[3, 3] = math.nan
    with pytest.raises(ValueError, match="weight_hh_l0"):
        leanlstm.optimize(model, sequences())


def failing_after(checks, fails, monkeypatch):
    """A score that is sound until so many plans have been checked."""
    model, samples, trials, check = Tagger(), sequences(), [], Evaluator.check
    monkeypatch.setattr(Evaluator, "check", lambda *given, **named: trials.append(check(*given, **named)) or trials[-1])
    return model, samples, lambda each: fails() if len(trials) >= checks else -error_on(samples, each, model)


def test_an_interrupt_returns_the_best_that_was_checked(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    model, samples, score = failing_after(2, interrupt, monkeypatch)
    result = optimize(model, samples, score=score, max_drop=0.1)
    assert len(result.plan.measured["trials"]) == 2
    assert set(forms(result).values()) == {"int8"}
    assert any("interrupted" in note for note in result.notes)


def test_a_score_that_raises_later_ends_the_search_with_a_warning(monkeypatch):
    model, samples, score = failing_after(1, lambda: 1 / 0, monkeypatch)
    with pytest.warns(UserWarning, match="score raised ZeroDivisionError on a candidate"):
        result = optimize(model, samples, score=score, max_drop=0.1)
    assert set(forms(result).values()) == {"int8"}


def test_a_candidate_whose_score_is_nan_is_never_chosen():
    model, samples = Tagger(), sequences()

    def score(candidate):
        error = error_on(samples, candidate, model)
        return math.nan if 1e-5 < error < 0.1 else -error

    result = optimize(model, samples, score=score, techniques=["precision"], max_drop=0.01)
    assert set(forms(result).values()) == {"float32"}
    assert any("score returned NaN" in note for note in result.notes)


def test_a_recovery_that_diverges_leaves_the_checked_result_and_the_model():
    model = Tagger()
    before = weights_of(model)

    def loss(output, target):
        return mse_loss(output, target) + (output - output.detach()).sqrt().sum()  # finite, with a gradient that is not

    with pytest.warns(UserWarning, match="diverged"):
        result = optimize(model, sequences(), train=batches(model), loss=loss, max_error=0.03)
    assert not result.plan.measured["recovered"]
    assert error_on(sequences(), result.model, model) < 0.03
    assert_untouched(model, before)


def test_training_data_that_runs_dry_is_reported():
    model = Tagger()

    class Once:
        source = iter(batches(model))

        def __iter__(self):
            return self.source

    with pytest.warns(UserWarning, match="train= was exhausted after one pass"):
        result = optimize(model, sequences(), train=Once(), loss=mse_loss, max_error=0.03)
    assert error_on(sequences(), result.model, model) < 0.03


def test_no_step_is_begun_once_the_time_is_gone():
    result = optimize(Tagger(), sequences(), minutes=1e-6)
    assert (result.plan.measured["trials"], result.plan.maps) == ([], {})
    assert "ran out of time" in str(result)


def test_an_endless_source_of_samples_is_cut_off():
    endless = (torch.randn(1, 2, 16) for _ in itertools.count())
    result = optimize(Tagger(), endless, techniques=["precision"], minutes=0.1)
    assert 0 < result.plan.measured["calibration_samples"] <= 4096
