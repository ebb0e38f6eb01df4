"""Runs Python code in a process of its own, for what is per process: memory, forks, affinity and imports."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def run_python(code, *arguments):
    """The code's stdout. It can import the tests' helper modules, and fails the test by raising."""
    path = os.pathsep.join(filter(None, [os.fspath(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout
