"""What a search prints of speed is what it measured, and it keeps to its clock."""

import itertools
import warnings

import pytest
import torch
from search_cases import ModelledTimer, Tagger, forms, optimize, sequences

import leanlstm
from leanlstm.compress import rewrite_part
from leanlstm.core.plan import Choice
from leanlstm.machine.timing import Laps
from leanlstm.nn.train.fine_tuning import Trainer
from leanlstm.search import clock
from leanlstm.search.hosts.pytorch import TorchHost
from leanlstm.search.stages import conclusion, final_race
from leanlstm.search.stages.forms import SETBACKS
from leanlstm.search.stages.measurements import Measurements
from leanlstm.search.timer import Timer


def raced(monkeypatch, seconds, *, disturbed=False):
    """A search whose last race gives `seconds(trial)` for each round. The original takes 1."""

    def race(self, sample, trials, *_):
        return Laps({None: [1.0] * 7} | {trial: seconds(trial) for trial in trials}, disturbed)

    monkeypatch.setattr(Timer, "race", race)
    return leanlstm.optimize(Tagger(), sequences(36), techniques=["precision"], minutes=0.5, max_error=0.05)


def test_a_gain_within_the_noise_returns_the_original(monkeypatch):
    result = raced(monkeypatch, lambda trial: [0.9, 1.3, 0.6, 1.2, 0.7, 0.8, 1.1])
    assert result.plan.maps == {}
    assert any("within the noise" in note for note in result.notes)


def test_a_lossy_plan_must_beat_float32_by_more_than_the_noise(monkeypatch):
    result = raced(
        monkeypatch, lambda trial: [0.5] * 7 if trial.is_lossless else [0.45, 0.6, 0.3, 0.55, 0.35, 0.4, 0.6]
    )
    assert set(forms(result).values()) == {"float32"}


@pytest.mark.parametrize(("seconds", "drops"), [(0.47, False), (0.4, True)])
def test_a_plan_that_drops_weights_must_lead_mere_rounding_by_a_tenth(monkeypatch, seconds, drops):
    def conclude(original, evaluator, *others):
        finalists = [
            evaluator.check(original, dict.fromkeys(original.sites, choice))
            for choice in (Choice("int8", rank=2), Choice("int8"))
        ]
        laps = Laps({None: [1.0] * 7, finalists[0]: [seconds] * 7, finalists[1]: [0.5] * 7})
        monkeypatch.setattr(conclusion, "final_race", lambda *_: final_race.Standings(laps))
        return conclusion.conclude(original, evaluator, *others)

    monkeypatch.setattr("leanlstm.search.run.conclude", conclude)
    result = leanlstm.optimize(Tagger(), sequences(36), techniques=["precision"], minutes=0.5, max_error=10)
    assert {choice.rank for choice in result.plan.maps.values()} == {2 if drops else None}


def test_a_disturbed_race_is_called_unreliable_everywhere(monkeypatch, tmp_path):
    result = raced(monkeypatch, lambda trial: [0.2] * 7, disturbed=True)
    result.report(tmp_path / "report.html")
    assert result.plan.measured["request"]["reliable"] is False
    assert any("unreliable, since other processes" in note for note in result.notes)
    assert "5.0x as fast (unreliable)" in str(result)
    assert "5.0x as fast (unreliable)" in (tmp_path / "report.html").read_text("utf-8")


def test_no_two_figures_contradict_each_other(monkeypatch):
    measured = raced(monkeypatch, lambda trial: [0.1 if trial.is_lossless else 0.02] * 7).plan.measured
    request = measured["request"]
    assert (request["seconds_before"], request["seconds_after"]) == pytest.approx((1, 0.02))
    assert request["reliable"]
    assert measured["lstm_share"]["of_request"] >= 0.98
    assert sum(each["request"]["seconds_after"] for each in measured["maps"].values()) <= request["seconds_after"]
    assert [each["expected_seconds"] for each in measured["trials"] if each["won"]] == [request["seconds_after"]]


def test_int8_is_the_first_plan_to_be_checked():
    assert optimize(Tagger(), sequences(), techniques=["precision"]).plan.measured["trials"][0]["forms"] == ["int8"]


@pytest.mark.parametrize(("call", "minutes"), [(1, 1), (5, 1), (20, 1), (100, 1), (3, 10)])
def test_a_slow_model_overruns_by_no_more_than_a_tenth_and_one_call(call, minutes, monkeypatch):
    """Time passes while the model runs, and a little at each look at the clock, or the engine would race for ever."""
    calls, ticks = [], itertools.count()
    warnings.filterwarnings("ignore", "leanlstm: The check had too few")
    for module in "search.clock", "machine.timing", "machine.stopwatch":
        monkeypatch.setattr(f"leanlstm.{module}.perf_counter", lambda: call * len(calls) + 1e-3 * next(ticks))
    result = optimize(Tagger(), sequences(36), call=lambda model, x: calls.append(1) or model(x), minutes=minutes)
    assert call * len(calls) <= 66 * minutes + call
    assert bool(result.plan.maps) or call >= 20


def test_a_step_that_would_not_end_in_time_is_not_begun(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clock, "perf_counter", lambda: now[0])
    timer = clock.Clock(1)
    with timer.step("packing", work=10):
        now[0] += 20
    with timer.step("packing", work=5):
        now[0] += 10
    with pytest.raises(clock.OutOfTimeError), timer.step("packing", work=20):
        pytest.fail("it was begun")


def test_training_that_does_harm_is_undone_and_stopped(monkeypatch):
    rounds = []

    def harmful(self, parts, seconds, error, densities, caution, by_labels):
        rounds.append(caution)
        return {name: rewrite_part(part, leanlstm.Recipe(rank=1)) for name, part in parts.items()}

    monkeypatch.setattr(Trainer, "train", harmful)
    with pytest.warns(UserWarning, match=r"over budget: its error was 0\.0"):
        result = optimize(Tagger(), sequences(36), plan=leanlstm.Plan({"lstm.l0.input": leanlstm.Recipe("int4")}))
    assert rounds == [1, 4]
    assert SETBACKS in result.notes


@pytest.mark.parametrize(
    ("owner", "name"),
    [(ModelledTimer, "race"), (Measurements, "add_details"), (conclusion, "timed_share"), (TorchHost, "finish")],
)
def test_ctrl_c_in_the_last_stage_keeps_the_result(owner, name, monkeypatch):
    calls, real = itertools.count(), getattr(owner, name)

    def interrupted_once(*given, **named):
        if not next(calls):
            raise KeyboardInterrupt
        return real(*given, **named)

    monkeypatch.setattr(owner, name, interrupted_once)
    model, x = Tagger(), sequences(1)[0]
    result = optimize(model, sequences(36), techniques=["precision"])
    assert "int8" in forms(result).values()
    assert "interrupted" in str(result)
    torch.testing.assert_close(result.model(x), model(x), rtol=0, atol=0.01)


def test_a_request_is_timed_on_changing_values():
    seen = set()

    def call(model, x):
        seen.add(x.numpy().tobytes())
        return model(x)

    request = torch.randn(1, 12, 16)
    with TorchHost(Tagger(), call=call) as host:
        timed = host.timed(request)
        for _ in range(50):
            timed()
    assert len(seen) >= 49
