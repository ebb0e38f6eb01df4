"""Where LSTM nodes and their weights may lie, and what is said of those that are left alone."""

import gc
import pickle

import numpy as np
import onnx
import pytest
from fresh_process import run_python
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from onnx_cases import (
    HIDDEN,
    INPUTS,
    assert_same,
    feeds_for,
    forced,
    model_of,
    noise,
    one_node,
    saved,
    stock,
    value,
    weights,
)

import leanlstm
from leanlstm import FormatError, Recipe
from leanlstm.formats.onnx import node_timing
from leanlstm.formats.onnx.graphs import copied
from leanlstm.formats.onnx.reading import read_model

X, Y, FEEDS = value("x", ["steps", "batch", INPUTS]), value("y", [None] * 4), {"x": noise(6, 2, INPUTS)}


def lstm(output="y", name="", roles=("W", "R", "B"), **attributes):
    return make_node("LSTM", ["x", *roles], [output], name, hidden_size=HIDDEN, **attributes)


def spelled_out(z="z", c="c"):
    nodes = [make_node("Split", [z], list("ifgo"), axis=1), make_node("Tanh", ["g"], ["tg"])]
    nodes += [make_node("Sigmoid", [gate], [f"s{gate}"]) for gate in "if"]
    nodes += [make_node("Mul", ["sf", c], ["kept"]), make_node("Mul", ["si", "tg"], ["added"])]
    return [*nodes, make_node("Add", ["kept", "added"], ["cn"], "cell")]


def test_nodes_inside_if_with_weights_computed_in_an_outer_scope(tmp_path):
    own = weights()
    outer = [make_node("Constant", [], ["flat"], value=numpy_helper.from_array(own.pop("W")[0].T.copy()))]
    outer.append(make_node("Transpose", ["flat"], ["matrix"]))

    def branch(way):
        nodes = [make_node("Unsqueeze", ["matrix", "axis"], ["W"]), lstm("out", "twin", direction=way)]
        return helper.make_graph(nodes, way, [], [value("out", [None] * 4)])

    choice = make_node("If", ["flag"], ["y"], then_branch=branch("forward"), else_branch=branch("reverse"))
    model = model_of([*outer, choice], [X, value("flag", [], TensorProto.BOOL)], [Y], own | {"axis": np.array([0])})
    path = saved(model, tmp_path)
    assert str(leanlstm.inspect(path)).count("lies inside If") == 2
    session = forced(path)
    assert [entry.name for entry in leanlstm.inspect(session).modules] == ["twin", "twin_0"]
    assert len(session.graph) < 1500  # the weights are held once, in the engine
    for flag in True, False:
        feeds = FEEDS | {"flag": np.array(flag)}
        assert_same(session.run(None, feeds), stock(model).run(None, feeds))


def test_a_node_inside_a_function_and_a_matmul_after_it(tmp_path):
    body = [make_node("LSTM", ["x", "W", "R"], ["", "h"], hidden_size=HIDDEN)]
    function = helper.make_function("own", "Layer", ["x", "W", "R"], ["h"], body, [helper.make_opsetid("", 17)])
    nodes = [make_node("Layer", ["x", "W", "R"], ["h"], domain="own"), make_node("MatMul", ["h", "head"], ["y"])]
    constants = weights(roles="WR") | {"head": noise(HIDDEN, 3)}
    model = model_of(nodes, [X], [value("y", [1, None, 3])], constants, functions=[function])
    session = forced(saved(model, tmp_path))
    assert_same(session.run(None, FEEDS), stock(model).run(None, FEEDS))
    for ours, theirs in zip(*(each.get_inputs() + each.get_outputs() for each in (session, stock(model))), strict=True):
        assert (ours.name, ours.type, len(ours.shape)) == (theirs.name, theirs.type, len(theirs.shape))


def test_a_weight_that_is_also_an_input_can_no_longer_be_fed(tmp_path):
    model = model_of([lstm()], [X, value("B", [1, 8 * HIDDEN])], [Y], weights())
    session = forced(saved(model, tmp_path))
    assert_same(session.run(None, FEEDS), stock(model).run(None, FEEDS))
    with pytest.raises(Exception, match="B"):
        session.run(None, FEEDS | {"B": noise(1, 8 * HIDDEN)})


