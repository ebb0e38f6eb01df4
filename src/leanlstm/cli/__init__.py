"""The `leanlstm` command. See docs/command-line.md."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence

from leanlstm import __version__
from leanlstm.cli import bench, demo, machine
from leanlstm.cli.common import CommandError, Report

COMMANDS = {"demo": demo, "bench": bench, "machine": machine}

FAILED = 1  # argparse exits with 2 on a wrong command line
INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def build_parser() -> argparse.ArgumentParser:
    # An abbreviated option that works today would break when another option is added.
    parser = argparse.ArgumentParser("leanlstm", description="Runs trained LSTMs fast on a CPU.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"leanlstm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False)
        module.configure(command)
        command.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, to stdout")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit code."""
    args = build_parser().parse_args(argv)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for the result, whatever a library prints meanwhile
            report: Report = args.run(args)
        print(json.dumps(report.data, indent=2) if args.json else report.text, flush=True)
    except KeyboardInterrupt:
        print("leanlstm: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it flushes on exit
        return PIPE_CLOSED
    except (CommandError, ValueError, OSError, MemoryError) as error:
        print(f"leanlstm {args.command}: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return FAILED
    return 0
