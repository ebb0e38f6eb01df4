"""Narrowing and pruning, as a search chooses them and as a plan asks for them."""

import copy

import pytest
import torch
from search_cases import Tagger, assert_untouched, error_on, forms, optimize, sequences, weights_of
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils.rnn import pack_sequence

import leanlstm
from leanlstm import Engine, Plan, Recipe
from leanlstm.core.plan import Choice


@torch.no_grad()
def with_idle_units(model, busy=16):
    """Only every few units' outputs are read; the others compute for nothing."""
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and "weight_ih_l0" not in name and not name.endswith("weight_ih"):
            weight[:, torch.arange(weight.shape[1]) % (64 // busy) > 0] = 0
    return model


class LastState(Tagger):
    def forward(self, x):
        return self.head(self.lstm(pack_sequence([x[0, :5], x[1]], enforce_sorted=False))[1][0][-1])


class Stepper(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTMCell(16, 64), nn.Linear(64, 4)

    def forward(self, x):
        state = None
        for frame in x.unbind(1):
            state = self.cell(frame, state)
        return self.head(state[0].relu())


BUILDS = {
    "stacked": lambda: Tagger(hidden=64, layers=2),
    "bidirectional": lambda: Tagger(hidden=64, layers=2, bidirectional=True, bias=False),
    "state": lambda: LastState(hidden=64),
    "cell": Stepper,
}


@pytest.mark.parametrize("kind", BUILDS)
def test_idle_units_go_and_the_host_sees_its_old_shapes(kind, tmp_path):
    model = with_idle_units(BUILDS[kind]().eval())
    before, new = weights_of(model), sequences()
    result = optimize(model, sequences(), max_error=1e-3, techniques=["width"])
    assert set(result.plan.widths.values()) == {16}
    assert "from 64 to 16 units" in str(result)
    assert_untouched(model, before)
    assert error_on(new, result.model, model) < 1e-3
    assert {k: v.shape for k, v in result.model.state_dict().items()} == {k: v.shape for k, v in before.items()}
    assert error_on(new, leanlstm.restore(result.model), result.model) < 1e-5

    assert result.plan.measured["maps"]["head"]["shape"][1] == model.head.in_features // 4
    for again in (model, result.model):
        replayed = optimize(again, sequences(), max_error=1e-3, plan=result.plan)
        assert error_on(new, replayed.model, model) < 1e-3
        assert again is not model or replayed.plan.widths == result.plan.widths

    leanlstm.save(result.model, path := tmp_path / "narrow.safetensors")
    assert error_on(new, leanlstm.load(path, like=BUILDS[kind]()), result.model) == 0
    assert {cell.hidden for _, cell in leanlstm.load(path).network.cells()} == {16}


def test_units_that_repeat_others_are_merged_into_them():
    model = Tagger(hidden=64)
    with torch.no_grad():
        for weight in model.lstm.parameters():
            twins = weight.view(4, 32, 2, -1)
            twins[:, :, 1] = twins[:, :, 0]
    result = optimize(model, sequences(40), max_error=0.03, techniques=["width"])
    assert result.plan.widths == {"lstm.l0": 32}


def test_an_lstm_that_reads_another_is_a_reader_too():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.LSTM(16, 64), nn.LSTM(64, 8)

        def forward(self, x):
            return self.second(self.first(x)[0])[0]

    plan = optimize(Two(), sequences(), max_error=10, plan=Plan({}, widths={"first.l0": 24})).plan
    assert plan.widths == {"first.l0": 24}
    assert "second.l0.input" in plan.maps


class Normed(Tagger):
    def forward(self, x):
        return self.head(self.lstm(x)[0] * torch.linspace(1, 2, 48))


def with_spare_head():
    model = Tagger()
    model.spare = nn.Linear(48, 3)
    return model


def with_weight_norm():
    model = Tagger()
    nn.utils.parametrizations.weight_norm(model.lstm, "weight_hh_l0")
    return model


class Primed(Tagger):
    def forward(self, x):
        start = torch.linspace(-1, 1, 48).expand(1, len(x), 48).contiguous()
        return self.head(self.lstm(x, (start, start))[0])


@pytest.mark.parametrize(
    ("build", "layer", "reason"),
    [
        (lambda: nn.LSTM(16, 48), "l0", "its output or state is returned"),
        (Normed, "lstm.l0", "read by more than linear layers"),
        (Primed, "lstm.l0", "is given to it"),
        (lambda: Tagger(proj_size=8), "lstm.l0", "it has a projection"),
        (with_spare_head, "lstm.l0", "spare may read it"),
        (with_weight_norm, "lstm.l0", "a weight of lstm is computed"),
        (lambda: leanlstm.nn.convert(leanlstm.accelerate(Tagger(), Recipe(density=0.3))), "lstm.l0", "already pruned"),
    ],
)
def test_a_layer_that_cannot_safely_be_narrowed_gets_a_reason(build, layer, reason):
    plan = optimize(build(), sequences(), max_error=10, techniques=["width"]).plan
    assert plan.widths == {}
    assert reason in plan.measured["layers"][layer]["reason"]
    with pytest.raises(ValueError, match=f"the plan cannot narrow {layer}: .*{reason}"):
        optimize(build(), sequences(), plan=Plan({}, widths={layer: 8}))


@pytest.mark.parametrize(
    ("widths", "message"),
    [
        ({"lstm.l1": 8}, "did you mean 'lstm.l0'"),
        ({"lstm.l0": 49}, "only 48 units"),
        *(({"lstm.l0": width}, "whole number of at least 1") for width in (0, -8, 8.5, True, None)),
    ],
)
def test_an_invalid_width_is_refused(widths, message):
    with pytest.raises(ValueError, match=message):
        optimize(Tagger(), sequences(), plan=Plan({}, widths=widths))


@pytest.mark.parametrize("layer", ["lstm.l0", "lstm.l1"])
def test_layers_of_unequal_widths_can_share_a_projection(layer):
    model = with_idle_units(Tagger(hidden=64, layers=2), busy=8)
    maps = dict.fromkeys(["lstm.l0.recurrent", "lstm.l1.input"], Choice(rank=8, shared=True))
    result = optimize(model, sequences(), max_error=1e-3, plan=Plan(maps, widths={layer: 32}))
    assert result.plan.widths == {layer: 32}
    assert Engine(result.model.lstm).network.takes_projection(1)
    assert error_on(sequences(), result.model, model) < 1e-3


def test_a_layer_says_when_the_width_of_a_plan_was_not_used():
    with pytest.warns(UserWarning, match="The plan was not used"):
        plan = optimize(Tagger(), sequences(1), max_error=1e-4, plan=Plan({}, widths={"lstm.l0": 8})).plan
    assert plan.measured["layers"]["lstm.l0"] == {"before": 48, "after": 48, "reason": "the plan failed"}


def test_training_makes_a_narrow_sparse_plan_pass_and_it_can_be_replayed():
    model = Tagger(inputs=4, hidden=64)
    train = [(x, model(x).detach()) for x in sequences(8, inputs=4, batch=16)]
    plan = Plan({"lstm.l0.recurrent": Recipe("int8", density=0.25)}, widths={"lstm.l0": 16})
    samples = sequences(inputs=4)
    result = optimize(model, samples, plan=Plan.from_json(plan.to_json()), train=train, loss=mse_loss, max_error=0.06)
    assert result.plan.measured["recovered"]
    assert result.plan.widths == plan.widths
    (cell,), *_ = Engine(result.model.lstm).network.layers
    assert (cell.hidden, cell.recurrent.density) == (16, 0.25)
    assert error_on(sequences(inputs=4), result.model, model) < 0.08


def test_the_search_trains_its_way_down():
    model = Tagger(inputs=4, hidden=64)
    train = [(x, model(x).detach()) for x in sequences(4, inputs=4, batch=16)]
    result = optimize(model, sequences(inputs=4), train=train, loss=mse_loss, max_error=0.1, techniques=["width"])
    assert result.plan.widths["lstm.l0"] <= 16
    assert error_on(sequences(inputs=4), result.model, model) < 0.1


def test_a_map_gets_the_density_that_it_really_has():
    model = leanlstm.restore(leanlstm.accelerate(Tagger(inputs=64, hidden=64), Recipe(density=0.19)))
    result = optimize(model, sequences(inputs=64), max_error=1e-4, techniques=["sparsity"])
    assert set(forms(result).values()) == {"float32 density 0.2"}


def test_new_weights_for_a_narrowed_layer_are_taken_only_if_they_fit():
    model, x = with_idle_units(Tagger(hidden=64)), sequences(1)[0]
    fast = optimize(model, sequences(), max_error=1e-3, techniques=["width"]).model
    halved = {name: tensor / 2 for name, tensor in fast.state_dict().items()}
    plain = copy.deepcopy(model)
    for each in (fast, plain):
        each.load_state_dict(halved)
    torch.testing.assert_close(fast(x), plain(x))
    with pytest.raises(RuntimeError, match="is narrowed, and weights for its removed units would be lost"):
        fast.load_state_dict(model.state_dict())
    torch.testing.assert_close(fast(x), plain(x))


def test_a_winner_with_a_form_that_was_never_shortlisted_gets_a_reason(monkeypatch):
    monkeypatch.setattr("leanlstm.search.stages.conclusion._finalists", lambda judge, *_: judge.trials[:1])
    monkeypatch.setattr("leanlstm.search.stages.forms.shortlist", lambda site, choices, costs: choices[:1])
    plan = optimize(Tagger(), sequences(), techniques=["precision", "width"]).plan
    assert "int8 for all cells" in plan.measured["maps"]["lstm.l0.input"]["reason"]