def test_what_is_left_alone_is_named_and_runs_as_before(tmp_path):
    nodes = [lstm(name="good"), lstm("fed", "given", ("W", "R", "bias")), *spelled_out()]
    inputs = [X, value("bias", [1, 8 * HIDDEN]), value("z", [1, 8]), value("c", [1, 2])]
    model = model_of(nodes, inputs, [Y, value("fed", [None] * 4), value("cn", [1, 2])], weights())
    with pytest.warns(UserWarning, match="given is left as it is: its weights depend on 'bias'.*and 1 more"):
        session = forced(saved(model, tmp_path))
    assert "spelled out" in leanlstm.inspect(session).skipped["cell"]
    feeds = FEEDS | {"bias": noise(1, 8 * HIDDEN), "z": noise(1, 8), "c": noise(1, 2)}
    assert_same(session.run(None, feeds), stock(model).run(None, feeds))


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (([make_node("DynamicQuantizeLSTM", ["x"], ["y"], domain="com.microsoft")], {}), "quantised, but lacks a W"),
        (([make_node("GRU", ["x", "W", "R"], ["y"])], {}), "GRU_0.*not a constant"),
        (([make_node("Relu", ["x"], ["y"])], {}), "in the graph"),
        (([lstm()], {key: each.astype("f8") for key, each in weights().items()}), "computes in float64"),
        (([lstm()], weights() | {"B": noise(1, 3)}), r"B has shape \(1, 3\)"),
        (([lstm()], weights() | {"R": weights()["R"] * np.nan}), "R holds NaN"),
        (([make_node("RandomNormal", [], ["B"], shape=[1, 8 * HIDDEN]), lstm()], weights(roles="WR")), "RandomNormal"),
    ],
)
def test_nothing_to_convert_is_never_a_success(graph, reason, tmp_path):
    path = saved(model_of(graph[0], [X], [Y], graph[1]), tmp_path)
    assert not leanlstm.inspect(path).modules
    for call in leanlstm.accelerate, lambda path: leanlstm.optimize(path, [FEEDS]):
        with pytest.raises(ValueError, match=f"(?s)found no LSTM node.*{reason}"):
            call(path)


def test_a_node_that_measures_slower_stays_unless_it_is_included(tmp_path, monkeypatch):
    path = saved(model_of([lstm(name="a"), lstm("z", "b")], [X], [Y, value("z", [None] * 4)], weights()), tmp_path)
    real, given = node_timing.speed_up, iter([0.5, 3.0])
    monkeypatch.setattr(node_timing, "speed_up", lambda *arguments: next(given) if real(*arguments) > 0 else None)
    with pytest.warns(UserWarning, match="a is left to ONNX Runtime, as the engine ran at 0.50 times"):
        session = leanlstm.accelerate(path)
    assert list(session.parts) == ["b"]
    assert_same(session.run(None, FEEDS), stock(path).run(None, FEEDS))
    assert list(leanlstm.accelerate(path, include="*", exclude="b").parts) == ["a"]
    with pytest.raises(ValueError, match="'c' matches no recurrent node; they are a, b"):
        leanlstm.accelerate(path, include="c")


def test_a_session_is_saved_whole_and_needs_no_torch(tmp_path):
    path, file = saved(one_node(given=()), tmp_path), tmp_path / "fast.safetensors"
    session = forced(path, Recipe(precision="int8"))
    leanlstm.save(session, file)
    expected, copy = session.run(None, FEEDS), pickle.loads(pickle.dumps(session))
    del session
    gc.collect()
    for twin in copy, leanlstm.load(file, like=path), leanlstm.load(file, like=copy):
        assert_same(twin.run(None, FEEDS), expected, 0)
    np.savez(tmp_path / "case", x=FEEDS["x"], y=expected[0])
    code = """
        import sys, numpy as np
        sys.modules["torch"] = None
        import leanlstm
        case = np.load(sys.argv[3])
        assert np.array_equal(leanlstm.load(sys.argv[1], like=sys.argv[2]).run(None, {"x": case["x"]})[0], case["y"])
        assert np.array_equal(leanlstm.load(sys.argv[1]).run(case["x"])[0], case["y"][:, 0])
    """
    run_python(code, file, path, tmp_path / "case.npz")
    with pytest.raises(ValueError, match="of another model"):
        leanlstm.load(file, like=saved(one_node(), tmp_path, "other.onnx"))
    leanlstm.save(leanlstm.load(file), file)
    with pytest.raises(ValueError, match="not saved from an ONNX model"):
        leanlstm.load(file, like=path)


def test_external_data_comes_only_from_the_models_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = saved(one_node(), folder, save_as_external_data=True, location="data.bin", size_threshold=0)
    feeds = feeds_for(one_node())
    assert_same(forced(path).run(None, feeds), stock(one_node()).run(None, feeds))
    (tmp_path / "outside.bin").write_bytes((folder / "data.bin").read_bytes())
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    (folder / "short.bin").write_bytes(b"1234")
    for location, message in [
        ("../outside.bin", "outside the model's folder"),
        (str(tmp_path / "outside.bin"), "outside the model's folder"),
        ("link.bin", "outside the model's folder"),
        ("none.bin", "is missing"),
        ("short.bin", "cut short"),
    ]:
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        (folder / "edited.onnx").write_bytes(model.SerializeToString())
        with pytest.raises(FormatError, match=message):
            leanlstm.inspect(folder / "edited.onnx")


