import json
import sys

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

import onnxruntime
from fresh_process import run_python
from small_graphs import write_model, write_without_lstm

import leanlstm
from leanlstm.cli import bench_model, main, terminal
from leanlstm.core import PRECISIONS
from leanlstm.machine import measure
from leanlstm.machine.timing import Laps
from leanlstm.search import run
from leanlstm.search.stages import conclusion

X = np.random.default_rng(0).standard_normal((9, 20, 3)).astype("f")
OPTIMIZE = ("optimize", "model.onnx", "--samples", "x.npy", "--minutes", "0.1")
HOSTILE = "a\x1b[2J\nb\u202e"


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(bench_model, "SECONDS", 0.02)
    monkeypatch.setattr(measure, "SECONDS_PER_RATE", 0.002)
    monkeypatch.setattr(measure, "MOST_WEIGHTS", 8 << 20)
    monkeypatch.setattr(conclusion, "is_a_gain", lambda gain: True)  # so that no test depends on who wins a race
    monkeypatch.chdir(tmp_path)
    write_model("model.onnx", hidden=32)
    np.save("x.npy", X)
    return tmp_path


@pytest.fixture
def command(capsys):
    """Gives stdout, parsed if it is JSON, and stderr."""

    def run(*arguments, code=0):
        found = main(arguments)
        out, err = capsys.readouterr()
        assert found == code, err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out, err

    return run


def original(feeds):
    return onnxruntime.InferenceSession("model.onnx").run(None, feeds)[0]


def test_inspect_lists_the_nodes_whatever_the_suffix(command, folder):
    (folder / "model.onnx").rename("model.h5")
    data, _ = command("inspect", "model.h5", "--json")
    assert (data["format"], [each["name"] for each in data["modules"]]) == ("onnx", ["lstm"])
    assert "would be replaced" in command("inspect", "model.h5")[0]


def test_without_an_lstm_every_command_exits_with_3(command):
    write_without_lstm("model.onnx")
    assert "No LSTM" in command("inspect", "model.onnx", code=3)[0]
    assert "no LSTM" in command("bench", "model.onnx", code=3)[1]
    assert "no LSTM" in command(*OPTIMIZE, "-o", "out", code=3)[1]


def test_optimize_writes_a_model_a_plan_and_a_report(command, folder):
    data, err = command(*OPTIMIZE, "-o", "out", "--save-plan", "plan.json", "--report", "page.html", "--json")
    assert data["written"] == {"model": "out", "plan": "plan.json", "report": "page.html"}
    assert data["error"] <= 0.02
    assert "read 9 sample(s)" in err
    feeds = {"x": X[:1]}
    assert leanlstm.load("out", like="model.onnx").run(None, feeds)[0] == pytest.approx(original(feeds), abs=0.05)
    assert "<html" in (folder / "page.html").read_text()
    assert "accelerated" in command("inspect", "out")[0]
    assert list(command("bench", "out", "--samples", "x.npy", "--json")[0]["seconds"]) == ["saved"]

    text, _ = command(*OPTIMIZE, "--plan", "plan.json", "-o", "out.onnx")
    assert "The figures are those of standard ONNX" in text
    assert onnxruntime.InferenceSession("out.onnx").run(None, feeds)[0] == pytest.approx(original(feeds), abs=0.05)


def test_optimize_carries_a_state_and_shows_no_control_characters(command):
    write_model("model.onnx", (1, 1, 3), state=True, name=HOSTILE)
    state = ("--state", "hn=h", "--state", "cn=c")
    printed = [
        *command(*OPTIMIZE, *state, "--techniques", "precision", "-o", "out"),
        *command("inspect", "model.onnx"),
        *command(*OPTIMIZE, "--include", "none", "-o", "out", code=1),
    ]
    assert "9 clip(s); the first has 20 call(s)" in printed[1]
    assert "--include 'none' matches no" in printed[-1]
    assert all(r"a\x1b[2J\nb\u202e" in text for text in printed[:4:2])
    assert all(text.replace("\n", "").isprintable() for text in printed)


def test_with_nothing_faster_the_old_output_stays_and_the_code_is_3(command, folder, monkeypatch):
    monkeypatch.setattr(conclusion, "is_a_gain", lambda gain: False)
    (folder / "out").write_text("old")
    data, _ = command(*OPTIMIZE, "--techniques", "precision", "-o", "out", "--json", code=3)
    assert (data["written"], (folder / "out").read_text()) == ({}, "old")


