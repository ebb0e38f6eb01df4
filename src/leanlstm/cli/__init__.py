"""The `leanlstm` command. See docs/command-line.md."""

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Sequence

from leanlstm import __version__
from leanlstm.cli import bench, check, config, demo, inspect, machine, optimize, terminal
from leanlstm.cli.common import FAILED, INTERRUPTED, PIPE_CLOSED, CommandError, Report, UsageError

COMMANDS = {
    "demo": demo,
    "inspect": inspect,
    "optimize": optimize,
    "check": check,
    "bench": bench,
    "machine": machine,
    "config": config,
}


def build_parser() -> argparse.ArgumentParser:
    # An abbreviated option that works today would break when another option is added.
    parser = argparse.ArgumentParser(
        "leanlstm", description="Runs trained LSTMs, GRUs and RNNs fast on a CPU.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"leanlstm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False)
        command.set_defaults(parser=command, failure=FAILED)
        module.configure(command)
        command.add_argument("--json", action="store_true", help="print one JSON object, and nothing else, to stdout")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit code."""
    args = build_parser().parse_args(argv)
    try:
        # stdout is for the result, whatever a library prints meanwhile.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: terminal.say(f"leanlstm: warning: {_bare(message)}")
            report: Report = args.run(args)
        print(terminal.as_json(report.data) if args.json else terminal.as_text(report.text), flush=True)
    except KeyboardInterrupt:
        print("leanlstm: interrupted", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it flushes on exit
        return PIPE_CLOSED
    except UsageError as error:
        args.parser.error(str(error))
    except (CommandError, ValueError, OSError, MemoryError, ImportError) as error:
        terminal.say(f"leanlstm {args.command}: error: {str(error) or 'out of memory'}")
        return (isinstance(error, CommandError) and error.code) or args.failure
    return report.code


def _bare(warning: object) -> str:
    return str(warning).removeprefix("leanlstm: ")
