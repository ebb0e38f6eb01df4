import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from fresh_process import run_python

from leanlstm.cli import bench, character_model, demo, main
from leanlstm.core import PRECISIONS
from leanlstm.machine import Machine, measure
from leanlstm.runtime import instruction_sets

WITHOUT_TORCH = """
    import sys
    sys.modules["torch"] = None
    from leanlstm.cli import bench, demo, main
    bench.SECONDS_PER_SHAPE = 0.01
    demo.SAMPLES, demo.MINUTES = 12, 0.05
    print(main(sys.argv[1:]))
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(bench, "SECONDS_PER_SHAPE", 0.01)
    monkeypatch.setattr(measure, "SECONDS_PER_RATE", 0.002)
    monkeypatch.setattr(measure, "MOST_WEIGHTS", 32 << 20)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def output_of(capsys):
    def run(*arguments):
        assert main(arguments) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return run


def test_machine_says_which_instruction_sets_run_on_this_hardware(output_of):
    data = output_of("machine", "--json")
    assert Machine.from_json(json.dumps(data["machine"])).threads == 1
    assert data["instruction_sets"]["portable"] == "hardware"
    assert data["instruction_sets"].get("portable16") == ("emulated" if "portable16" in instruction_sets() else None)
    lacking = {name for name, found in instruction_sets().items() if not found.supported}
    assert {name for name, status in data["instruction_sets"].items() if status == "built"} == lacking
    text = output_of("machine")
    assert all(word in text for word in (data["machine"]["cpu"], "memory", "int8", "(in use)", *instruction_sets()))


def test_bench_times_named_and_given_shapes_beside_pytorch(output_of):
    shapes = output_of("bench", "--shape", "vad-step", "--shape", "3,8,2,5,4,bidirectional", "--json")["shapes"]
    assert list(shapes) == ["vad-step", "3,8,2,5,4,bidirectional"]
    assert list(shapes["3,8,2,5,4,bidirectional"]["shape"].values()) == [3, 8, 2, 5, 4, True]
    assert all(list(result["seconds"]) == [*PRECISIONS, "torch"] for result in shapes.values())
    assert all(word in output_of("bench", "--shape", "amp", "--threads", "2") for word in ("amp", "PyTorch", "2 thr"))


def test_bench_works_without_torch():
    *lines, code = run_python(WITHOUT_TORCH, "bench", "--shape", "amp").splitlines()
    assert code == "0"
    assert ["shape", *PRECISIONS] in [line.split() for line in lines]


def test_the_demo_needs_no_torch():
    *_, code = lines = run_python(WITHOUT_TORCH, "demo").splitlines()
    assert code == "0"
    assert "Written after:" in lines


def test_the_demos_model_is_trained_and_small():
    text = character_model.windows(character_model.encode(character_model.held_out_text()[:4000]), 200)
    assert character_model.next_character_loss(character_model.trained_model(), text) < 1.9  # chance is 4.2
    assert sum(path.stat().st_size for path in character_model.DATA.iterdir()) < 1_000_000


def test_the_demo_keeps_the_held_out_loss(monkeypatch, capsys):
    monkeypatch.setattr(demo, "SAMPLES", 24)
    report = demo.run(None)
    data = json.loads(json.dumps(report.data))
    assert data["after"]["loss"] == pytest.approx(data["before"]["loss"], abs=0.01)
    assert data["after"]["text"].startswith(demo.PROMPT)
    assert "lstm.l1.recurrent" in json.dumps(data["plan"])
    assert all(word in report.text for word in ("l1.recurrent", "Written before", "Written after"))
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["fly"], "invalid choice"),
        (["bench", "--shape", "huge"], "neither one of amp"),
        (["bench", "--shape", "1,2,3"], "INPUTS,HIDDEN"),
        (["bench", "--shape", "1,0,1,1,1"], "at least 1"),
        (["machine", "--threads", "0"], "whole number"),
        (["machine", "--js"], "unrecognized"),
    ],
)
def test_a_wrong_command_line_exits_with_2(capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    printed = capsys.readouterr()
    assert (stop.value.code, printed.out) == (2, "")
    assert message in printed.err


@pytest.mark.parametrize(
    ("isa_name", "shape", "message"), [("mmx", "amp", "LEANLSTM_ISA is 'mmx'"), ("", "9,9999999,9,9,9", "of memory")]
)
def test_a_failure_exits_with_1_and_one_line(capsys, monkeypatch, isa_name, shape, message):
    monkeypatch.setenv("LEANLSTM_ISA", isa_name)
    assert main(["bench", "--shape", shape, "--json"]) == 1
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


def test_an_interruption_exits_with_130(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(bench, "race", interrupt)
    assert main(["bench", "--shape", "amp"]) == 130


def test_the_package_runs_as_a_module_and_knows_its_version():
    done = subprocess.run([sys.executable, "-m", "leanlstm", "--version"], capture_output=True, text=True, check=True)
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert done.stdout.split() == ["leanlstm", project["version"]]


def test_machine_profiles_widths_and_plots_them(output_of, tmp_path):
    pytest.importorskip("matplotlib")
    profile = output_of("machine", "--widths", "32", "--plot", str(tmp_path / "widths.png"), "--json")["widths"]
    assert [each["width"] for each in profile] == list(range(4, 33, 4))
    assert profile[-1]["good"]
    assert (tmp_path / "widths.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_that_cannot_be_drawn_is_refused_with_the_reason(capsys, monkeypatch, tmp_path):
    assert main(["machine", "--plot", str(tmp_path / "widths.txt")]) == 1
    assert "ends in .png" in capsys.readouterr().err
    assert main(["machine", "--plot", str(tmp_path / "absent" / "widths.png")]) == 1
    assert "does not exist" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["machine", "--plot", str(tmp_path / "widths.png")]) == 1
    assert "pip install matplotlib" in capsys.readouterr().err
