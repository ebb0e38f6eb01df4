"""`leanlstm config`."""

import argparse
import shlex
import sys

from leanlstm.cli.common import Report, UsageError
from leanlstm.runtime.libraries import FOLDER, HEADERS, OPERATOR_LIBRARY

SUMMARY = "print the flags for building a C or C++ program, or the path of the operator library for ONNX Runtime"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cflags", action="store_true", help="the compiler's flags")
    parser.add_argument("--libs", action="store_true", help="the linker's flags")
    parser.add_argument("--operator-library", action="store_true", help="the file to register with ONNX Runtime")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> Report:
    rpath = [] if sys.platform == "win32" else [f"-Wl,-rpath,{FOLDER}"]
    flags = {"cflags": [f"-I{HEADERS}"], "libs": [f"-L{FOLDER}", "-lleanlstm", *rpath]}
    lines = {name: shlex.join(words) for name, words in flags.items()} | {"operator_library": str(OPERATOR_LIBRARY)}
    asked = {name: line for name, line in lines.items() if getattr(args, name)}
    if args.operator_library and len(asked) > 1:
        raise UsageError("--operator-library gives a path and not flags, so ask for it alone")
    if asked:
        return Report(asked, " ".join(asked.values()))
    return Report(lines, "\n".join(f"--{name.replace('_', '-')}: {line}" for name, line in lines.items()))