def test_files_of_other_kinds(tmp_path):
    good, path = one_node().SerializeToString(), tmp_path / "model.onnx"
    for content, message in [
        (b"", "empty"),
        (good[: len(good) // 2], "cut short"),
        (b"a,b\n1,2\n", "not an ONNX file"),
        (pickle.dumps([1]), "pickle"),
        (b"\x89HDF\r\n\x1a\n....", "read_keras"),
        (b"\x02\0\0\0\0\0\0\0{}", "leanlstm.load"),
        (forced(saved(one_node(), tmp_path)).graph, "own operator"),
    ]:
        path.write_bytes(content)
        with pytest.raises(FormatError, match=message):
            leanlstm.accelerate(path)
    with open(path, "wb") as file:
        file.truncate(2**31)
    with pytest.raises(FormatError, match="2 GiB"):
        leanlstm.accelerate(path)
    with pytest.raises(FormatError, match="directory"):
        leanlstm.accelerate(tmp_path)
    with pytest.raises(FileNotFoundError):
        leanlstm.accelerate(tmp_path / "none.onnx")


def test_nodes_that_are_alike_share_their_weights(tmp_path):
    model = model_of([lstm(f"y{n}") for n in range(9)], [X], [value(f"y{n}", [None] * 4) for n in range(9)], weights())
    path, file = saved(model, tmp_path), tmp_path / "fast.safetensors"
    leanlstm.save(forced(path, Recipe(precision="float16")), file)
    assert file.stat().st_size < 1.5 * path.stat().st_size
    assert_same(leanlstm.load(file, like=path).run(None, FEEDS), stock(model).run(None, FEEDS), 2e-3)
    with pytest.raises(TypeError, match="its path, its bytes or a ModelProto, not GraphProto"):
        leanlstm.accelerate(model.graph)


def test_a_name_with_two_meanings_is_not_followed(tmp_path):
    nodes, inner = [lstm("out", roles=("scaled", "R"))], [numpy_helper.from_array(np.float32(3), "k")]
    branch = helper.make_graph(nodes, "branch", [], [value("out", [None] * 4)], inner)
    choice = make_node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch)
    constants = weights() | {"k": np.float32(1), "flag": np.array(True)}
    path = saved(model_of([make_node("Mul", ["W", "k"], ["scaled"]), choice], [X], [Y], constants), tmp_path)
    assert not leanlstm.inspect(path).modules


def with_a_head(last="Tanh"):
    nodes = [lstm("states"), make_node("MatMul", ["states", "head"], ["sums"]), make_node(last, ["sums"], ["y"])]
    return model_of(nodes, [X], [Y], weights() | {"head": noise(HIDDEN, 3)})


def test_nodes_out_of_order():
    model = with_a_head()
    model.graph.node.reverse()
    assert_same([leanlstm.Model(model)(**FEEDS)], stock(model).run(None, FEEDS))


def test_saved_regions_follow_nodes_that_were_out_of_order():
    session = forced(with_a_head("Atan"))
    saved_graph = onnx.ModelProto.FromString(session.graph)
    saved_graph.graph.node.reverse()
    unpickled, (_, *rest, _, _), _ = session.__reduce__()
    again = unpickled(saved_graph.SerializeToString(), *rest, False, ((1, 2),))
    assert again.placement.regions == ((0, 1),)
    assert_same(again.run(None, FEEDS), session.run(None, FEEDS))


@pytest.mark.parametrize("places", [[1, 5], [[0, 1], [1, 2]]], ids=["flat", "coordinates"])
@pytest.mark.parametrize("as_a_node", [False, True])
def test_sparse_tensors(places, as_a_node):
    model = with_a_head()
    del model.graph.initializer[-1]
    given = numpy_helper.from_array(noise(2), "head"), numpy_helper.from_array(np.array(places))
    sparse = helper.make_sparse_tensor(*given, [HIDDEN, 3])
    if as_a_node:
        model.graph.node.insert(0, make_node("Constant", [], ["head"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    assert_same(forced(model).run(None, FEEDS), stock(model).run(None, FEEDS))


def test_text_that_is_not_utf8():
    model = with_a_head()
    model.doc_string = model.graph.node[1].name = "cafe"
    content = model.SerializeToString().replace(b"cafe", b"caf\xe9")
    assert_same(forced(content).run(None, FEEDS), stock(model).run(None, FEEDS))


def test_an_output_that_is_a_map(tmp_path):
    nodes = [lstm(), make_node("Flatten", ["y"], ["rows"], axis=3)]
    nodes.append(make_node("ZipMap", ["rows"], ["named"], domain="ai.onnx.ml", classlabels_int64s=range(HIDDEN)))
    pairs = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model = model_of(nodes, [X], [helper.make_value_info("named", helper.make_sequence_type_proto(pairs))], weights())
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    session = forced(model)
    assert session.run(None, FEEDS)[0][3] == pytest.approx(stock(model).run(None, FEEDS)[0][3], abs=1e-5)
    assert onnx.ModelProto.FromString(session.graph).graph.output == model.graph.output


def test_weights_go_with_their_model_and_need_no_garbage_collector():
    model = read_model(one_node())
    ours, copy = model.graph.initializers["W"], copied(model)
    del model
    assert ours.const_value is None
    assert copy.graph.initializers["W"].const_value.size
