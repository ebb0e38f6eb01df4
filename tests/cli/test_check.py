"""The record of a search in each kind of file, and the commands that show it and hold a file to it."""

import hashlib
import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("onnxruntime")

import onnx
from fresh_process import run_python
from nam_files import nam_file
from small_graphs import write_model

import leanlstm
from leanlstm.cli import main
from leanlstm.core.files import ModelFile, read_archive, write_archive
from leanlstm.machine import measure
from leanlstm.search import clock
from leanlstm.search.stages import conclusion

X = np.random.default_rng(0).standard_normal((9, 5, 3)).astype("f")
PLAN = leanlstm.Plan({"lstm.l0.recurrent": leanlstm.Recipe("int8")})
OPTIMIZE = "optimize model.onnx --samples x.npy --plan plan.json --minutes 0.5"
CHECK = "check model.onnx fast --samples x.npy"


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "SECONDS_PER_RATE", 0.002)
    monkeypatch.setattr(measure, "MOST_WEIGHTS", 8 << 20)
    monkeypatch.setattr(conclusion, "is_a_gain", lambda gain: True)  # so that no test depends on who wins a race
    monkeypatch.setitem(clock.LONGEST, "race", 0.01)
    monkeypatch.chdir(tmp_path)
    write_model("model.onnx", hidden=32)
    np.save("x.npy", X)
    PLAN.save("plan.json")


@pytest.fixture
def command(capsys):
    """Gives the JSON, or else stdout and stderr as one text."""

    def run(line, code=0):
        found = main(line.split())
        out, err = capsys.readouterr()
        assert found == code, out + err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out + err

    return run


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def searched(model="model.onnx", samples=X[:, None], plan=PLAN, **options):
    return leanlstm.optimize(model, samples, plan=plan, minutes=0.5, **options)


def saved(model):
    leanlstm.save(model, "saved")
    return leanlstm.inspect("saved").provenance


RECORD = {
    "cpu": "a CPU",
    "instruction_set": "avx2",
    "threads": 1,
    "measure": "relative",
    "max_error": 0.02,
    "error": 0.001,
    "samples": 3,
    "max_drop": None,
    "score_before": None,
    "score_after": None,
    "source": "onnx",
    "source_sha256": "0" * 64,
    "state": {},
}


def write_fast(record=RECORD, model="model.onnx", **changes):
    leanlstm.save(leanlstm.Model(model, recipe=leanlstm.Recipe("int8")), "fast")
    archive = read_archive("fast")
    notes = {"provenance": record | changes if changes else record}
    write_archive(replace(archive, notes=archive.notes | notes), "fast")


@pytest.mark.parametrize("output", ["fast", "fast --standalone", "fast.onnx", "fast.onnx --operator"])
def test_each_output_records_its_search_and_is_held_to_it(command, output):
    write_model("model.onnx", (1, 1, 3), state=True, hidden=32)
    search = command(f"{OPTIMIZE} --state hn=h --state cn=c --error max --max-error 0.05 -o {output} --json")
    name = output.split()[0]
    record = command(f"inspect {name} --json")["provenance"]
    assert record == RECORD | search["plan"]["measured"]["machine"] | {
        "measure": "max",
        "max_error": 0.05,
        "error": search["error"],
        "source_sha256": sha256("model.onnx"),
        "state": {"hn": "h", "cn": "c"},
    }
    assert sha256("model.onnx") in command(f"inspect {name}")
    found = command(f"check model.onnx {name} --samples x.npy --json")
    assert (found["measure"], found["max_error"], found["samples"], found["same_source"]) == ("max", 0.05, 9, True)
    assert search["error"] <= found["error"] < 3 * search["error"]  # the worst of all nine clips, and not of three
    assert "over its budget" in command(f"check model.onnx {name} --samples x.npy --max-error 1e-6", code=1)


def test_the_record_lasts_as_long_as_the_weights():
    result = searched()
    record = saved(result.model)
    assert (record.source_sha256, record.max_error, record.measure) == (sha256("model.onnx"), 0.02, "relative")
    for model, like in ((result.model, "model.onnx"), (leanlstm.Model(result), None)):
        leanlstm.save(model, "first")
        for again in (leanlstm.load("first", like=like), pickle.loads(pickle.dumps(model))):
            assert (saved(again), sha256("saved")) == (record, sha256("first"))
        assert saved(leanlstm.Model("first")) == record
        assert saved(leanlstm.Model(model, recipe=leanlstm.Recipe("int4"))) is None
    assert model._digest == again._digest == ModelFile("first").native.digest
    assert saved(searched(model).model).source_sha256 == sha256("first")
    leanlstm.export_onnx(result.model, "fast.onnx")
    leanlstm.export_onnx(leanlstm.accelerate("fast.onnx", leanlstm.Recipe(rank=2), include="*"), "smaller.onnx")
    assert [leanlstm.inspect(each).provenance for each in ("fast.onnx", "smaller.onnx")] == [record, None]


