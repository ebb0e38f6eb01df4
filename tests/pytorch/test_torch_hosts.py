"""A replacement lives inside code that was written for the stock module."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch_hosts import (
    INT8,
    WIDTH,
    WORDS,
    Pipeline,
    Scaled,
    Tagger,
    assert_close,
    assert_same,
    run_fast,
    weights_of,
    words,
)

from leanlstm import Engine, Recipe, accelerate, inspect, restore


def accelerated_names(model):
    return [entry.name for entry in inspect(model).modules if entry.fast]


def test_the_original_is_untouched():
    model, x = Tagger().eval(), words()
    before = weights_of(model)
    fast = accelerate(model, INT8)
    assert_close(run_fast(fast, x), model(x), "int8")
    assert_same(weights_of(model), before)
    assert (type(model.lstm), type(model.head)) == (nn.LSTM, nn.Linear)


def test_it_is_still_an_lstm():
    lstm, seen = nn.LSTM(6, 8, 2, bidirectional=True).eval(), []
    lstm.note = "mine"
    lstm.register_forward_pre_hook(lambda _, arguments: (2 * arguments[0],))
    lstm.register_forward_hook(lambda module, *_: seen.append(module))
    fast, x = accelerate(lstm), torch.randn(3, 2, 6)
    fast.flatten_parameters()
    assert isinstance(fast, nn.LSTM)
    assert (type(fast).__name__, fast.note, fast.hidden_size) == ("LSTM", "mine", 8)
    assert list(fast.state_dict()) == list(lstm.state_dict())
    assert_same(fast.all_weights, lstm.all_weights)
    assert_close(run_fast(fast, x), lstm(x))
    assert seen == [fast, lstm]
    assert "leanlstm='float32'" in repr(fast)
    assert type(fast)(6, 8)(x)[0].shape == (3, 2, 8)


def test_weights_read_as_the_dense_equivalent_and_restore_gives_them():
    model = Tagger().eval()
    fast = accelerate(model, INT8)
    plain = restore(fast)
    dense = Engine(model.lstm, INT8).network.layers[1][0].recurrent.dense()
    assert_same(fast.lstm.weight_hh_l1.detach(), torch.tensor(dense))
    assert (type(plain.lstm), type(plain.head)) == (nn.LSTM, nn.Linear)
    assert vars(plain.lstm).keys() == vars(model.lstm).keys()
    assert_same(weights_of(plain), weights_of(fast))
    assert inspect(fast).fast
    assert not inspect(restore(fast, inplace=True)).fast


def test_subclass_that_calls_its_parent():
    lstm, x = Scaled(6, gain=3.0).eval(), torch.randn(4, 2, 6)
    fast = accelerate(lstm)
    assert isinstance(fast, Scaled)
    assert_close(run_fast(fast, x, shift=0.5), lstm(x, shift=0.5))
    assert type(restore(fast)) is Scaled


def test_decorated_forward_that_calls_its_parent_through_a_method():
    class Wrapped(nn.LSTM):
        @torch.no_grad()
        def forward(self, x):
            return self.encode(x)

        def encode(self, x):
            return super().forward(x)[0]

    lstm, x = Wrapped(6, 8), torch.randn(4, 2, 6)
    assert_close(run_fast(accelerate(lstm), x), lstm(x))


def test_parents_that_read_a_weight():
    model = nn.ModuleDict({"lstm": nn.LSTM(4, 4), "attend": nn.MultiheadAttention(128, 2), "wide": nn.Linear(128, 128)})
    fast, x = accelerate(model.eval(), INT8), torch.randn(3, 1, 128)
    assert_same(fast.attend(x, x, x), model.attend(x, x, x))
    assert "never calls it" in inspect(fast).skipped["attend.out_proj"]
    assert_close(x @ fast.wide.weight.T + fast.wide.bias, run_fast(fast.wide, x), "int8")


def test_shared_module_stays_shared():
    lstm = nn.LSTM(6, 6)
    fast = accelerate(nn.ModuleDict({"first": lstm, "again": lstm}), INT8)
    assert fast.first is fast.again
    assert accelerated_names(fast) == ["first"]


def test_tie_is_kept_while_the_values_are():
    model, x = Tagger(tied=True).eval(), words()
    fast = accelerate(model)
    assert fast.head.weight is fast.embed.weight
    assert inspect(fast).tensor_bytes == sum(parameter.nbytes for parameter in model.parameters())
    for each in fast, model:
        each.embed.weight.data.mul_(0.5)
    assert_close(run_fast(fast, x), model(x))


@pytest.mark.parametrize("inplace", [False, True])
def test_tie_is_broken_openly(inplace):
    model = Tagger(tied=True).eval()
    embedding, before = model.embed.weight.detach().clone(), inspect(model)
    fast = accelerate(model, INT8, inplace=inplace)
    assert_same(fast.embed.weight.detach(), embedding)
    assert not torch.equal(fast.head.weight, embedding)
    assert "tied to embed.weight" in str(before)
    assert "tie of weight to embed.weight is broken" in str(inspect(fast))
    assert inspect(fast).tensor_bytes == before.tensor_bytes + 4 * WORDS * WIDTH
    assert inspect(fast).engine_bytes > WORDS * WIDTH


class WeightDrop(nn.Module):
    def __init__(self, lstm):
        super().__init__()
        self.lstm = lstm
        lstm.weight_hh_l0_raw = lstm._parameters.pop("weight_hh_l0")

    def forward(self, x):
        self.lstm.weight_hh_l0 = nn.functional.dropout(self.lstm.weight_hh_l0_raw, 0.5, self.training) * 1
        return self.lstm(x)


def pruned(lstm):
    return prune.l1_unstructured(lstm, "weight_hh_l0", 0.5)


REPARAMETRISED = {
    "prune": pruned,
    "hooked norm": lambda lstm: nn.utils.weight_norm(lstm, "weight_hh_l0"),
    "hooked spectral norm": lambda lstm: nn.utils.spectral_norm(lstm, "weight_hh_l0"),
    "parametrized norm": lambda lstm: parametrizations.weight_norm(lstm, "weight_hh_l0"),
    "parametrized spectral norm": lambda lstm: parametrizations.spectral_norm(lstm, "weight_hh_l0"),
    "weight drop": WeightDrop,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("kind", REPARAMETRISED)
def test_reparametrised_weights(kind, precision):
    model, x = REPARAMETRISED[kind](nn.LSTM(6, 8)), torch.randn(4, 2, 6)
    with torch.no_grad():
        model(x)  # before its first call in train mode, a spectral norm divides by a random number
    fast = accelerate(model.eval(), Recipe(precision=precision))
    assert list(fast.state_dict()) == list(model.state_dict())
    for _ in range(5):
        assert_close(run_fast(fast, x), model(x), precision)
    for each in fast, model:
        for name, parameter in each.named_parameters():
            if "weight_hh" in name:
                parameter.data.neg_().add_(0.1)
    assert_close(run_fast(fast, x), model(x), precision)
    assert_close(restore(fast)(x), model(x), precision)


def test_engine_uses_the_current_effective_weights():
    lstm, x = pruned(nn.LSTM(6, 8)), torch.randn(4, 2, 6)
    lstm.weight_hh_l0_orig.data.mul_(3)  # the attribute follows only at the next call
    assert_close(torch.from_numpy(Engine(lstm).run(x.numpy())[0]), lstm(x)[0])


def test_parametrisation_can_be_removed_and_added_afterwards():
    model, x = parametrizations.weight_norm(nn.LSTM(6, 8).eval(), "weight_hh_l0"), torch.randn(4, 2, 6)
    fast = parametrize.remove_parametrizations(accelerate(model), "weight_hh_l0")
    assert_close(run_fast(fast, x), model(x))
    parametrizations.weight_norm(fast, "weight_ih_l0")
    assert_close(run_fast(fast, x), model(x))


class OwnCell(nn.LSTM):
    def forward(self, x):
        return x @ self.weight_ih_l0.T


def patched():
    lstm = nn.LSTM(4, 4)
    lstm.forward = lambda x: x
    return lstm


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nn.RNNCellBase(4, 4, True, 1), "none of PyTorch's LSTM, GRU and RNN"),
        (lambda: OwnCell(4, 4), r"never calls super\(\).forward; call the parent"),
        (patched, "replaced on the instance"),
        (lambda: torch.jit.script(nn.LSTM(4, 4)), "TorchScript.*eager model"),
        (lambda: torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.LSTM(4, 4)))[0], "quantized.*float model"),
        (lambda: nn.LSTM(4, 4, device="meta"), "no values"),
        (lambda: nn.Linear(4, 4), "too narrow"),
    ],
)
def test_what_cannot_be_converted_is_named(make, reason):
    other = make()
    with pytest.raises(ValueError, match=f"(?s)no nn.LSTM.*'other': .*{reason}"):
        accelerate(nn.ModuleDict({"other": other}))
    fast = accelerate(nn.ModuleDict({"lstm": nn.LSTM(4, 4), "other": other}))
    assert type(fast.other) is type(other)
    assert list(inspect(fast).skipped) == ["other"]
    assert "skipped other" in str(inspect(fast))


def test_bad_calls():
    with pytest.raises(ValueError, match=r"no nn\.LSTM"):
        accelerate(nn.Linear(200, 200))
    with pytest.raises(FileNotFoundError, match=r"model\.pt"):  # a path is an ONNX file's
        accelerate("model.pt")
    with pytest.raises(TypeError, match="not int"):
        accelerate(3)
    with pytest.raises(TypeError, match="must be a Recipe"):
        accelerate(Tagger(), "int8")
    with pytest.raises(ValueError, match="threads"):
        accelerate(Tagger(), threads=0)
    with pytest.raises(ValueError, match="'haed' matches no module"):
        accelerate(Tagger(), exclude="haed")
    assert "No LSTM" in str(inspect(nn.Linear(200, 200)))


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        ({"include": "a"}, ["a.lstm", "a.head"]),
        ({"include": ["*.lstm"]}, ["a.lstm", "b.lstm"]),
        ({"exclude": ("a", "*head")}, ["b.lstm"]),
        ({"include": "b.*", "exclude": "b.head"}, ["b.lstm"]),
    ],
)
def test_patterns(patterns, names):
    assert accelerated_names(accelerate(nn.ModuleDict({"a": Tagger(), "b": Tagger()}), **patterns)) == names


def test_stored_state_with_gradients_is_copied():
    model, x = Tagger().eval(), words()
    model.last = {"output": model(x)}
    with pytest.raises(RuntimeError):
        copy.deepcopy(model)
    assert_close(run_fast(accelerate(model), x), model.last["output"])


def test_uncopyable_holder_needs_inplace():
    pipeline, x = Pipeline(threading.Lock()), torch.randn(4, 2, 6)
    expected, weight = pipeline.encode(x), pipeline.stages["encoder"].weight_hh_l0
    with pytest.raises(TypeError, match="inplace=True"):
        accelerate(pipeline)
    assert accelerate(pipeline, INT8, inplace=True) is pipeline
    assert_close(run_fast(pipeline.encode, x), expected, "int8")
    assert accelerated_names(pipeline) == ["stages.encoder"]
    assert pipeline.stages["encoder"].weight_hh_l0 is weight


def test_copy_that_shares_its_modules_is_refused():
    class Singleton(Tagger):
        def __deepcopy__(self, memo):
            return self

    with pytest.raises(TypeError, match="inplace=True"):
        accelerate(Singleton())


@pytest.mark.parametrize(("value", "message"), [(torch.nan, r"head\.bias holds NaN"), (1e6, "head.*float16")])
def test_failure_in_place_changes_nothing(value, message):
    model = Tagger(tied=True)
    (model.head.weight if value == 1e6 else model.head.bias).data[3] = value
    before, parameters = weights_of(model), list(model.parameters())
    with pytest.raises(ValueError, match=message):
        accelerate(model, Recipe(precision="float16"), inplace=True)
    torch.testing.assert_close(weights_of(model), before, rtol=0, atol=0, equal_nan=True)
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    assert type(model.lstm) is nn.LSTM


def test_a_model_from_a_file_named_after_onnx_is_still_pytorchs():
    exportable = type("Exportable", (Tagger,), {"__module__": "onnx_export"})
    assert accelerated_names(accelerate(exportable())) == ["lstm", "head"]
