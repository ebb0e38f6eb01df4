"""Runs the examples in the README and in docs/, page by page, checks what they give, and follows their links."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from c_library.voice_detector import RATE, noise, windows, write_wav
from manual import PAGES, ROOT, blocks

import leanlstm
from leanlstm.runtime.libraries import OPERATOR_LIBRARY

torch = pytest.importorskip("torch")

BLOCKS = {name: blocks(name, "python") for name in PAGES}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(6, 48, batch_first=True), torch.nn.Linear(48, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Detector(torch.nn.Module):
    """With the inputs and outputs of Silero's."""

    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(64, 16)

    def forward(self, input, state, sr):
        _, (h, c) = self.lstm(input.reshape(9, 1, 64) * sr / RATE, (state[:1], state[1:]))
        return h.sum(-1).sigmoid(), torch.cat([h, c])


def given_to_all():
    """What the pages take the reader to have."""
    torch.manual_seed(0)
    model, loader = Model().eval(), [(torch.randn(4, 8, 6), torch.randint(3, (4,))) for _ in range(6)]
    samples, x = [x for x, _ in loader], np.ones((5, 2, 6), np.float32)
    leanlstm.save(leanlstm.accelerate(model), "fast.safetensors")
    torch.save(leanlstm.nn.convert(model, rank=4).state_dict(), "fitted.pt")
    return {
        **{"torch": torch, "leanlstm": leanlstm, "Model": Model, "loader": loader, "samples": samples},
        **{"model": model, "trained": model, "fast": leanlstm.accelerate(model), "lstm": model.lstm},
        **{"sample": samples[0], "x": x, "more": x, "frame": x[0, 0]},
        **dict.fromkeys(["loss", "cross_entropy"], torch.nn.functional.cross_entropy),
        "validation_accuracy": lambda model: (model(samples[0]).argmax(-1) == loader[0][1]).float().mean(),
    }


def given_for_onnx(given):
    pytest.importorskip("onnxruntime")
    x, zeros = given["sample"], torch.zeros(1, 4, 48)
    torch.onnx.export(given["model"], (x,), "model.onnx", input_names=["x"], dynamo=False)
    names = {"input_names": ["x", "h", "c"], "output_names": ["y", "hn", "cn"]}
    torch.onnx.export(given["lstm"], (x, (zeros, zeros)), "streaming.onnx", **names, dynamo=False)
    samples = [each.numpy() for each in given["samples"]]
    return {"samples": samples, "recordings": [samples[:3], samples[1:4], samples[3:]]}


def given_for_keras(given):
    h5py = pytest.importorskip("h5py")
    saved = ROOT / "tests" / "keras_files" / "saved"
    with (
        zipfile.ZipFile(saved / "models.zip") as archive,
        zipfile.ZipFile(archive.open("model.keras")) as model,
        zipfile.ZipFile("model.keras", "w") as renamed,
    ):
        for name in model.namelist():
            content = model.read(name)
            renamed.writestr(name, content.replace(b'"plain"', b'"lstm"') if name == "config.json" else content)
    with h5py.File("weights.h5", "w") as file:
        for layer in ("lstm", "lstm_1"):
            for index, shape in enumerate([(2, 8), (2, 8), (8,)]):
                file[f"layers/{layer}/cell/vars/{index}"] = np.ones(shape, np.float32)
    recorded = np.load(saved / "outputs.npz")
    return {"x": recorded["x"].swapaxes(0, 1), "mask": recorded["mask"].T}


def given_for_readme(given):
    pytest.importorskip("onnxruntime")
    write_wav("speech.wav", noise(100_000))
    return {"x": given["sample"], "x_as_numpy": given["sample"].numpy()}


def assert_near(found, expected, tolerance=0.03):
    found, expected = (torch.as_tensor(each).detach() for each in (found, expected))
    assert found.shape == expected.shape
    assert (found - expected).norm() <= tolerance * expected.norm()


def check_readme(names, expected):
    for found in names["y"], names["fast"](names["x"]), names["lean"](names["x"]):
        assert_near(found, expected)
    assert np.load("calls.npz")["input"].shape == (195, 576)


def check_result(names, expected):
    assert_near(names["result"].model(names["sample"]), expected, 0.3)  # a score lets the outputs move
    assert names["result"].plan.measured["trials"]


def check_engine(names, _):
    whole = names["lstm"](torch.ones(2, 10, 6))[0].transpose(0, 1)
    assert_near(names["state"].h[0], whole[-1])
    assert_near(names["y"], whole[0, 0])


def check_export(names, expected):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(OPERATOR_LIBRARY))
    assert_near(
        onnxruntime.InferenceSession("fast.onnx", options).run(None, {"x": names["sample"].numpy()})[0], expected
    )


