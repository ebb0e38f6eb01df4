"""`leanlstm config`."""

import argparse
import shlex
import subprocess
import sys

from leanlstm.cli.common import Report, UsageError
from leanlstm.runtime.libraries import FOLDER, HEADERS, IMPORT_LIBRARY, OPERATOR_LIBRARY

SUMMARY = "print the flags for building a C or C++ program, or the path of the operator library for ONNX Runtime"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cflags", action="store_true", help="the compiler's flags")
    parser.add_argument("--libs", action="store_true", help="the linker's flags")
    parser.add_argument("--operator-library", action="store_true", help="the file to register with ONNX Runtime")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> Report:
    if sys.platform == "win32":  # every compiler and shell there takes a library's path, slashes and double quotes
        joined, libs = subprocess.list2cmdline, [IMPORT_LIBRARY.as_posix()]
    else:
        joined, libs = shlex.join, [f"-L{FOLDER}", "-lleanlstm", f"-Wl,-rpath,{FOLDER}"]
    flags = {"cflags": [f"-I{HEADERS.as_posix()}"], "libs": libs}
    lines = {name: joined(words) for name, words in flags.items()} | {"operator_library": str(OPERATOR_LIBRARY)}
    asked = {name: line for name, line in lines.items() if getattr(args, name)}
    if args.operator_library and len(asked) > 1:
        raise UsageError("--operator-library gives a path and not flags, so ask for it alone")
    if asked:
        return Report(asked, " ".join(asked.values()))
    return Report(lines, "\n".join(f"--{name.replace('_', '-')}: {line}" for name, line in lines.items()))
