"""int4 and dynamic precision in a search, and in a model."""

import numpy as np
import pytest
import torch
from search_cases import Tagger, error_on, forms, machine, optimize, sequences
from torch import nn
from torch.nn.functional import mse_loss

import leanlstm
from leanlstm import Engine, Plan, Recipe
from leanlstm.calls.call import Call
from leanlstm.core.maps.detector import Detector, share_at_four_bits
from leanlstm.search.detectors import Tried, calibrate_detector

RECURRENT = "lstm.l0.recurrent"
DYNAMIC = Plan({RECURRENT: Recipe("dynamic")})


def test_four_bits_win_only_where_the_clock_and_the_budget_say_so():
    model, samples = Tagger(hidden=128), sequences(batch=1)
    far, near = machine(cache_bytes=1 << 11, memory_rate=1e9), machine(rate=1e9)

    def chosen(on, max_error):
        return optimize(model, samples, machine=on, max_error=max_error, techniques=["precision"])

    result, mixed = chosen(far, 0.2), chosen(far, 0.003)
    found = [forms(each)[RECURRENT] for each in (result, chosen(near, 0.2), mixed, chosen(far, 0.001))]
    assert found == ["int4", "int8", "dynamic", "float16"]
    assert mixed.plan.measured["maps"][RECURRENT]["at_four_bits"] == 0.75
    assert error_on(sequences(batch=4), mixed.model, model) < 0.003
    entry = result.plan.measured["maps"][RECURRENT]
    assert entry["at_four_bits"] == 1
    assert entry["bytes_moved"] == {"before": 12 * 512 * 128 * 4, "after": 12 * 512 * 128 * 9 // 16}
    assert "of the work at 4 bits" in str(result)


def test_a_detector_is_calibrated_and_its_share_reported(tmp_path):
    model, samples = Tagger(), sequences(steps=60)
    result = optimize(model, samples, plan=DYNAMIC, max_error=0.1)
    assert error_on(sequences(steps=60), result.model, model) < 0.1
    reported = result.plan.measured["maps"][RECURRENT]["at_four_bits"]
    _, state = Engine(result.model.lstm).run(torch.randn(60, 8, 16).numpy())
    assert reported >= 0.55
    assert share_at_four_bits(state.detector) == pytest.approx(reported, abs=0.1)
    leanlstm.save(result.model, tmp_path / "dynamic.safetensors")
    assert error_on(samples, leanlstm.load(tmp_path / "dynamic.safetensors", like=model), result.model) == 0


def test_the_gate_with_the_coarsest_rounding_is_read_at_eight_bits():
    lstm, x = nn.LSTM(16, 48), torch.randn(60, 8, 16).numpy()
    with torch.no_grad():
        lstm.weight_hh_l0[-48:] *= 30
    ((cell,),) = Engine(lstm, Recipe("dynamic")).network.layers
    assert calibrate_detector(cell, Call(x)).detector == Detector(gate=3)


class Carrier(Tagger):
    def forward(self, x):
        return self.head(self.lstm(x[:, 6:], self.lstm(x[:, :6])[1])[0])


def test_dynamic_precision_is_not_for_a_host_that_carries_the_state_nor_for_other_maps():
    with pytest.raises(ValueError, match="carries this layer's state itself"):
        optimize(Carrier(), sequences(), plan=DYNAMIC)
    with pytest.raises(ValueError, match="only the recurrent matrix"):
        optimize(Tagger(), sequences(), plan=Plan({"lstm.l0.input": Recipe("dynamic")}))
    with pytest.raises(ValueError, match="an H-LSTM has no dynamic precision"):
        leanlstm.accelerate(leanlstm.nn.LSTM(4, 8, gate_hidden=4), Recipe("dynamic"))


def test_recovery_learns_around_the_rounding_to_int4():
    model = Tagger(inputs=4)
    train = [(x, model(x).detach()) for x in sequences(6, inputs=4, batch=16)]
    plan, samples = Plan(dict.fromkeys(["lstm.l0.input", RECURRENT], Recipe("int4"))), sequences(inputs=4)
    rounded = optimize(model, samples, plan=plan, max_error=1).plan.measured["held_back"]["error"]
    result = optimize(model, samples, plan=plan, max_error=0.8 * rounded, train=train, loss=mse_loss)
    assert result.plan.measured["recovered"]
    assert set(forms(result).values()) == {"int4"}


@pytest.mark.parametrize(
    "recipe",
    [Recipe("int4"), Recipe("int4", 8, "cp"), Recipe("int4", density=0.5), Recipe("dynamic"), Recipe("dynamic", 8)],
    ids=str,
)
def test_an_accelerated_model_reloads_its_own_weights_and_its_file(recipe, tmp_path):
    fast, x = leanlstm.accelerate(Tagger(layers=2), recipe), sequences(1)
    leanlstm.save(fast, tmp_path / "fast.safetensors")
    loaded = leanlstm.load(tmp_path / "fast.safetensors", like=Tagger(layers=2))
    loaded.load_state_dict(fast.state_dict())
    assert error_on(x, loaded, fast) == 0
    assert error_on(x, leanlstm.restore(fast), fast) < 0.1


def test_edited_weights_keep_their_precision_and_detector(monkeypatch):
    monkeypatch.setattr("leanlstm.search.fitting.calibrate_detector", lambda *_: Tried(Detector(0.25), 0.6, 0.0))
    model = Tagger()
    fast = optimize(model, sequences(), plan=DYNAMIC, max_error=0.1).model
    before = Engine(fast.lstm).network.layers[0][0].dynamic
    with pytest.warns(UserWarning, match="weights changed after optimize"):
        fast.load_state_dict({name: tensor / 2 for name, tensor in model.state_dict().items()})
    after = Engine(fast.lstm).network.layers[0][0].dynamic
    assert after.detector == before.detector != Detector()
    error = np.abs(after.matrix() - model.lstm.weight_hh_l0.detach().numpy() / 2)
    assert np.quantile(error, 0.99) < 1e-3  # the second plane clips its few largest values
    assert error.max() < 2e-3
