"""The budget holds on the request, and twice the budget at other levels and in longer runs than the samples show."""

from functools import partial

import numpy as np
import pytest
import torch
from search_cases import ModelledTimer, Tagger, error_on, forms, machine, optimize, sequences
from torch import nn

import leanlstm
from leanlstm import search
from leanlstm.core.plan import Choice, Plan
from leanlstm.search import training
from leanlstm.search.hosts.model import ModelHost
from leanlstm.search.hosts.pytorch import TorchHost
from leanlstm.search.variations import Variations, level_of

BUDGET = 0.02
UNTRAINED = {"techniques": ["precision", "svd", "sparsity"], "minutes": 0.5}


def speech(count, decibels=0, frames=24):
    """Frames of 256 values, whose levels span 35 dB."""
    levels = 10 ** ((decibels - 15 - 35 * torch.rand(count, 1, frames, 1)) / 20)
    return list(levels * torch.randn(count, 1, frames, 256))


def log_spectra(waves):
    return [torch.fft.rfft(each)[..., 1:].abs().square().log10() for each in waves]


class Detector(nn.Module):
    """Each of its features answers to a band of levels, so those for very quiet or loud frames are idle on speech."""

    def __init__(self, reads_spectra):
        super().__init__()
        self.reads_spectra, self.tagger = reads_spectra, Tagger(inputs=128, hidden=96)

    def forward(self, x):
        decibels = 10 * x.mean(-1, True) - 21.6 if self.reads_spectra else 10 * x.square().mean(-1, True).log10()
        return self.tagger((1 - (decibels.clamp(-100, 30) - torch.linspace(-100, 30, 128)).abs() / 4).relu())


@pytest.fixture
def untrained(monkeypatch):
    monkeypatch.setattr(training, "LEAST_STEPS", np.inf)
    monkeypatch.setattr("leanlstm.nn.train.fine_tuning.MOST_STEPS", 10)  # a plan that only rounds is trained regardless


@pytest.mark.parametrize("features", [list, log_spectra])
def test_the_budget_holds_twice_over_on_quiet_and_loud_speech(features, untrained):
    model = Detector(features is log_spectra).eval()
    result = optimize(model, features(speech(36)), **UNTRAINED)
    assert set(forms(result).values()) != {"float32"}
    for decibels in (-40, -20, 0, 20, 40):
        assert error_on(features(speech(8, decibels)), result.model, model) < 2 * BUDGET
    assert {"much quieter", "much louder", "noisier", "silent", "longer"} <= result.plan.measured["variations"].keys()
    assert "9 variation(s), error" in str(result)


def test_a_level_is_a_factor_in_a_waveform_and_an_offset_in_a_log_spectrum():
    waves = speech(36)
    wave, spectrum = (level_of(torch.stack(each).numpy().ravel()) for each in (waves, log_spectra(waves)))
    assert (20 * np.log10(wave.factor), wave.offset) == (pytest.approx(32, abs=2), 0)
    assert (spectrum.factor, 10 * spectrum.offset) == (1, pytest.approx(28, abs=5))


@pytest.mark.parametrize("kind", ["normalised", "ids", "mask", "zeros", "few"])
def test_what_has_no_level_keeps_its_values(kind, rng):
    bursts = np.repeat(rng.random(40) ** 4, 256)
    values = {
        "normalised": rng.standard_normal(10_240),
        "ids": np.floor(5_000 * bursts * rng.random(10_240)),
        "mask": np.where(rng.random(10_240) < bursts, -1e9, 0.0),
        "zeros": np.zeros(10_240),
        "few": np.array([0.001, 1000.0]),
    }
    assert level_of(values[kind]) is None


def tracker():
    """Its memory is long, and so the error of int8 grows for hundreds of steps."""
    model = Tagger(hidden=128, outputs=8)
    model.lstm.bias_hh_l0.data[128:256] += 4
    return model


def test_the_budget_holds_on_a_request_that_is_longer_than_the_samples(untrained):
    model, request = tracker(), torch.randn(1, 600, 16)
    result = optimize(model, sequences(48, steps=10, batch=1), request=request, **UNTRAINED)
    assert error_on([request], result.model, model) <= BUDGET


