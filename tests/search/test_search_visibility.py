"""A map is changed only as far as the check can see it."""

import copy

import pytest
import torch
from search_cases import Tagger, error_on, forms, optimize, sequences
from torch import nn

from leanlstm import Plan, Recipe


@pytest.fixture(autouse=True)
def brief_recovery(monkeypatch):
    monkeypatch.setattr("leanlstm.nn.train.fine_tuning.MOST_STEPS", 30)


class Finished(Tagger):
    def __init__(self, finish, **options):
        super().__init__(**options)
        self.finish = finish

    def forward(self, x):
        return self.finish(super().forward(x))


def plain(model):
    """The same model without its `finish`."""
    model = copy.deepcopy(model)
    model.finish = lambda y: y
    return model


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y.masked_fill(torch.arange(4) == 3, -1e4),
        lambda y: y.masked_fill(torch.arange(4) == 3, torch.finfo().min),
        lambda y: y + 1013.25,
        lambda y: {"joined": torch.cat([y, torch.full_like(y, 500)], -1)},
    ],
    ids=["mask", "largest mask", "offset", "constant columns"],
)
def test_an_output_whose_size_hides_its_changes_is_held_to_what_can_change(finish):
    model = Finished(finish)
    result = optimize(model, sequences(36), max_error=0.02)
    assert "int8" in forms(result).values()
    assert error_on(sequences(), plain(result.model), plain(model)) < 0.025
    assert any("would hide their errors" in note for note in result.notes)
    held_back = result.plan.measured["held_back"]
    assert held_back["error"] < held_back["guarded_error"] / 100
    assert "error in ids or in what can change" in str(result)


def test_minus_infinity_hides_nothing():
    model = Finished(lambda y: y.masked_fill(torch.arange(4) == 3, -torch.inf))
    result = optimize(model, sequences(36), max_error=0.02)
    assert error_on(sequences(), plain(result.model), plain(model)) < 0.025
    assert not any("would hide" in note for note in result.notes)


class TwoBranches(nn.Module):
    def __init__(self, decide):
        super().__init__()
        self.level, self.choice, self.decide = Tagger(), Tagger(), decide

    def forward(self, x):
        return self.level(x), self.decide(self.choice(x))


@pytest.mark.parametrize(
    "decide",
    [
        lambda y: y.argmax(-1),
        lambda y: y > 0,
        lambda y: y.argmax(-1).numpy().astype("uint8"),
        lambda y: y.argmax(-1).flatten().tolist(),
        lambda y: "".join("abcd"[index] for index in y.argmax(-1).flatten()),
    ],
    ids=["ids", "flags", "array", "list", "text"],
)
def test_decisions_beside_floats_are_compared(decide):
    model = TwoBranches(decide).eval()
    fast = optimize(model, sequences(36, steps=30), max_error=0.05).model
    x = torch.cat(sequences(24))
    assert (fast.choice(x).argmax(-1) != model.choice(x).argmax(-1)).float().mean() < 0.075


@pytest.mark.parametrize("decide", [lambda y: None, lambda y: y.shape, lambda y: y > 99], ids=["none", "shape", "rare"])
def test_a_branch_that_no_output_shows_stays_exact_and_the_user_is_told(decide):
    result = optimize(TwoBranches(decide).eval(), sequences(36), max_error=0.05)
    assert {form for name, form in forms(result).items() if name.startswith("choice")} == {"float32"}
    assert forms(result)["level.lstm.l0.recurrent"] != "float32"
    (note,) = (note for note in result.notes if "cannot see was kept in float32" in note)
    assert all(word in note for word in ("choice.lstm.l0.recurrent", "call=", "error="))


def test_a_plan_that_changes_what_cannot_be_seen_gives_a_warning():
    plan = Plan({"choice.lstm.l0.input": Recipe(rank=1)})
    with pytest.warns(UserWarning, match="The plan changes what the check cannot see"):
        optimize(TwoBranches(lambda y: None).eval(), sequences(36), plan=plan)


def test_a_score_is_blind_to_a_branch_that_it_does_not_read():
    model, samples = TwoBranches(lambda y: y).eval(), sequences()
    result = optimize(model, samples, score=lambda each: -error_on(samples, each.level, model.level), max_drop=0.05)
    assert {form for name, form in forms(result).items() if name.startswith("choice")} == {"float32"}
    assert any("pass a score= that depends on it" in note for note in result.notes)


@pytest.mark.parametrize(("sign", "cause"), [(1, "negate a loss"), (0, "must run the model that it is given")])
def test_a_score_that_cannot_tell_a_ruined_model_is_not_trusted(sign, cause):
    model, samples = Tagger(), sequences(36)
    with pytest.warns(UserWarning, match=cause):
        result = optimize(model, samples, score=lambda each: sign * error_on(samples[:2], each, model), max_drop=0.01)
    assert error_on(sequences(), result.model, model) < 0.025


class Remembering(Tagger):
    def __init__(self, where):
        super().__init__()
        self.where, self.state, self.box = where, None, {"state": None}
        self.register_buffer("kept", torch.zeros(2, 1, 1, 48))
        self.lstm.bias_hh_l0.data[48:96] += 2  # a long memory, in which errors add up

    def forward(self, x):
        if self.where == "attribute":
            y, self.state = self.lstm(x, self.state)
        elif self.where == "dict":
            y, self.box["state"] = self.lstm(x, self.box["state"])
        else:
            y, state = self.lstm(x, tuple(self.kept.clone()))
            self.kept.copy_(torch.stack(state))
        return self.head(y)


@pytest.mark.parametrize("where", ["attribute", "dict", "buffer"])
def test_a_state_that_the_model_remembers_is_carried_through_the_samples(where):
    model = Remembering(where)
    result = optimize(model, sequences(120, steps=1, batch=1), max_error=0.02)
    assert any("ran in their order as one stream" in note for note in result.notes)
    assert (model.state, model.box["state"], model.kept.any()) == (None, None, False)
    assert error_on(sequences(200, steps=1, batch=1), result.model, model) < 0.03


def test_single_steps_from_no_state_leave_the_layer_exact():
    result = optimize(Tagger(), sequences(36, steps=1), max_error=0.05)
    assert {form for name, form in forms(result).items() if name.startswith("lstm")} == {"float32"}
    assert any("no sample exercises the state" in note for note in result.notes)
