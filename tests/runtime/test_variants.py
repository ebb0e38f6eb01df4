"""Other activations, clipping, peepholes and coupled gates: against the reference, and that against ONNX Runtime."""

import itertools
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from engine_cases import BATCHES, SEEDS, assert_matches_reference, networks, pack_with_any_schedule
from hypothesis import given, settings
from hypothesis import strategies as st
from random_networks import (
    assert_close,
    assert_same,
    assert_same_part,
    flat,
    narrowed,
    normal,
    random_network,
    random_state,
    rows_of,
    varied,
)

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.compress.narrow import cut, why_not_narrowed, widened
from leanlstm.core import LSTM, Activation, Variant, reference
from leanlstm.core.variant import ACTIVATIONS

IN_ONNX = {
    "Sigmoid": (),
    "Tanh": (),
    "Relu": (),
    "Affine": (0.4, 0.1),
    "LeakyRelu": (0.2,),
    "ThresholdedRelu": (0.1,),
    "ScaledTanh": (0.9, 1.3),
    "HardSigmoid": (0.3, 0.4),
    "Elu": (0.7,),
    "Softsign": (),
    "Softplus": (),
}
EXAMPLES = {name.lower(): Activation(name.lower(), *numbers) for name, numbers in IN_ONNX.items()}
BOUNDED = [EXAMPLES[name] for name in ("sigmoid", "tanh", "scaledtanh", "hardsigmoid", "softsign")]
HARD = EXAMPLES["hardsigmoid"], EXAMPLES["softsign"], EXAMPLES["scaledtanh"]
EVERYTHING = {"clip": 0.8, "peepholes": True, "coupled": True}


def in_each_place(name):
    return [(*LSTM.activations[:place], EXAMPLES[name], *LSTM.activations[place + 1 :]) for place in range(3)]