@pytest.mark.parametrize("given", ["max_error", "score", "plan"])
def test_a_plan_that_fails_only_on_the_request_is_turned_down(given, untrained, recwarn):
    """One input of the request is so large that int8 loses the others."""
    model, samples, request = Tagger(hidden=128), sequences(24), torch.randn(2, 12, 16)
    model.lstm.weight_ih_l0.data[:, 0], request[..., 0] = 0, 1e4
    options = {
        "max_error": UNTRAINED,
        "score": {"score": lambda fast: -error_on(samples, fast, model), "max_drop": 0.02, **UNTRAINED},
        "plan": {"plan": Plan({"lstm.l0.input": Choice("int8")}), "minutes": 0.5},
    }[given]
    assert forms(optimize(model, samples, **options))["lstm.l0.input"].startswith("int8")
    result = optimize(model, samples, request=request, **options)
    assert error_on([request], result.model, model) < (0.1 if given == "score" else BUDGET)
    if given == "plan":
        assert "on the request, where 0.02 is allowed" in str(recwarn.pop().message)


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.tracker = tracker()

    def forward(self, x, h, c):
        y, (h, c) = self.tracker.lstm(x, (h, c))
        return self.tracker.head(y), h, c


def through(model, frames):
    state, found = [torch.zeros(1, 1, 128)] * 2, []
    for frame in frames:
        y, *state = model(frame, *state)
        found.append(torch.as_tensor(y))
    return torch.cat(found, 1)


@pytest.mark.parametrize("way", ["sequences", "call", "state"])
def test_twice_the_budget_holds_once_the_memory_has_filled(way, untrained):
    model, long = Stepper().eval(), sequences(4, steps=500, batch=1)
    short = sequences(24, steps=10, batch=1)
    if way == "sequences":
        fast = optimize(model.tracker, short, **UNTRAINED).model
    elif way == "call":
        fast = optimize(model, [list(x.split(1, 1)) for x in short], call=through, **UNTRAINED).model.tracker
    else:
        whole = leanlstm.Model(model, (short[0][:, :1], torch.zeros(1, 1, 128), torch.zeros(1, 1, 128)))
        outputs = [each.name for each in ModelHost(whole)._session.get_outputs()]
        host = ModelHost(whole, state=dict(zip(outputs[1:], "hc", strict=True)))
        clips = [[{"x": frame.numpy()} for frame in x.split(1, 1)] for x in short]
        stepper = search.optimize(
            host, search.Job(samples=clips), search.Clock(0.5), partial(ModelledTimer, machine())
        ).model

        def fast(x):
            stream = stepper.stream()
            return torch.cat([torch.as_tensor(stream(x=frame.numpy())) for frame in x.split(1, 1)], 1)

    assert error_on(long, fast, model.tracker) < 2 * BUDGET


class Packer(Tagger):
    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(self.lstm(packed)[1][0])


def test_samples_are_joined_along_time_and_their_lengths_follow():
    samples = [(torch.randn(3, steps, 16), torch.tensor([steps, 2, 5])) for steps in (60, 50, 70)]
    with TorchHost(Packer()) as host:
        x, lengths = next(Variations(host, samples, 10).of(samples)["longer"])
    torch.testing.assert_close(x[:, :180], torch.cat([each for each, _ in samples], 1))
    assert lengths.tolist() == [600] * 3 == [x.shape[1]] * 3


class Fussy(Tagger):
    def forward(self, x):
        if x.shape[1] != 24 or not 1e-3 < x.abs().max() < 1:
            raise RuntimeError("not in the range that I was made for")
        return super().forward(x)


def test_variations_that_a_model_refuses_are_left_out(untrained):
    result = optimize(Fussy(inputs=256), speech(24), max_error=0.05, **UNTRAINED)
    assert set(forms(result).values()) != {"float32"}
    assert "quieter" in (checked := result.plan.measured["variations"])
    assert not {"much louder", "silent", "longer"} & checked.keys()


def test_a_score_is_not_joined_by_variations(untrained):
    model, samples = Tagger(inputs=256), speech(12)
    result = optimize(model, samples, score=lambda fast: -error_on(samples, fast, model), max_drop=0.05, **UNTRAINED)
    assert result.plan.measured["variations"] == {}


def test_a_stream_is_also_checked_on_long_runs_at_other_levels():
    model, clips = Tagger(inputs=256), [list(x.split(1, 1)) for x in speech(12)]
    with TorchHost(model, call=lambda model, clip: model(torch.cat(clip, 1))) as host:
        varied = Variations(host, clips, 10).of(clips)
        usual, quiet, loud = (torch.cat(next(varied[f"longer{each}"])) for each in ("", " and quieter", " and louder"))
    assert len(usual) == len(quiet) == len(loud) >= 480
    assert 100 * quiet.std() < 10 * usual.std() < loud.std()