def check_onnx(names, expected):
    for found in names["outputs"], names["session"].run(None, {"x": names["samples"][0]}):
        assert_near(found[0], expected)
    assert names["result"].plan.measured["held_back"]["error"] <= 0.02


def check_keras(names, _):
    assert_near(names["y"], np.load(ROOT / "tests/keras_files/saved/outputs.npz")["plain masked y"])
    assert [each.layers[0][0].reverse for each in names["networks"].values()] == [False, True]


def check_file_format(names, _):
    assert_near(
        leanlstm.load("lstm-only.safetensors").run(names["x"])[0], names["lstm"](torch.ones(2, 5, 6))[0].transpose(0, 1)
    )


def check_training(names, _):
    assert names["layer"].weight_hh_l0_down.shape == (32, 256)
    torch.testing.assert_close(names["model"].state_dict(), torch.load("fitted.pt"))
    assert leanlstm.inspect(names["fast"]).fast


def given_for_streams(given):
    frames = np.ones((63, 1, 1, 6), np.float32)
    return {"denoiser": given["model"], "recording": given["sample"][:1], "frame": frames[0], "frames": frames}


def check_streams(names, _):
    assert_near(names["ys"][5], names["y"], 0)
    assert_near(names["resumed"](names["frame"]), names["model"](torch.ones(1, 2, 6)), 1e-5)


GIVEN = {"README.md": given_for_readme, "onnx.md": given_for_onnx, "keras.md": given_for_keras}
GIVEN["streams.md"] = given_for_streams
CHECKS = {
    **dict.fromkeys(["budgets.md", "optimize.md", "plans.md"], check_result),
    **dict.fromkeys(["c.md", "export.md"], check_export),
    **dict.fromkeys(["model.md", "your-own-model.md"], lambda names, expected: assert_near(names["y"], expected)),
    "pytorch.md": lambda names, expected: assert_near(names["fast"](names["sample"]), expected),
    "capture.md": lambda names, expected: assert_near(names["whole"](names["sample"]), expected),
    "cells.md": lambda names, _: assert_near(names["y"], names["module"](torch.ones(2, 500, 6))),
    "streams.md": check_streams,
    "README.md": check_readme,
    "engine.md": check_engine,
    "file-format.md": check_file_format,
    "onnx.md": check_onnx,
    "keras.md": check_keras,
    "training.md": check_training,
}


@pytest.fixture
def in_a_hurry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    optimize = leanlstm.optimize
    monkeypatch.setattr(leanlstm, "optimize", lambda *given, **options: optimize(*given, **options | {"minutes": 0.04}))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [name for name, found in BLOCKS.items() if found])
def test_every_example_in_python_gives_the_right_result(page, in_a_hurry):
    if page in ("export.md", "c.md", "model.md"):
        pytest.importorskip("onnxruntime")
    names = given_to_all()
    expected = names["model"](names["sample"])
    names |= GIVEN.get(page, lambda _: {})(names)
    for block in BLOCKS[page]:
        exec(compile(block, page, "exec"), names)
    CHECKS[page](names, expected)


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_readme_takes_a_voice_detector_to_c(in_a_hurry):
    pytest.importorskip("onnxruntime")
    original, names = Detector().eval(), {"input_names": ["input", "state", "sr"], "output_names": ["output", "stateN"]}
    torch.onnx.export(
        original,
        (torch.ones(1, 576), state := torch.zeros(2, 1, 16), torch.tensor(RATE)),
        "silero_vad.onnx",
        **names,
        dynamo=False,
    )
    write_wav("speech.wav", audio := noise(100_000))
    Path("examples").symlink_to(ROOT / "examples")
    exec(next(block for block in BLOCKS["README.md"] if "wave" in block), {})
    script = blocks("README.md", "sh")[1]
    script = f'leanlstm() {{ "{sys.executable}" -m leanlstm "$@"; }}\n' + script.replace(
        " -o vad", " --minutes 0.1 -o vad"
    )
    printed = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, check=True).stdout.splitlines()
    frames = windows(audio)
    for line, frame in zip(printed[-len(frames) :], frames, strict=True):
        chance, state = original(torch.from_numpy(frame), state, torch.tensor(RATE))
        assert float(line.split()[1]) == pytest.approx(chance.item(), abs=0.05)


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"^\| `([A-Za-z]+(?:_[a-z]+)?)[(`]", PAGES["api.md"].read_text("utf-8"), re.MULTILINE)
    assert set(listed) == {*leanlstm.__all__, *leanlstm.nn.__all__} - {"__version__"}