def test_a_module_keeps_the_record_until_any_weight_changes():
    torch = pytest.importorskip("torch")

    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.scale = torch.nn.LSTM(3, 32), torch.nn.Parameter(torch.ones(()))

        def forward(self, x):
            return self.lstm(x)[0] * self.scale

    x = torch.from_numpy(X[:, :, None])
    result = searched(Tagger().eval(), list(x), score=lambda model: model(x[0]).norm().item(), max_drop=0.5)
    fast, record = result.model, saved(result.model)
    assert (record.source, record.max_drop, record.max_error) == ("pytorch", 0.5, None)
    assert leanlstm.inspect(fast).provenance == saved(leanlstm.load("saved", like=Tagger())) == record
    assert saved(leanlstm.accelerate(fast)) == saved(leanlstm.Model(result, x[0])) == record
    assert saved(leanlstm.accelerate(fast, leanlstm.Recipe(activations="fast"))) is None
    assert saved(fast.lstm) is saved(leanlstm.restore(fast)) is None
    fast.load_state_dict({"scale": torch.tensor(2.0)}, strict=False)
    assert saved(fast) is None


def test_a_model_that_was_made_to_stream_is_compared_with_whole_sequences(command):
    command(f"{OPTIMIZE} --state auto -o fast")
    assert command(f"{CHECK} --json")["error"] == command(f"{CHECK} --state auto --json")["error"] > 0


def test_check_needs_no_torch():
    nam_file(Path("amp.nam"))
    np.save("x.npy", X[:2, None, :, 0])
    write_fast(model="amp.nam", source_sha256=sha256("amp.nam"), max_error=0.5)
    code = "import sys; sys.modules['torch'] = None; from leanlstm.cli import main; sys.exit(main(sys.argv[1:]))"
    assert "within its budget" in run_python(code, "check", "amp.nam", "fast", "--samples", "x.npy")


def test_another_original_is_pointed_out_and_nan_is_over_budget(command):
    write_fast()
    assert "model.onnx is not the file that fast was made from" in command(CHECK)
    model = onnx.load("model.onnx")
    model.graph.node[-1].op_type = "Sqrt"
    onnx.save(model, "nan.onnx")
    for name in ("relative", "rms", "max"):
        found = command(f"check model.onnx nan.onnx --samples x.npy --max-error 9 --error {name} --json", code=1)
        assert (found["passed"], found["error"], found["provenance"]) == (False, None, None)


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (None, "", "records no budget"),
        (RECORD, "--error rms", "is for the relative L2 error"),
        (RECORD | {"measure": "custom"}, "", "which check cannot measure"),
        (RECORD | {"max_error": None, "max_drop": 0.1}, "", "a score that could fall by 0.1, which check cannot"),
        (RECORD | {"max_error": "0.02"}, "", "damaged: 'max_error' is not valid"),
        (RECORD | {"state": {"a": 1}}, "", "damaged: 'state' is not valid"),
        ({}, "", "damaged: 'cpu' is missing"),
        ([1], "", "damaged"),
    ],
)
def test_without_a_budget_that_it_can_measure_check_needs_max_error(command, record, options, message):
    write_fast(record)
    assert message in command(f"{CHECK} {options}", code=2)
    command(f"{CHECK} {options} --max-error 0.1")
    assert ("damaged" in command("inspect fast")) == ("damaged" in message)


def test_text_in_a_record_cannot_steer_the_terminal(command):
    hostile = "a\x1b[2J\nb\u202e"
    write_fast(cpu=hostile, measure=hostile, source=hostile, source_sha256=hostile, later_field=1)
    for text in (command("inspect fast"), command(CHECK, code=2), command(f"{CHECK} --max-error 1")):
        assert r"a\x1b[2J" in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"rate": True}, "the inputs differ: model.onnx has x, and fast has x, sr"),
        ({"shape": ("n", "t", 4)}, "fast does not run on sample 0: x must have shape (any, any, 4)"),
        ({}, "the output y has the shape (5, 1, 1, 32) in model.onnx, and (5, 1, 1, 8) in fast"),
    ],
)
def test_models_that_do_not_match_exit_with_2(command, other, message):
    write_fast(model=write_model("other.onnx", **other))
    assert message in command(CHECK, code=2)


def test_files_that_cannot_run_exit_with_2(command):
    assert "does not exist" in command(CHECK, code=2)
    leanlstm.save(leanlstm.Model("model.onnx").graph.parts["lstm"], "fast")
    assert "holds only layers" in command(CHECK, code=2)
    Path("fast").write_bytes(Path("fast").read_bytes()[:-1])
    assert "damaged" in command(CHECK, code=2)
