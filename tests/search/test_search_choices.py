"""What a search chooses, and that the result keeps its budget on new inputs."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from search_cases import (
    ModelledTimer,
    Tagger,
    assert_untouched,
    error_on,
    forms,
    give_rank,
    machine,
    optimize,
    sequences,
    weights_of,
)
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.core.plan import Choice
from leanlstm.machine.timing import Laps
from leanlstm.search.candidates import candidates
from leanlstm.search.job import Job
from leanlstm.search.sites import find_sites
from leanlstm.search.stages.sensitivity import Sensitivities
from leanlstm.search.timer import Timer


def test_the_public_call_times_the_real_kernels_and_keeps_the_budget(tmp_path, capsys):
    model, samples = Tagger(layers=2), sequences(batch=1)
    before = weights_of(model)
    result = leanlstm.optimize(model, [*samples, torch.randn(3, 20, 16)], max_error=0.03, minutes=0.1)

    assert_untouched(model, before)
    assert error_on(sequences(), result.model, model) <= 0.03
    assert "calibrating" in capsys.readouterr().err
    measured = result.plan.measured
    assert (measured["calibration_samples"], measured["held_back"]["samples"]) <= (9, 4)
    assert measured["largest"] != measured["request"]
    for word in ("request", "largest sample", "held back", *result.plan.maps):
        assert word in str(result)

    leanlstm.save(result.model, tmp_path / "fast.safetensors")
    loaded = leanlstm.load(tmp_path / "fast.safetensors", like=Tagger(layers=2))
    assert torch.equal(loaded(samples[0]), result.model(samples[0]))


def test_a_larger_budget_gives_a_faster_plan():
    model, samples = Tagger(), sequences()
    results = [optimize(model, samples, max_error=error, techniques=["precision"]) for error in (1e-5, 0.05)]
    assert [set(forms(result).values()) for result in results] == [{"float32"}, {"int8"}]


def test_inputs_that_span_many_orders_of_magnitude_keep_their_map_in_floating_point():
    model, sizes = Tagger(inputs=32, layers=2), torch.logspace(0, 5, 32)
    with torch.no_grad():
        model.lstm.weight_ih_l0 /= sizes
    result = optimize(model, [x * sizes for x in sequences(inputs=32)], max_error=0.04, techniques=["precision"])

    chosen = forms(result)
    assert chosen.pop("lstm.l0.input") != "int8"
    assert set(chosen.values()) == {"int8"}
    new = [x * sizes for x in sequences(inputs=32)]
    assert error_on(new, result.model, model) < 0.04
    assert error_on(new, leanlstm.accelerate(model, Recipe(precision="int8")), model) > 0.3


def test_each_map_gets_the_rank_that_it_really_has():
    model = Tagger(inputs=96, hidden=96)
    give_rank(model.lstm.weight_ih_l0, 24)
    give_rank(model.lstm.weight_hh_l0, 8)
    result = optimize(model, sequences(inputs=96), max_error=1e-4, techniques=["svd"])
    assert forms(result) == {"lstm.l0.input": "float32 svd 24", "lstm.l0.recurrent": "float32 svd 8"}
    assert error_on(sequences(inputs=96), result.model, model) < 1e-4


def test_one_projection_serves_the_recurrence_and_the_next_layer():
    model, sized = Tagger(hidden=96, layers=2), torch.randn(16, 96) / 10
    with torch.no_grad():
        for weight in (model.lstm.weight_hh_l0, model.lstm.weight_ih_l1):
            weight.copy_(torch.randn(384, 16) @ sized / 4)
    chosen = forms(optimize(model, sequences(), max_error=1e-4, techniques=["svd"], machine=machine(rate=1e9)))
    assert chosen["lstm.l0.recurrent"] == chosen["lstm.l1.input"] == "float32 svd 16, shared"


def test_a_small_embedding_becomes_a_table():
    model = nn.Sequential(nn.Embedding(20, 64), Tagger(inputs=64)).eval()
    samples = [torch.randint(20, (1, 12)) for _ in range(6)]
    result = optimize(model, samples, max_error=1e-5)
    assert result.plan.maps["1.lstm.l0.input"].table
    assert error_on([torch.arange(20)[None]], result.model, model) < 1e-5


def test_a_whole_model_takes_a_table_whose_rows_are_slow_to_find_by_their_values(monkeypatch):
    def timed(_, sketches, *__):
        return {each: 1.1e-3 if each.table else 1e-3 for each in sketches}

    monkeypatch.setattr("leanlstm.search.costs.time_maps", timed)
    monkeypatch.setattr(ModelledTimer, "time_forms", Timer.time_forms)
    monkeypatch.setattr(ModelledTimer, "take_graph", Timer.take_graph)
    model = nn.Sequential(nn.Embedding(20, 128), Tagger(inputs=128, hidden=8)).eval()
    result = optimize(model, [torch.randint(20, (1, 12)) for _ in range(6)], max_error=1e-5, minutes=5)
    assert result.plan.maps["1.lstm.l0.input"].table


def test_only_cp_is_offered_at_more_ranks_than_a_matrix_has_inputs():
    site = find_sites({"": Engine(nn.LSTM(8, 64)).network})["l0.recurrent"]
    site.checked = True
    high = [each for each in candidates(site, Job(samples=[])) if (each.rank or 0) > 64]
    assert {(each.decomposition, each.rank) for each in high} == {("cp", 80), ("cp", 96)}


def test_cp_is_found_where_it_wins_only_at_a_high_rank():
    site = find_sites({"": Engine(nn.LSTM(8, 256)).network})["l0.recurrent"]
    svd = [Choice(rank=rank) for rank in (16, 32, 64, 128)]
    cp = [Choice(rank=rank, decomposition="cp") for rank in (16, 32, 64, 128, 192, 256, 320)]
    costs = SimpleNamespace(seconds=lambda _, each: (each.rank or 256) * (0.4 if each in cp else 1))
    found, asked = Sensitivities({site.name: site}, {site.name: [Choice(), *svd, *cp]}, costs), []
    for selection in found.pending():
        asked.append(choice := selection[site.name])
        found.record(selection, 1 / choice.rank if choice in svd or choice.rank > 200 else 1.0)
    assert [each.rank for each in asked if each in cp] == [128, 64, 320, 256, 192]


def test_two_machines_cut_bytes_and_multiply_adds_of_the_same_model():
    """The matrix has CP rank 24 and matrix rank 16, so CP holds fewer weights and SVD does less work."""
    units = 64
    model = Tagger(inputs=32, hidden=units, bias=False)  # so that h fills many directions
    gates, rows = torch.randn(4, 1, 24), torch.randn(1, units, 24)
    columns = torch.randn(24, 16) @ torch.randn(16, units)
    with torch.no_grad():
        matrix = (gates * rows).reshape(-1, 24) @ columns
        model.lstm.weight_hh_l0.copy_(matrix * model.lstm.weight_hh_l0.norm() / matrix.norm())
    samples = sequences(inputs=32, steps=40, batch=1)
    machines = machine(cache_bytes=1 << 11, memory_rate=1e9, rate=1e12), machine(cache_bytes=1 << 26, rate=1e9)
    small_cache, slow_arithmetic = (
        optimize(model, samples, max_error=0.04, techniques=["svd", "cp"], machine=each).plan for each in machines
    )

    name = "lstm.l0.recurrent"
    one, other = (plan.measured["maps"][name] for plan in (small_cache, slow_arithmetic))
    assert (one["regime"], other["regime"]) == ("bytes (memory)", "multiply-adds (L2)")
    assert (small_cache.maps[name].decomposition, slow_arithmetic.maps[name].decomposition) == ("cp", "svd")
    assert one["bytes"]["after"] < other["bytes"]["after"]
    assert one["multiply_adds"]["after"] > other["multiply_adds"]["after"]
    assert one["reason"]


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(16, 48)

    def forward(self, x):
        state = None
        for frame in x.unbind(1):
            state = self.cell(frame, state)
        return state[0]


class Packer(Tagger):
    def forward(self, x):
        return self.lstm(pack_sequence([x[0, :5], x[1]], enforce_sorted=False))[0].data


class Restless(Tagger):
    """It remembers its state, samples at random and changes its input."""

    state = None

    def forward(self, x):
        y, self.state = self.lstm(x.add_(torch.randn_like(x)), self.state)
        return y


@pytest.mark.parametrize(
    "build",
    [
        Stepper,
        Packer,
        lambda: Tagger(layers=2, bidirectional=True, bias=False),
        lambda: Tagger(layers=2, proj_size=24),
        lambda: leanlstm.nn.convert(Tagger(layers=2), rank=16),
    ],
    ids=["cell", "packed", "bidirectional", "projection", "factors"],
)
def test_every_kind_of_layer_is_searched_and_recovered(build):
    model = build().eval()
    result = optimize(model, sequences(), max_error=0.1)
    assert any(trial["recovered"] for trial in result.plan.measured["trials"])
    assert not all(choice.is_lossless for choice in result.plan.maps.values())
    assert error_on(sequences(), result.model, model) < 0.1


def test_every_comparison_starts_from_equal_state_seed_and_input():
    model, samples = Restless(), sequences()
    copies, generator = [x.clone() for x in samples], torch.get_rng_state()
    result = optimize(model, samples, max_error=0.03, techniques=["precision"])
    assert set(forms(result).values()) == {"int8"}
    assert model.state is None
    assert result.model.state is None
    assert torch.equal(torch.get_rng_state(), generator)
    torch.testing.assert_close(samples, copies, rtol=0, atol=0)


def test_a_long_stream_keeps_the_budget_to_its_end():
    model = Tagger()
    result = optimize(model, sequences(steps=50), max_error=0.03)
    x = torch.randn(1, 20_000, 16)
    with torch.no_grad():
        found, expected = result.model(x)[:, -500:], model(x)[:, -500:]
    assert (found - expected).norm() / expected.norm() < 0.03


def test_samples_may_be_keywords_and_the_way_in_need_not_be_forward():
    model = Tagger()
    by_keyword = optimize(model, [{"x": x} for x in sequences()], techniques=["precision"])
    by_call = optimize(model, sequences(), call=lambda m, x: m.lstm(x)[1][1], techniques=["precision"])
    assert "int8" in forms(by_keyword).values()
    assert "int8" in forms(by_call).values()


def test_a_measure_of_the_users_own_is_held_at_its_worst_sample():
    model = Tagger()

    def largest(reference, output):
        return (reference - output).abs().max()

    result = optimize(model, sequences(), error=largest, max_error=1e-5, techniques=["precision"])
    assert "int8" not in forms(result).values()
    assert 0 < result.plan.measured["held_back"]["error"] <= 1e-5


def test_when_nothing_keeps_the_budget_the_original_comes_back_with_the_reason():
    model, samples = Tagger(), sequences()
    result = optimize(model, samples, max_error=0, techniques=["precision"])
    assert result.plan.maps == {}
    assert torch.equal(result.model(samples[0]), model(samples[0]))
    assert "This is the original model, as no plan kept to the budget" in str(result)


def test_a_plan_that_is_no_faster_is_not_returned(monkeypatch):
    monkeypatch.setattr("leanlstm.search.timer.laps", lambda calls, **_: Laps({key: [1.0] * 9 for key in calls}))
    result = leanlstm.optimize(Tagger(), sequences(), techniques=["precision"], minutes=0.1)
    assert result.plan.maps == {}
    assert any("ran at 1.00 times its speed" in note for note in result.notes)


def test_a_layer_that_no_held_back_sample_reaches_stays_exact():
    model = Tagger()
    model.spare = nn.LSTM(16, 48)
    result = optimize(model, sequences(), max_error=0.05, techniques=["precision"])
    assert (forms(result)["lstm.l0.recurrent"], forms(result)["spare.l0.recurrent"]) == ("int8", "float32")


def test_idle_layers_are_skipped_only_where_nothing_can_tell(tmp_path):
    model, x = nn.Sequential(nn.Identity(), Tagger(), nn.Dropout(0.5)).eval(), sequences(1)[0]
    result = optimize(model, sequences(), techniques=["precision"])
    leanlstm.save(result.model, tmp_path / "fast.safetensors")
    for fast in (copy.deepcopy(result.model), leanlstm.load(tmp_path / "fast.safetensors", like=model)):
        with mock.patch.object(nn.Dropout, "forward", side_effect=AssertionError):
            expected = fast(x)
        seen = []
        with fast[2].register_forward_hook(lambda module, inputs, output, seen=seen: seen.append(output)):
            fast(x)
        assert torch.equal(seen[0], expected)
        assert (fast.train()(x) == 0).any()
        assert [type(module) for module in leanlstm.restore(fast)] == [type(module) for module in model]