def run_onnx_runtime(cell, x, state):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    variant, names = cell.effective_variant, {name.lower(): name for name in IN_ONNX}

    def reordered(values):
        return np.concatenate([np.split(values, 4)[gate] for gate in (0, 3, 1, 2)])[None]

    feeds = {"x": x, "w": reordered(cell.input.dense()), "r": reordered(cell.recurrent.dense())}
    feeds |= {"b": np.pad(reordered(cell.bias), ((0, 0), (0, len(cell.bias)))), "h": state[0], "c": state[1]}
    feeds |= {} if variant.peepholes is None else {"p": variant.peepholes[[0, 2, 1]].reshape(1, -1)}
    taken = [IN_ONNX[names[each.name]] for each in variant.activations]
    node = onnx.helper.make_node(
        "LSTM",
        [*"xwrb", "", *list(feeds)[4:]],
        ["y", "yh", "yc"],
        hidden_size=cell.hidden,
        activations=[names[each.name] for each in variant.activations],
        activation_alpha=[numbers[0] for numbers in taken if numbers] or None,
        activation_beta=[numbers[1] for numbers in taken if len(numbers) > 1] or None,
        clip=variant.clip,
        input_forget=int(variant.coupled),
    )
    ins, outs = ([onnx.helper.make_tensor_value_info(n, 1, None) for n in each] for each in (feeds, node.output))
    graph, opsets = onnx.helper.make_graph([node], "cell", ins, outs), [onnx.helper.make_opsetid("", 14)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    y, h, c = onnxruntime.InferenceSession(model, options).run(None, feeds)
    return y[:, 0], (h, c)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_meanings_are_onnx_runtimes(rng, monkeypatch, name):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    for activations, clip, peepholes, coupled in itertools.product(
        in_each_place(name), (None, 0.6), *[(False, True)] * 2
    ):
        network = varied(
            rng, random_network(rng, 5, 7, 1), activations, clip=clip, peepholes=peepholes, coupled=coupled
        )
        x, state = normal(rng, 3, 2, 5), random_state(rng, network, 2)
        expected = run_onnx_runtime(network.layers[0][0], x, state)
        assert_close(reference.run(network, x, state), expected, 2e-5)
        assert_close(Engine(network).run(x, state), expected, 2e-5)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_activation_in_each_place(isa, rng, name):
    for activations, size in itertools.product(in_each_place(name), (1, 30)):
        network = varied(rng, random_network(rng, 1, 147, 1), activations, peepholes=size == 1)
        x, state = size * normal(rng, 1, 3, 1), random_state(rng, network, 3)
        assert_close(Engine(network).run(x, state), reference.run(network, x, state), 1e-5 * size)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_nan_shows_in_its_own_row_only(isa, rng, name):
    engine = Engine(varied(rng, random_network(rng, 5, 19, 1), (EXAMPLES[name],) * 3, clip=1.0))
    x = normal(rng, 2, 3, 5)
    clean = engine.run(x)
    x[0, 1, 0] = np.nan
    found = engine.run(x)
    assert all(np.isnan(array).all() for array in flat(rows_of(found, [1])))
    assert_same(rows_of(found, [0, 2]), rows_of(clean, [0, 2]))
    assert np.isfinite(engine.run(x[:, ::-1][1:])[0]).all()


@settings(max_examples=20)
@given(networks(), st.tuples(*[st.sampled_from(BOUNDED)] * 3), BATCHES, st.integers(1, 3), SEEDS, st.data())
def test_with_any_maps_mask_and_schedule(isa, network, activations, batch, threads, seed, data):
    rng = np.random.default_rng(seed)
    clip, peepholes, coupled = rng.random(3) < 0.5
    peepholes, coupled = (peepholes, coupled) if network.kind is LSTM else (False, False)
    activations = activations[: len(network.kind.activations)]
    network = varied(rng, network, activations, clip=0.7 if clip else None, peepholes=peepholes, coupled=coupled)
    x, state, mask = normal(rng, 3, batch, network.inputs), random_state(rng, network, batch), rng.random((3, batch))
    packed = pack_with_any_schedule(network, threads, data)
    assert_matches_reference(packed.run(x, state, mask=mask < 0.7), network, x, state, mask < 0.7)
    assert_same_part(packed.network, network)


@pytest.mark.parametrize(
    "recipe",
    [Recipe("int8", rank=6), Recipe("int4", density=0.5), Recipe("dynamic"), Recipe(rank=4, decomposition="cp")],
)
def test_recipes_files_pickles_and_streams_keep_the_variant(rng, tmp_path, recipe):
    network = varied(rng, random_network(rng), HARD, **EVERYTHING)
    leanlstm.save(Engine(network, recipe), tmp_path / "variant.safetensors")
    engine = pickle.loads(pickle.dumps(leanlstm.load(tmp_path / "variant.safetensors")))
    for (_, found), (_, given_cell) in zip(engine.network.cells(), network.cells(), strict=True):
        assert (found.variant.activations, found.variant.clip, found.variant.coupled) == (HARD, 0.8, True)
        np.testing.assert_array_equal(found.variant.peepholes, given_cell.variant.peepholes)
    x, stream = normal(rng, 6, 2, 5), engine.stream()
    assert_matches_reference(engine.run(x), engine.network, x)
    np.testing.assert_array_equal([stream.step(frame) for frame in x], engine.run(x)[0])


def test_a_variant_of_version_1_opens_for_ever():
    engine = leanlstm.load(Path(__file__).parents[1] / "data" / "version-1-variant.safetensors")
    assert engine.network.layers[0][0].variant.activations == HARD
    y, _ = engine.run(np.linspace(-1, 1, 15, dtype=np.float32).reshape(5, 1, 3))
    np.testing.assert_allclose(y[-1, 0], [-0.2358095, 0.04959708], atol=1e-6)


def test_units_take_their_peepholes_with_them(rng):
    network, x = varied(rng, random_network(rng, layers=1), HARD, **EVERYTHING), normal(rng, 4, 2, 5)
    order = rng.permutation(19)
    np.testing.assert_allclose(
        reference.run(cut(network, {"l0": order}), x)[0], reference.run(network, x)[0][..., order]
    )
    narrow = narrowed(rng, network)
    assert_close(Engine(narrow).run(x), reference.run(widened(narrow), x))


def test_units_that_do_not_rest_at_zero_are_not_narrowed(rng):
    network = varied(rng, random_network(rng, layers=1), in_each_place("softplus")[1])
    assert "not zero at zero" in why_not_narrowed(network.layers[0][0])
    with pytest.raises(ValueError, match="l0 has no equivalent at its full width"):
        widened(cut(network, {"l0": np.arange(4)}))


def test_pytorch_refuses_a_variant_by_name(rng, tmp_path):
    torch = pytest.importorskip("torch")
    leanlstm.save(varied(rng, random_network(rng), peepholes=True, clip=2), tmp_path / "variant.safetensors")
    with pytest.raises(ValueError, match="clipping and peepholes, which PyTorch's LSTM lacks"):
        leanlstm.load(tmp_path / "variant.safetensors", like=torch.nn.LSTM(5, 19, 2))


def test_a_variant_that_changes_nothing_is_none(rng):
    assert varied(rng, random_network(rng)).layers[0][0].variant is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: Activation("gelu"), "'gelu' is not one of"),
        (lambda _: Activation("elu", np.nan), "alpha of elu must be finite"),
        (lambda _: Activation("elu", 1, 2), "elu takes no beta"),
        (lambda _: Variant(("sigmoid", "tanh", "tanh")), "a tuple of Activation"),
        (lambda _: Variant(LSTM.activations, clip=0), "positive"),
        (lambda _: Variant(LSTM.activations, clip="1"), "must be a number"),
        (lambda _: Variant(LSTM.activations, coupled="no"), "true or false"),
        (lambda _: Variant(LSTM.activations, peepholes=np.ones((4, 19), np.float32)), r"shape \(3, units\)"),
        (
            lambda cell: replace(cell, variant=Variant(LSTM.activations, peepholes=np.ones((3, 5), np.float32))),
            "peepholes for 5",
        ),
    ],
)
def test_what_makes_no_sense_is_refused(rng, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(random_network(rng).layers[0][0])