def test_an_interrupted_search_saves_its_best_and_exits_with_130(command, folder, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(run, "_search", interrupt)
    command(*OPTIMIZE, "-o", "out", code=130)
    assert (folder / "out").exists()


def test_ctrl_c_while_writing_still_writes(command, folder, monkeypatch):
    def interrupt(*_):
        monkeypatch.setattr(leanlstm.api, "save", leanlstm.save)
        raise KeyboardInterrupt

    monkeypatch.setattr(leanlstm.api, "save", interrupt)
    command(*OPTIMIZE, "-o", "out", code=130)
    assert leanlstm.load("out").nbytes


def test_the_error_of_a_standard_onnx_file_is_that_of_the_file(command):
    np.save("x.npy", X[:1])
    leanlstm.Plan({"lstm.l0.recurrent": leanlstm.Recipe(rank=8)}).save("plan.json")
    data, _ = command(*OPTIMIZE, "--plan", "plan.json", "--max-error", "1", "-o", "out.onnx", "--json")
    found, expected = onnxruntime.InferenceSession("out.onnx").run(None, {"x": X[:1]})[0], original({"x": X[:1]})
    assert data["error"] == pytest.approx(np.linalg.norm(found - expected) / np.linalg.norm(expected), rel=1e-4)
    assert data["plan"]["measured"]["maps"] == {}


def test_bench_cuts_long_clips_and_says_so(command, monkeypatch):
    monkeypatch.setattr(bench_model, "CLIP_SECONDS", 1e-9)
    write_model("model.onnx", (1, 1, 3), state=True)
    text, _ = command("bench", "model.onnx", "--samples", "x.npy", "--state", "hn=h", "--state", "cn=c")
    assert "clips were cut to their first 1 call(s)" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "model.onnx"], "overwrite the model"),
        (["-o", "link"], "overwrite the model"),
        (["-o", "./x.npy"], "overwrite the samples"),
        (["-o", "out", "--report", "out"], "overwrite the file of --output"),
        (["-o", "out", "--save-plan", "none/plan.json"], "does not exist"),
        (["-o", "."], "is a folder"),
        (["-o", "out", "--plan", "none.json"], "none.json"),
        (["-o", "out", "--state", "y=z"], "the inputs are x"),
        (["-o", "out", "--samples", "none"], "does not exist"),
    ],
)
def test_mistakes_show_before_the_search(command, folder, monkeypatch, options, message):
    monkeypatch.setattr(leanlstm.api, "optimize", pytest.fail)
    (folder / "link").symlink_to("model.onnx")
    out, err = command(*OPTIMIZE, *options, code=1)
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (OPTIMIZE, "--output"),
        ((*OPTIMIZE, "-o", "out", "--max-error", "nan"), "must be a number"),
        ((*OPTIMIZE, "-o", "out", "--techniques", "svd,magic"), "no 'magic'"),
        ((*OPTIMIZE, "-o", "out", "--techniques", "svd", "--plan", "p"), "not allowed"),
        ((*OPTIMIZE, "-o", "out", "--state", "h"), "OUTPUT=INPUT"),
        (("bench", "model.onnx", "--shape", "amp"), "not allowed"),
        (("bench", "--samples", "x.npy"), "need a MODEL"),
        (("bench", "model.onnx", "--window", "4"), "--samples"),
        (("bench", "model.onnx", "--columns", "a"), "--samples"),
    ],
)
def test_options_that_make_no_sense_exit_with_2(capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


def test_bench_times_onnx_runtime_beside_each_precision(command):
    data, _ = command("bench", "model.onnx", "--samples", "x.npy", "--json")
    assert list(data["seconds"]) == ["onnxruntime", "onnxruntime-int8", *PRECISIONS]
    assert data["errors"]["float32"] < 1e-4 < data["errors"]["int8"] < data["errors"]["int4"]
    assert (data["made_up"], data["feeds"]) == (False, {"x": [1, 20, 3]})


@pytest.mark.parametrize(("steps_first", "shape"), [(False, "(1, 32, 3)"), (True, "(32, 1, 3)")])
def test_bench_makes_up_one_sequence_and_says_so(command, steps_first, shape):
    write_model("model.onnx", steps_first=steps_first)
    text, _ = command("bench", "model.onnx")
    assert all(word in text for word in ("ONNX Runtime", "made up", shape))


def test_bench_asks_for_samples_where_a_value_matters(command):
    write_model("model.onnx", rate=True)
    assert "--samples" in command("bench", "model.onnx", code=1)[1]


def test_bench_says_when_the_lstm_is_a_small_share(command, monkeypatch):
    monkeypatch.setattr(
        bench_model, "laps", lambda calls, **_: Laps({key: [1.0] for key in calls} | {"alone": [0.095]})
    )
    monkeypatch.setattr("leanlstm.formats.onnx.placement._is_faster", lambda *_, **__: False)
    assert "10% of the original's time. That is a small share" in command("bench", "model.onnx")[0]


def test_a_saved_engine_is_shown_and_timed(command):
    leanlstm.save(leanlstm.accelerate("model.onnx", leanlstm.Recipe("int8"), include="*").parts["lstm"], "engine")
    assert "accelerated, int8" in command("inspect", "engine")[0]
    assert command("bench", "engine", "--json")[0]["networks"][""]["seconds"]["saved"] > 0
    assert "original ONNX" in command("optimize", "engine", *OPTIMIZE[2:], "-o", "out", code=1)[1]


def test_standalone_writes_a_model(command):
    command(*OPTIMIZE, "--standalone", "-o", "fast.safetensors")
    expected = leanlstm.Model("model.onnx")(X[:1])
    assert np.linalg.norm(leanlstm.load("fast.safetensors")(X[:1]) - expected) < 0.04 * np.linalg.norm(expected)
    assert "The whole graph runs in the engine" in command("inspect", "fast.safetensors")[0]
    assert "--standalone writes" in command(*OPTIMIZE, "--standalone", "-o", "fast.onnx", code=1)[1]


def test_inspect_gives_a_verdict_on_samples(command):
    text, _ = command("inspect", "model.onnx", "--samples", "x.npy")
    assert all(words in text for words in ("One call takes", "recurrent layers", "In int8 it ran at"))


def test_a_warning_is_one_plain_line(command):
    np.savez("x.npz", x=X, labels=X)
    _, err = command("bench", "model.onnx", "--samples", "x.npz")
    assert err.splitlines()[0] == "leanlstm: warning: no input is named as labels, which is left out"


def test_json_has_no_nan():
    assert json.loads(terminal.as_json({"a": [np.nan, np.inf, 1.5]})) == {"a": [None, None, 1.5]}


def test_a_missing_package_is_one_line(command, monkeypatch):
    monkeypatch.delitem(sys.modules, "leanlstm.formats.onnx")
    monkeypatch.delattr(leanlstm.formats, "onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    _, err = command("inspect", "model.onnx", code=1)
    assert err.count("\n") == 1
    assert "pip install" in err


def test_no_command_imports_torch():
    code = """
        import sys
        from leanlstm.cli import bench_model, main
        bench_model.SECONDS = 0.02
        codes = [main(["inspect", "model.onnx"]), main(["bench", "model.onnx"]), main(sys.argv[1:]) % 3]
        print(codes, "torch" in sys.modules)
    """
    assert run_python(code, *OPTIMIZE, "-o", "out", "--minutes", "0.005").splitlines()[-1] == "[0, 0, 0] False"


def test_a_keras_file_of_weights_is_shown_and_timed_but_not_optimised(command, rng):
    h5py = pytest.importorskip("h5py")
    shapes = {"rnn/kernel:0": (3, 32), "rnn/recurrent_kernel:0": (8, 32), "rnn/bias:0": (32,)}
    with h5py.File("weights", "w") as file:
        file.attrs.update(layer_names=["rnn"], keras_version="2.4.0")
        file.create_group("rnn").attrs["weight_names"] = list(shapes)
        for name, shape in shapes.items():
            file["rnn"][name] = rng.normal(0, 0.3, shape).astype("f")
    data, _ = command("inspect", "weights", "--json")
    assert (data["format"], [each["name"] for each in data["modules"]]) == ("keras", ["rnn"])
    assert list(command("bench", "weights", "--json")[0]["networks"]["rnn"]["seconds"]) == list(PRECISIONS)
    assert "a whole model" in command("bench", "weights", "--samples", "x.npy", code=1)[1]
    assert "holds only weights" in command("optimize", "weights", *OPTIMIZE[2:], "-o", "out", code=1)[1]
