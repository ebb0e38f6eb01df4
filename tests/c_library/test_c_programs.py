"""C programs, built with the flags that `leanlstm config` prints."""

import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from nam_files import nam_file
from voice_detector import chances, detector, noise, write_wav

import leanlstm
from leanlstm.cli import main
from leanlstm.runtime.libraries import EXTENSION, FOLDER, HEADERS, OPERATOR_LIBRARY

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
on_linux = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc and binutils")


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def built(source, folder, *options):
    flags = shlex.split(output_of(sys.executable, "-m", "leanlstm", "config", "--cflags", "--libs"))
    output_of("cc", "-Wall", "-Wextra", "-Werror", *options, source, *flags, "-o", folder / source.stem)
    return folder / source.stem


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    leanlstm.save(detector(), path := tmp_path_factory.mktemp("c") / "detector.safetensors")
    return path


@pytest.fixture(scope="module")
def example(saved):
    return built(HERE.parents[1] / "examples" / "stream_wav.c", saved.parent, "-std=c99", "-pedantic")


def test_the_example_gives_the_bits_that_python_does(example, saved, tmp_path, isa):
    write_wav(tmp_path / "noise.wav", noise())
    found = np.loadtxt(output_of(example, saved, tmp_path / "noise.wav").splitlines(), np.float32)[:, 1]
    np.testing.assert_array_equal(found, chances(leanlstm.load(saved), noise()))
    assert len(set(found)) == 10


def test_the_example_names_what_is_wrong(example, saved, tmp_path):
    write_wav(wav := tmp_path / "fast.wav", noise(), 44100)
    for files, message in {
        (saved, wav): "at 16 kHz",
        (wav, wav): "not a safetensors",
        (saved, saved): "no WAV",
    }.items():
        done = subprocess.run([example, *files], capture_output=True, text=True, check=False)
        assert (done.returncode, done.stdout) == (1, "")
        assert message in done.stderr


@on_linux
def test_a_stream_allocates_and_locks_only_in_its_first_call(saved, tmp_path):
    program = built(HERE / "counted_calls.c", tmp_path, "-pthread", "-Wl,--no-as-needed", "-ldl")
    first, later, on_another_thread = map(int, output_of(program, saved).split())
    assert first > later == on_another_thread == 0


@on_linux
def test_no_block_up_to_the_stated_one_allocates_or_locks(tmp_path):
    leanlstm.save(leanlstm.Model(nam_file(tmp_path / "amp.nam", layers=2)), tmp_path / "amp")
    program = built(HERE / "random_blocks.c", tmp_path, "-pthread", "-Wl,--no-as-needed", "-ldl")
    before, later = map(int, output_of(program, tmp_path / "amp").split())
    assert before > later == 0


@on_linux
def test_the_libraries_export_only_their_own_names_and_need_only_the_runtimes():
    def exported(path):
        return [line.split()[-1] for line in output_of("nm", "-D", "--defined-only", path).splitlines()]

    def needed(path):
        return {
            line.split()[-1].partition(".")[0]
            for line in output_of("objdump", "-p", path).splitlines()
            if "NEEDED" in line
        }

    library = FOLDER / "libleanlstm.so"
    assert exported(OPERATOR_LIBRARY) == ["RegisterCustomOps"]
    assert all(re.match("leanlstm_|_Z(N|NK|TVN)8leanlstm", name) for name in exported(library))
    others = {name for name in needed(library) | needed(OPERATOR_LIBRARY) if not name.startswith("ld-")}
    assert others <= {"libc", "libm", "libstdc++", "libgcc_s", "libpthread"}
    assert "libleanlstm" in needed(EXTENSION)


def test_config_prints_one_line_for_each_question(capsys):
    for option, line in {"--cflags": f"-I{HEADERS.as_posix()}", "--operator-library": str(OPERATOR_LIBRARY)}.items():
        assert main(["config", option]) == 0
        assert capsys.readouterr().out == f"{line}\n"
    assert (HEADERS / "leanlstm.h").is_file()
    with pytest.raises(SystemExit):
        main(["config", "--libs", "--operator-library"])
