import copy
import pickle

import pytest
import torch
from factored_hosts import Regressor, Scaled, assert_state, copied_state, ranks
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import leanlstm
from leanlstm.nn import LSTM, convert

X = torch.linspace(-2, 2, 90).sin().reshape(3, 5, 6)


def test_without_a_rank_only_the_class_changes():
    model = Regressor()
    converted = convert(model)
    assert type(converted.lstm) is LSTM
    assert type(model.lstm) is nn.LSTM
    assert_state(converted, model.state_dict())
    assert_close(converted(X), model(X), rtol=0, atol=1e-6)


def test_a_rank_gives_the_truncated_svd_and_leaves_the_model_alone():
    model = Regressor()
    before = copied_state(model)
    converted = convert(model, rank=8)
    assert ranks(converted) == {"lstm.weight_hh_l0": 8, "lstm.weight_ih_l1": 8, "lstm.weight_hh_l1": 8}
    u, s, v = torch.linalg.svd(model.lstm.weight_hh_l0, full_matrices=False)
    assert_close(converted.lstm.weight_hh_l0, u[:, :8] * s[:8] @ v[:8], rtol=1e-3, atol=1e-5)
    assert_state(model, before)


def test_ranks_only_go_down():
    small = convert(Regressor(), rank=4)
    assert_state(convert(small, rank=4), small.state_dict())
    assert set(ranks(convert(small, rank=2)).values()) == {2}
    with pytest.raises(ValueError, match="highest rank possible is 4"):
        convert(small, rank=8)


def test_subclasses_hooks_and_sharing_are_kept():
    model = Regressor(Scaled(6, 24, batch_first=True, gain=3.0)).double()
    model.again, seen = model.lstm, []
    model.lstm.register_forward_hook(lambda *_: seen.append(1))
    model.lstm.weight_ih_l0.requires_grad_(False)
    with torch.no_grad():
        for weight in (model.lstm.weight_ih_l0, model.lstm.weight_hh_l0):
            weight.copy_(weight[:, :2] @ weight[:2])
    converted = convert(model, rank=2)
    assert isinstance(converted.lstm, Scaled)
    assert isinstance(converted.lstm, LSTM)
    assert converted.again is converted.lstm
    assert not converted.lstm.weight_ih_l0_up.requires_grad
    assert_close(converted(X.double()), model(X.double()), rtol=1e-5, atol=1e-6)
    assert len(seen) == 2


def test_a_converted_subclass_can_be_copied_and_pickled():
    converted = convert(Regressor(Scaled(6, 24, batch_first=True)), rank=4)
    for duplicate in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert type(duplicate.lstm) is type(converted.lstm)
        assert_close(duplicate(X), converted(X), rtol=0, atol=0)


def test_factors_of_a_zero_matrix_can_still_learn():
    model = Regressor()
    nn.init.zeros_(model.lstm.weight_hh_l0)
    converted = convert(model, rank=4)
    converted(X).sum().backward()
    assert not converted.lstm.weight_hh_l0.any()
    assert converted.lstm.weight_hh_l0_up.grad.any(0).all()


def test_an_accelerated_model_becomes_trainable():
    model = Regressor()
    assert_state(convert(leanlstm.accelerate(model), rank=4), convert(model, rank=4).state_dict())


def tie(lstm):
    lstm.weight_hh_l1 = lstm.weight_hh_l0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (tie, "lstm.weight_hh_l0 cannot become factors: it is tied to lstm.weight_hh_l1"),
        (lambda lstm: prune.l1_unstructured(lstm, "weight_hh_l0", 0.5), "lstm.weight_hh_l0 .* computed"),
        (lambda lstm: parametrizations.weight_norm(lstm, "weight_hh_l0"), "lstm.weight_hh_l0 .* computed"),
    ],
)
def test_what_factors_would_undo_is_refused_and_otherwise_kept(change, message):
    model = Regressor()
    change(model.lstm)
    with pytest.raises(ValueError, match=message):
        convert(model, rank=4)
    converted = convert(model)
    assert len(list(converted.parameters())) == len(list(model.parameters()))
    assert_close(converted(X), model(X))


def test_other_refusals():
    class Direct(nn.LSTM):
        def forward(self, x):
            return nn.LSTM.forward(self, x)

    broken = Regressor()
    broken.lstm.weight_hh_l1.data[0, 0] = torch.nan
    for model, message in [
        (nn.Sequential(nn.RNN(4, 4), nn.LSTMCell(4, 4)), r"no nn\.LSTM"),
        (Regressor(Direct(6, 24)), r"'lstm' cannot become factors"),
        (Regressor().to("meta"), "load the weights first"),
        (broken, r"lstm\.weight_hh_l1 holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            convert(model, rank=4)
