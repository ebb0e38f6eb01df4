"""Every attribute and input of the LSTM operator, against ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_cases import HIDDEN, assert_same, feeds_for, forced, noise, one_node, saved, stock

import leanlstm
from leanlstm import Recipe

NODES = {
    "plain": {},
    "no bias, state or lengths": {"roles": "WR", "given": ()},
    "only c": {"given": ("c",)},
    "clip": {"clip": 0.4},
    "peepholes": {"roles": "WRBP"},
    "coupled": {"input_forget": 1},
    "all at once": {"roles": "WRBP", "clip": 0.9, "input_forget": 1},
    # One bounded activation in each: without any, the state grows until float32's own rounding exceeds the tolerance.
    "defaults of activations": {"activations": ["HardSigmoid", "Elu", "Tanh"]},
    "default of another": {"activations": ["HardSigmoid", "Tanh", "LeakyRelu"]},
    "activations": {
        "activations": ["HardSigmoid", "Softsign", "ScaledTanh"],
        "activation_alpha": [0.3, 0.8],
        "activation_beta": [0.4, 1.2],
    },
}


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("name", NODES)
def test_a_node_equals_onnx_runtimes(name, direction, tmp_path):
    repeats = 1 + (direction == "bidirectional")
    options = {key: each * repeats if key.startswith("activation") else each for key, each in NODES[name].items()}
    model = one_node(direction=direction, **options)
    session = forced(saved(model, tmp_path))
    assert leanlstm.inspect(session).fast
    for lengths, steps in ((7, 2, 0, 5), 7), ((1,), 1), ((30,) * 9, 30), ((3, 2), 6):
        feeds = feeds_for(model, lengths, steps)
        assert_same(session.run(None, feeds), stock(model).run(None, feeds))


def test_each_direction_has_its_own_activations(tmp_path):
    names = ["Sigmoid", "Relu", "Tanh", "HardSigmoid", "Tanh", "Affine"]
    model = one_node(
        direction="bidirectional", activations=names, activation_alpha=[0.1, 0.5], activation_beta=[0.6, 0.2]
    )
    assert_same(forced(saved(model, tmp_path)).run(None, feeds_for(model)), stock(model).run(None, feeds_for(model)))


def test_a_row_of_no_steps_ends_in_zeros_and_junk_in_the_padding_changes_nothing(tmp_path):
    model = one_node(direction="bidirectional")
    session, feeds = forced(saved(model, tmp_path)), feeds_for(model)
    clean = session.run(None, feeds)
    feeds["x"][2:, 1] = feeds["x"][:, 2] = np.nan
    y, h, c = session.run(None, feeds)
    assert_same([y, h, c], clean, 0)
    assert not any(each.any() for each in (y[2:, :, 1], h[:, 2], c[:, 2]))


def test_layout_one_equals_the_transposed_graph(tmp_path):
    model, feeds = one_node(direction="bidirectional"), feeds_for(one_node(direction="bidirectional"))
    y, h, c = stock(model).run(None, feeds)
    turned = {
        name: np.ascontiguousarray(each.swapaxes(0, 1)) if each.ndim == 3 else each for name, each in feeds.items()
    }
    other = one_node(direction="bidirectional", layout=1)
    other.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "a"
    found = forced(saved(other, tmp_path)).run(None, turned)
    assert_same(found, [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)])


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"activations": ["Sigmoid", "Gelu", "Tanh"]}, "activation 'gelu'"),
        ({"activations": ["Sigmoid", "Tanh"]}, "names 2 activations"),
        ({"activations": ["Sigmoid", "Affine", "Tanh"]}, "no activation_alpha"),
        ({"direction": "sideways"}, "sideways"),
        ({"zoneout": 0.1}, "attribute zoneout"),
        ({"layout": 2}, "attribute layout"),
        ({"clip": -1.0}, "clip"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(attributes, reason, tmp_path):
    with pytest.raises(ValueError, match=f"(?s)found no LSTM node.*{reason}"):
        leanlstm.accelerate(saved(one_node(**attributes), tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"h": noise(1, 3, HIDDEN)}, r"initial_h must have shape \(1, 4, 19\), not \(1, 3, 19\)"),
        ({"lengths": np.array([1, 2], np.int32)}, "sequence_lens must have shape"),
        ({"lengths": np.array([1, 2, 8, 0], np.int32)}, "sequence_lens holds 8, and X has 7 steps"),
        ({"lengths": np.array([1, 2, -1, 0], np.int32)}, "sequence_lens holds -1"),
    ],
)
def test_bad_feeds_are_errors(change, message, tmp_path):
    with pytest.raises(Exception, match=message):
        forced(saved(one_node(), tmp_path)).run(None, feeds_for(one_node()) | change)


def test_no_steps_and_no_rows(tmp_path):
    model = one_node(given=("h", "c"))
    session, feeds = forced(saved(model, tmp_path)), feeds_for(model, steps=0)
    assert_same(session.run(None, feeds), [np.zeros((0, 1, 4, HIDDEN)), feeds["h"], feeds["c"]], 0)
    assert session.run(None, feeds_for(model, ()))[0].shape == (7, 1, 0, HIDDEN)


@pytest.mark.parametrize("recipe", [Recipe(precision="int8"), Recipe(rank=9), Recipe(density=0.5)], ids=str)
def test_a_recipe_gives_the_engines_numbers(recipe, tmp_path):
    model = one_node(given=(), direction="bidirectional")
    session, feeds = forced(saved(model, tmp_path), recipe, threads=2), feeds_for(model)
    expected, _ = leanlstm.Engine(forced(saved(model, tmp_path)).parts["lstm"], recipe).run(feeds["x"])
    assert np.array_equal(session.run(["y"], feeds)[0].swapaxes(1, 2).reshape(expected.shape), expected)


def test_eight_threads_each_equal_their_solo_run(tmp_path):
    model = one_node(hidden=64)
    session = forced(saved(model, tmp_path))

    def stream(seed):
        feeds = feeds_for(model, (20,) * (1 + seed), 20, seed)
        for _ in range(30):
            y, feeds["h"], feeds["c"] = session.run(None, feeds)
        return y

    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(stream, range(8))), list(map(stream, range(8))), 0)
