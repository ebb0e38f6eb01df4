import errno
import os
import signal
import stat
import subprocess
import sys

import pytest
from fresh_process import run_python

from leanlstm.core.format.atomic import write_atomically


@pytest.fixture
def old(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_new_file_has_the_usual_permissions(old):
    new = old.with_name("new")
    write_atomically(new, b"new")
    assert new.stat().st_mode == old.stat().st_mode
    assert contents(old.parent) == {"file": b"old", "new": b"new"}


def test_a_replaced_file_keeps_its_permissions_and_the_link_to_it(old):
    old.chmod(0o600)
    link = old.with_name("link")
    link.symlink_to(old)
    write_atomically(link, b"new")
    assert (link.is_symlink(), old.read_bytes(), stat.S_IMODE(old.stat().st_mode)) == (True, b"new", 0o600)


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_leaves_the_old_file_and_no_litter(old, monkeypatch, step, failure):
    def fail(*_):
        raise failure

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(failure)):
        write_atomically(old, b"new")
    assert contents(old.parent) == {"file": b"old"}


def test_a_write_that_runs_out_of_room_half_way_leaves_the_old_file(old):
    code = """
        import resource, sys
        from leanlstm.core.format.atomic import write_atomically
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            write_atomically(sys.argv[1], bytes(100_000))
        except OSError as error:
            print(error.errno, error.filename)
    """
    assert run_python(code, old).strip() == f"{errno.EFBIG} {old}"
    assert contents(old.parent) == {"file": b"old"}


def test_a_missing_folder_is_reported_with_the_callers_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent/file"):
        write_atomically(tmp_path / "absent" / "file", b"new")


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_only_regular_files_are_replaced(tmp_path, make):
    make(tmp_path / "special")
    with pytest.raises(OSError, match="Not a regular file"):
        write_atomically(tmp_path / "special", b"new")
    assert [path.is_file() for path in tmp_path.iterdir()] == [False]


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_kill_during_a_write_leaves_the_old_file(old, step):
    before = old.read_bytes()
    code = f"""
import os, signal, sys
from leanlstm.core.format.atomic import write_atomically
os.{step} = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
write_atomically(sys.argv[1], b"new" * 100_000)
"""
    assert subprocess.run([sys.executable, "-c", code, old], check=False).returncode == -signal.SIGKILL
    assert old.read_bytes() == before
