"""Runs the Python in the README and in docs/, page by page, and follows their links."""

import re
import zipfile
from pathlib import Path

import numpy as np
import pytest

import leanlstm

torch = pytest.importorskip("torch")

ROOT = Path(__file__).resolve().parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
BLOCKS = {name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL) for name, page in PAGES.items()}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = torch.nn.LSTM(6, 48, batch_first=True), torch.nn.Linear(48, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [name for name, blocks in BLOCKS.items() if blocks])
def test_every_example_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    optimize = leanlstm.optimize
    monkeypatch.setattr(leanlstm, "optimize", lambda *given, **options: optimize(*given, **options | {"minutes": 0.1}))
    names = given_to_all()
    names |= {"onnx.md": given_for_onnx, "keras.md": given_for_keras}.get(page, lambda _: {})(names)
    if page == "export.md":
        pytest.importorskip("onnxruntime")
    before = {*names, "__builtins__"}, set(tmp_path.iterdir())
    for block in BLOCKS[page]:
        exec(compile(block, page, "exec"), names)
    assert (set(names), set(tmp_path.iterdir())) != before


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"^\| `([A-Za-z]+(?:_[a-z]+)?)[(`]", PAGES["api.md"].read_text("utf-8"), re.MULTILINE)
    assert set(listed) == {*leanlstm.__all__, *leanlstm.nn.__all__} - {"__version__"}
