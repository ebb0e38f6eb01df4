"""The same model gives the same file, in any process, so that checksums and build caches see no change."""

from pathlib import Path

from fresh_process import run_python

PROGRAM = """
import hashlib, pathlib, random, sys
import numpy, torch, leanlstm.nn
sys.path.insert(0, sys.argv[2])
from graph_cases import tagger
from leanlstm.formats.onnx.session import Placement
from leanlstm.formats.onnx.survey import survey
from test_onnx_regions import recogniser
from leanlstm.formats.onnx.regions import Cutter

def sessions():
    whole, cut = survey(tagger()), survey(recogniser())
    regions = tuple(Cutter(cut.with_operators(cut.targets), cut.networks).regions())
    for found, placement in [(whole, Placement()), (whole, Placement(whole=True)), (cut, Placement(regions=regions))]:
        yield found.session(found.networks, 1, placement)

def train(path):
    path.unlink()
    random.seed(0), numpy.random.seed(0)  # a checkpoint holds their states
    model, batches = torch.nn.Sequential(leanlstm.nn.LSTM(4, 8)), [(torch.ones(3, 2, 4), torch.ones(3, 2, 8))] * 2
    leanlstm.nn.fit(model, batches, lambda y, target: (y[0] - target).square().mean(), epochs=1, checkpoint=path)

def writers():
    torch.manual_seed(0)
    module = leanlstm.accelerate(torch.nn.LSTM(8, 32).eval(), leanlstm.Recipe("int8"))
    for each in (module, leanlstm.Engine(module), leanlstm.Model(tagger()), *sessions()):
        yield lambda path: leanlstm.save(each, path)
        if each is not module:
            yield lambda path: leanlstm.export_onnx(each, path, operator=True)
        if each is not module and not isinstance(each, leanlstm.Model):
            yield lambda path: leanlstm.export_onnx(each, path)
    yield leanlstm.Plan({"a": leanlstm.Recipe("int8"), "b": leanlstm.Recipe(rank=4)}, widths={"l0": 8}).save
    yield train

path = pathlib.Path(sys.argv[1])
for _ in range(2):
    for write in writers():
        write(path)
        print(hashlib.sha256(path.read_bytes()).hexdigest()[:12], end=" ")
    print()
"""


def test_each_kind_of_file_has_the_same_bytes_every_time(tmp_path, monkeypatch):
    rounds = []
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        rounds += run_python(PROGRAM, tmp_path / "file", Path(__file__).parents[1] / "onnx_files").splitlines()
    assert len(rounds) == 4
    assert [each.split() for each in rounds[1:]] == [rounds[0].split()] * 3
