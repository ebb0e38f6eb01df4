"""`leanlstm check`."""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from leanlstm.calls.outputs import Outputs
from leanlstm.cli import measures, samples
from leanlstm.cli.common import MISUSED, OVER_BUDGET, CommandError, Report, add_threads_option, amount
from leanlstm.cli.runners import Runner, open_runner, paired, require_same_shapes
from leanlstm.core.format.container import FormatError
from leanlstm.core.provenance import RELATIVE, SOURCES, Provenance, measure_name
from leanlstm.core.text import columns, escaped
from leanlstm.dispatch.recording import source_of

SUMMARY = "measure an optimised file against its original on new samples, and fail if it is over its budget"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("original", type=Path, metavar="ORIGINAL", help="an ONNX or Keras file, or a saved Model")
    add("fast", type=Path, metavar="FAST", help="the file that was made from it")
    samples.add_options(parser, required=True)
    add("--max-error", type=amount, metavar="E", help="the error allowed (default: what FAST records)")
    add("--error", choices=measures.NAMES, help="as for optimize (default: what FAST records, or else relative)")
    add_threads_option(parser)
    parser.set_defaults(run=run, failure=MISUSED)


def run(args: argparse.Namespace) -> Report:
    from leanlstm.search.wording import error_text

    args.state = None if args.state == [samples.AUTO] else args.state  # FAST has all that state already
    state = samples.state_of(args)
    original, fast = open_runner(args.original, args.threads), open_runner(args.fast, args.threads)
    provenance = _provenance(args, fast)
    measure, budget = _budget(args, provenance)
    same_source = _compare_source(args, provenance)
    original, fast = paired(original, fast, state, {} if provenance is None else provenance.state)
    args.state = list(original.state.items())
    given = samples.read(args, original.probe)

    error, guarded = measures.error_over(measure, _outputs(original, fast, given))
    passed = guarded <= budget
    rows = [[f"{len(given):,} sample(s) here", error_text(error) if error < np.inf else "not finite"]]
    rows += [["share of ids that changed", error_text(guarded)]] if guarded > error else []
    if provenance is not None and provenance.measure == measure:
        rows.append([f"{provenance.samples:,} held back in the search", error_text(provenance.error)])
    table = columns([["", measure_name(measure)], *rows, ["budget", f"{budget:g}"]])
    verdict = f"{args.fast} is {'within' if passed else 'over'} its budget."
    data = {
        "passed": passed,
        "measure": measure,
        "error": error,
        "guarded_error": guarded,
        "max_error": budget,
        "samples": len(given),
        "same_source": same_source,
        "provenance": provenance and asdict(provenance),
    }
    return Report(data, f"{table}\n\n{escaped(verdict)}", 0 if passed else OVER_BUDGET)


def _provenance(args: argparse.Namespace, fast: Runner) -> Provenance | None:
    try:
        return None if fast.record is None else Provenance.of(fast.record)
    except FormatError as error:
        if args.max_error is None:
            raise CommandError(f"{args.fast}: {error}; give the budget with --max-error") from None
        warnings.warn(f"{args.fast}: {error}", stacklevel=1)
        return None


def _budget(args: argparse.Namespace, provenance: Provenance | None) -> tuple[str, float]:
    """The measure, and the most of it that is allowed."""
    known = provenance is not None and provenance.measure in measures.NAMES
    measure = args.error or (provenance.measure if provenance and known else RELATIVE)
    if provenance is not None and provenance.max_drop is not None:
        score = f"a score that could fall by {provenance.max_drop:g}, which check cannot measure"
        if args.max_error is None and provenance.max_error is None:
            raise CommandError(f"the budget of {args.fast} was {score}; give one for the error with --max-error")
        warnings.warn(f"{args.fast} was held to {score}", stacklevel=1)
    if args.max_error is not None:
        return measure, args.max_error
    if provenance is None or provenance.max_error is None:
        raise CommandError(f"{args.fast} records no budget; give one with --max-error, and name ORIGINAL before FAST")
    if provenance.measure != measure:
        problem = f"and not for the {measure_name(measure)}" if known else "which check cannot measure"
        subject = f"the budget of {args.fast} is for the {measure_name(provenance.measure)}"
        raise CommandError(f"{subject}, {problem}; give another with --max-error")
    return measure, provenance.max_error


def _compare_source(args: argparse.Namespace, provenance: Provenance | None) -> bool | None:
    """Whether ORIGINAL is the recorded file. None if no file is recorded."""
    if provenance is None:
        return None
    if provenance.source == "pytorch":
        warnings.warn(f"{args.fast} was made from PyTorch, so {args.original} may not be its original", stacklevel=1)
        return None
    if (found := source_of(args.original).sha256) != provenance.source_sha256:
        recorded = f"{SOURCES.get(provenance.source, 'a file')} with SHA-256 {provenance.source_sha256}"
        problem = f"{args.original} is not the file that {args.fast} was made from"
        warnings.warn(f"{problem}: that was {recorded}, and this has {found}", stacklevel=1)
    return found == provenance.source_sha256


def _outputs(original: Runner, fast: Runner, given: list[Any]) -> Iterator[tuple[Outputs, Outputs]]:
    has_nan = False
    for index, sample in enumerate(given):
        calls = sample if original.state else [sample]
        expected, found = original.run(calls, index), fast.run(calls, index)
        if not index:  # later ones may differ in shape because of the error, as a decoder's would
            require_same_shapes(original, expected[0], fast, found[0])
        references = original.feeder.judged(expected)
        has_nan |= any(each.dtype.kind == "f" and np.isnan(each).any() for each in references.values())
        yield references, fast.feeder.judged(found)
    if has_nan:
        warnings.warn(f"{original.path} itself gives NaN, which counts as no error where both do", stacklevel=1)
