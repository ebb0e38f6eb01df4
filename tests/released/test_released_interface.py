"""Every name, import path, argument and flag that the manual of release 0.1.0 showed. Add to it, and remove nothing.

Searches get budgets that leave them little to do: other tests judge what they find.
"""

import inspect
import json
import os
import pkgutil
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import leanlstm
from leanlstm import Engine, FormatError, LinearMap, Network, Plan, Recipe, State
from leanlstm.cli import build_parser, main
from leanlstm.core.files import Archive, read_archive, write_archive
from leanlstm.search import Result

FILES = Path(__file__).with_name("files")
X = np.linspace(-1, 1, 4 * 2 * 5, dtype=np.float32).reshape(4, 2, 5)

# Those before the star may be given by position too.
ARGUMENTS = {
    "optimize": "model samples * call state request max_error error score max_drop train loss techniques plan minutes "
    "seed threads include exclude inplace",
    "accelerate": "model recipe * threads include exclude inplace",
    "inspect": "model *",
    "restore": "model * inplace",
    "save": "model path *",
    "load": "path * like name threads inplace",
    "export_onnx": "model path sample *",
    "read_keras": "path * activation recurrent_activation go_backwards zero_output_for_mask merge_mode keras_version "
    "subclasses",
    "Engine": "model recipe * threads",
    "Engine.run": "self x state * lengths mask",
    "Recipe": "precision rank decomposition density *",
    "Plan": "maps * widths",
    "search:Result": "model plan *",
    "nn:LSTM": "input_size hidden_size * rank memory budget skip gate_hidden",
    "nn:convert": "model * rank memory budget skip",
    "nn:fit": "model train loss * epochs score clip checkpoint optimizer schedule decompose grow_prune compress",
}
SAMPLES = "--samples s.npz --array KEY --array INPUT=KEY --window 20 --state OUTPUT=INPUT"
COMMANDS = [
    "demo",
    "inspect m.onnx",
    f"optimize m.onnx {SAMPLES} -o o.safetensors --max-error 0.04 --minutes 1 --seed 1 --threads 2 --report r.html",
    "optimize m.onnx --samples s --output o.onnx --techniques precision,svd,cp,width,sparsity --save-plan p.json",
    "optimize m.onnx --samples s -o o.onnx --plan p.json --include a --include b --exclude c --exclude d",
    f"bench m.onnx {SAMPLES} --threads 2",
    "bench",
    "bench --shape 80,512,3,100,1,bidirectional --shape 1,32,1,512,1 --threads 2",
    *(f"bench --shape {name}" for name in ("amp", "vad-step", "forecast", "speaker", "tagger", "ocr-batch")),
    *(f"bench --shape {name}" for name in ("decoder-step", "lm-medium", "lm-large")),
    "machine --threads 2 --widths 64 --plot w.png",
]
MEASURED = {
    "": "machine request largest lstm_share held_back score layers maps trials calibration_samples recovered seconds "
    "notes skipped",
    "layers": "before after reason",
    "maps": "shape regime reason bytes bytes_moved multiply_adds at_four_bits",
    "trials": "widths forms expected_seconds error score recovered passed won",
    "lstm_share": "of_request timed",
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def torch():
    found = pytest.importorskip("torch")
    found.manual_seed(0)
    return found


@pytest.fixture
def onnx_file():
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    return shutil.copy(FILES / "source.onnx", "model.onnx")


def assert_has(found, keys):
    assert set(keys.split()) <= set(found)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_keep_their_names_and_places(name):
    if name.startswith("nn:"):
        pytest.importorskip("torch")
    signature = inspect.signature(pkgutil.resolve_name(f"leanlstm{'.' if ':' in name else ':'}{name}"))
    placed, named = (part.split() for part in ARGUMENTS[name].split("*"))
    assert list(signature.parameters)[: len(placed)] == placed
    assert set(named) <= set(signature.parameters)
    signature.bind(*placed, **dict.fromkeys(named))
    signature.bind(**dict.fromkeys(placed + named))


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_line_is_understood(line):
    build_parser().parse_args([*line.split(), "--json"])


def test_an_engine_and_its_streams():
    network = leanlstm.load(FILES / "model-mixed.safetensors", name="first", threads=1).network
    assert isinstance(network, Network)
    assert (network.inputs, network.outputs, len(network.layers)) == (5, 6, 1)
    engine = Engine(network, Recipe(precision="int8", rank=2, decomposition="svd", density=1), threads=1)
    found = engine.network.layers[0][0].recurrent
    assert isinstance(found, LinearMap)
    assert (found.dense().shape, found.rank, found.density) == ((24, 6), 2, None)
    assert min(found.nbytes, found.multiply_adds) > 0

    y, state = engine.run(x=X, state=None, lengths=None, mask=np.ones((4, 2), bool))
    h, c = state
    assert isinstance(state, State)
    np.testing.assert_array_equal(state.h, h)
    assert not engine.run(X, (h, c), lengths=[4, 2])[0][2:, 1].any()

    stream = engine.stream()
    stream.step(frame=X[0])
    branch, saved, out = stream.copy(), stream.state, np.empty_like(y[1:])
    stream.run(block=X[1:], out=out)
    stream.reset(rows=[0])
    stream.reset()
    stream.restore(saved=saved)
    for each in out, stream.run(X[1:]), branch.run(X[1:]):
        np.testing.assert_array_equal(each, y[1:])


def test_archives_and_plans():
    archive = read_archive(FILES / "model-tagger-narrowed.safetensors")
    write_archive(Archive({"lstm": archive.parts["lstm"]}), "lstm-only.safetensors")
    leanlstm.save(leanlstm.load("lstm-only.safetensors"), "again.safetensors")
    Plan({"lstm.l0.recurrent": Recipe("int8", 32, "cp")}, widths={"lstm.l0": 96}).save("plan.json")
    plan = Plan.from_json(Plan.load("plan.json").to_json())
    assert (plan.maps["lstm.l0.recurrent"].rank, plan.widths) == (32, {"lstm.l0": 96})
    Result(None, Plan.load(FILES / "plan.json")).report("report.html")
    assert issubclass(FormatError, ValueError)
    with pytest.raises(FormatError):
        leanlstm.load("plan.json")


def test_environment_variables(monkeypatch):
    monkeypatch.setenv("LEANLSTM_ISA", "none such")
    with pytest.raises(ValueError, match="LEANLSTM_ISA"):
        leanlstm.load(FILES / "engine-int4.safetensors")
    monkeypatch.setenv("LEANLSTM_ISA", "portable")
    monkeypatch.setenv("LEANLSTM_CACHE", os.path.abspath("cache"))
    command = [sys.executable, "-m", "leanlstm", "machine", "--widths", "8", "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert found["machine"]["instruction_set"] == "portable"
    assert os.listdir("cache")
    assert_has(found, "machine instruction_sets widths")
    assert_has(found["machine"], "cpu instruction_set threads cores caches levels multiply_adds_per_second")
    assert_has(found["machine"], "seconds_per_unit_step seconds_per_step seconds_per_call")
    assert_has(found["machine"]["levels"][0], "nbytes bytes_per_second")
    assert_has(found["widths"][0], "width seconds good")


def test_a_pytorch_model_is_accelerated(torch):
    from released_models import Forecaster

    model, x = Forecaster().eval(), torch.from_numpy(X)
    fast = leanlstm.accelerate(model, recipe=None, threads=1, include="lstm", exclude=["head"], inplace=False)
    found = leanlstm.inspect(fast)
    assert (len(found.modules), found.fast) == (1, True)
    assert isinstance(found.skipped, dict)
    leanlstm.save(fast, "fast.safetensors")
    loaded = leanlstm.load("fast.safetensors", like=Forecaster(), inplace=True)
    for each in fast, loaded, leanlstm.restore(fast, inplace=False):
        torch.testing.assert_close(each(x), model(x))
    assert Engine(model.lstm).run(X)[0].shape == (4, 2, 6)


def test_a_pytorch_model_is_optimized(torch):
    from released_models import Tagger

    model, samples = Tagger().eval(), list(torch.randint(7, (6, 6, 2)))
    result = leanlstm.optimize(
        model,
        samples,
        call=lambda model, sample: model(sample),
        request=samples[0],
        max_error=10,
        error=lambda reference, output: (reference - output).abs().max(),
        plan=FILES / "plan.json",
        minutes=1,
        seed=1,
    )
    assert isinstance(result, Result)
    assert isinstance(result.notes, list)
    assert result.model(samples[0]).shape == (6, 2, 20)
    result.report("report.html")
    measured = result.plan.measured
    assert_has(measured, MEASURED[""])
    assert_has(measured["lstm_share"], MEASURED["lstm_share"])
    assert_has(measured["trials"][0], MEASURED["trials"])
    for key in "layers", "maps":
        for entry in measured[key].values():
            assert_has(entry, MEASURED[key])

    train, loss = [(each, torch.ones(6, 2, 20)) for each in samples], torch.nn.functional.mse_loss
    options = {"techniques": ["precision", "svd", "cp", "width", "sparsity"], "minutes": 0.02}
    assert str(leanlstm.optimize(model, samples, score=lambda model: 1, max_drop=1, train=train, loss=loss, **options))


def test_training(torch):
    from released_models import Forecaster

    x = torch.from_numpy(X)
    for memory in "full", "compact", "recompute":
        leanlstm.nn.LSTM(5, 8, 2, rank=2, memory=memory, skip=True)(x)[0].sum().backward()
    deep = leanlstm.nn.LSTM(5, 8, rank=2, gate_hidden=4)
    assert_has(deep.state_dict(), "weight_hh_l0_down weight_hh_l0_up gate_weight_l0 gate_bias_l0")
    assert deep.weight_hh_l0.shape == (16, 8)

    train, loss = [(x, x[..., :1])] * 2, torch.nn.functional.mse_loss
    fitted = leanlstm.nn.fit(
        Forecaster(),
        train,
        loss,
        epochs=2,
        score=lambda model: 0,
        clip=None,
        checkpoint=".",
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        schedule=lambda optimizer, steps: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps),
        decompose=True,
        grow_prune=False,
        compress=None,
    )
    assert os.listdir() == ["checkpoint.safetensors"]
    rebuilt = leanlstm.nn.convert(Forecaster(), rank=None, memory="auto", budget=10**6, skip=False)
    rebuilt.load_state_dict(fitted.state_dict())
    torch.testing.assert_close(rebuilt(x), fitted(x))


def test_an_onnx_model(onnx_file):
    samples = [{"x": X * each} for each in (1, 2, 3)]
    assert leanlstm.inspect(onnx_file).modules
    session = leanlstm.accelerate(onnx_file, include="*")
    leanlstm.save(session, "fast.safetensors")
    leanlstm.export_onnx(session, "fast.onnx", sample=samples[0])
    for each in leanlstm.load("fast.safetensors", like=onnx_file), leanlstm.restore(session):
        np.testing.assert_allclose(each.run(None, samples[0])[0], session.run(None, samples[0])[0], atol=1e-5)


def test_an_exported_engine_is_optimized_with_its_state(onnx_file):
    leanlstm.export_onnx(leanlstm.load(FILES / "engine-float32-svd.safetensors"), "engine.onnx")
    onnx = pytest.importorskip("onnx")
    exported = onnx.load("engine.onnx")
    for default in [each for each in exported.graph.initializer if each.name in ("h0", "c0")]:
        exported.graph.initializer.remove(default)  # state= pairs only inputs that must be fed
    onnx.save(exported, "engine.onnx")
    zeros = np.zeros((1, 2, 8), np.float32)
    clips = [[{"x": X * each, "h0": zeros, "c0": zeros}, {"x": X}] for each in (1, 2, 3)]
    session = leanlstm.optimize("engine.onnx", clips, state={"h": "h0", "c": "c0"}, minutes=0.1).model
    assert [each.shape for each in session.run(["y", "h", "c"], clips[0][0])] == [(4, 2, 8), (1, 2, 8), (1, 2, 8)]


def test_commands_keep_their_json(onnx_file, capsys):
    def run(line):
        assert main([*line.split(), "--json"]) in (0, 3)  # 3 if so small a model got no faster
        return json.loads(capsys.readouterr().out)

    np.save("samples.npy", np.stack([X, -X, 2 * X]))
    assert_has(run("inspect model.onnx"), "format modules skipped")
    found = run("optimize model.onnx --samples samples.npy -o fast.safetensors --minutes 0.1 --report report.html")
    assert_has(found, "written speedup error samples notes plan")
    assert_has(found["written"], "report")


def test_a_keras_file():
    pytest.importorskip("h5py")
    with zipfile.ZipFile(FILES.parents[1] / "keras_files" / "saved" / "models.zip") as archive:
        archive.extract("model.keras")
    networks = leanlstm.read_keras("model.keras", subclasses=[])
    assert isinstance(networks.skipped, dict)
    assert Engine(networks["plain"]).network.layers
