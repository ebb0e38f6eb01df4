"""`leanlstm optimize`."""

import argparse
import json
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from leanlstm import api
from leanlstm.calls.sessions import ModelSession, Runnable
from leanlstm.cli import measures, models, samples
from leanlstm.cli.common import (
    INTERRUPTED,
    NOTHING_DONE,
    CommandError,
    Report,
    UsageError,
    add_threads_option,
    amount,
    whole_number,
)
from leanlstm.cli.outputs import check_outputs
from leanlstm.core import Plan
from leanlstm.core.provenance import RELATIVE
from leanlstm.dispatch import recording
from leanlstm.formats.file_kinds import ONLY_AS_MODELS
from leanlstm.search.wording import INTERRUPTION

if TYPE_CHECKING:
    from leanlstm.search import Result
    from leanlstm.search.hosts.protocol import Host

SUMMARY = "make an ONNX or Keras model as fast on this CPU as its accuracy allows, and save it"

STANDARD_ONNX = (
    "The figures are those of standard ONNX in ONNX Runtime, where only low rank gains anything. "
    "For the speed of leanlstm's engine, add --operator, or give -o a name that ends in .safetensors."
)
WITH_OPERATOR = "To run it, register with ONNX Runtime the library that `leanlstm config --operator-library` names."


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX or Keras file")
    samples.add_options(parser, required=True)
    add("--train", type=Path, metavar="FILE", help="more inputs, as for --samples, to fine-tune on. Needs PyTorch")
    add("-o", "--output", type=Path, required=True, metavar="OUT", help="a .safetensors file, or a standard .onnx one")
    add("--standalone", action="store_true", help="write a Model, which loads without ONNX Runtime, and not a session")
    add("--operator", action="store_true", help="write an .onnx file that keeps its speed through the operator library")
    add("--max-error", type=amount, default=0.02, metavar="E", help="the error allowed (default: 0.02)")
    add(
        "--error",
        choices=measures.NAMES,
        default=RELATIVE,
        help="relative L2 (the default); or, for outputs that are mostly near zero, the rms or max of the differences",
    )
    add("--minutes", type=_minutes, default=2, metavar="M", help="the most time to take (default: 2)")
    way = parser.add_mutually_exclusive_group().add_argument
    way(
        "--techniques",
        type=_techniques,
        action="extend",
        metavar="A,B",
        help="of precision, svd, cp, width, depth, sparsity, activations",
    )
    way("--plan", type=Path, metavar="FILE", help="fit and check this plan in place of a search")
    add("--save-plan", type=Path, metavar="FILE", help="write the plan as JSON")
    add("--report", type=Path, metavar="FILE.html", help="write a page with the plan and the candidates tried")
    add("--include", action="append", metavar="PATTERN", help="convert only these nodes. May be repeated")
    add("--exclude", action="append", metavar="PATTERN", help="leave these nodes as they are. May be repeated")
    seed = whole_number(0, 2**32 - 1)
    add("--seed", type=seed, default=0, metavar="N", help="decides which samples are held back (default: 0)")
    add_threads_option(parser)
    parser.set_defaults(run=run)


def _minutes(text: str) -> float:
    if not (minutes := amount(text)):
        raise argparse.ArgumentTypeError("must be above 0")
    return minutes


def _techniques(text: str) -> list[str]:
    from leanlstm.search.job import TECHNIQUES

    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in TECHNIQUES]:
        raise argparse.ArgumentTypeError(f"there is no {unknown[0]!r}; choose among {', '.join(TECHNIQUES)}")
    return names


def run(args: argparse.Namespace) -> Report:
    streams, args.state = (True, None) if args.state == [samples.AUTO] else (False, args.state)
    start, state = perf_counter(), samples.state_of(args)
    if (kind := models.kind_of(args.model)) == "leanlstm":
        raise CommandError(
            f"{args.model} is a safetensors file, and optimize starts from the original ONNX or Keras file"
        )
    inputs = [("the model", args.model), *(("the samples", path) for path in samples.files_of(args.samples))]
    inputs += [("the training data", path) for path in (samples.files_of(args.train, "--train") if args.train else ())]
    outputs = {"--output": args.output, "--save-plan": args.save_plan, "--report": args.report}
    check_outputs(outputs, inputs + ([("the file of --plan", args.plan)] if args.plan else []))
    exported = args.output.suffix.lower() == ".onnx"
    standard = exported and not args.operator
    if args.operator and not exported:
        raise UsageError("--operator writes ONNX, so -o needs a name that ends in .onnx")
    args.standalone |= (as_a_model := kind in ONLY_AS_MODELS or streams)
    if args.standalone and (exported or args.include or args.exclude):
        subject = (
            "--state auto gives" if streams else "a Keras file gives" if kind == "keras" else "--standalone writes"
        )
        raise CommandError(f"{subject} the whole model as .safetensors, without --include or --exclude")
    plan = None if args.plan is None else Plan.load(args.plan)
    from leanlstm.dispatch.searching import graph_training

    training = graph_training(args.train, plan=plan)
    if as_a_model or (args.standalone and training):
        from leanlstm.search.hosts.model import ModelHost

        model = api.Model(args.model, threads=args.threads)
        args.state = args.state or list(model.state.items())
        given, train = _read(args, ModelSession(model))
        if streams:
            args.state, model = None, api.Model(args.model, state="auto", threads=args.threads)
        host: Host = ModelHost(model, state=state, source=args.model, training=training)
    else:
        given, train = _onnx_samples(args)
        host = _onnx_host(args, state, training, standard=standard)
    source = recording.source_of(args.model)
    result = _search(args, host, given, train, plan, start, standard=standard)
    recording.record(result, source, args.error, state)
    # A Model is worth having even in float32, since it needs no framework.
    faster, interrupted = args.standalone or bool(result.model.packed), INTERRUPTION in result.notes
    try:
        written = _write(args, result, faster=faster, exported=exported)
    except KeyboardInterrupt:  # the search is not lost for a moment's writing; a second one still ends it
        written, interrupted = _write(args, result, faster=faster, exported=exported), True

    lines = [f"Wrote the {what} to {path}." for what, path in written.items()]
    if not faster:
        lines.append(f"Nothing faster kept to the budget, so {args.output} was not written.")
    advice = [STANDARD_ONNX] if standard else [WITH_OPERATOR] if args.operator and faster else []
    request = result.plan.measured["request"]
    data = {
        "written": {what: str(path) for what, path in written.items()},
        "speedup": request["seconds_before"] / request["seconds_after"],
        "reliable": request["reliable"],
        "error": result.plan.measured["held_back"]["error"],
        "samples": len(given),
        "notes": result.notes + advice,
        "plan": json.loads(result.plan.to_json()),
    }
    text = "\n".join([str(result), "", *lines, *advice])
    return Report(data, text, INTERRUPTED if interrupted else 0 if faster else NOTHING_DONE)


def _onnx_host(args: argparse.Namespace, state: dict[str, str] | None, training: Any, *, standard: bool) -> "Host":
    """With `standard`, candidates are checked and timed as the very graph that would be exported."""
    from leanlstm.search.hosts.onnx import OnnxHost

    options = {name: getattr(args, name) for name in ("include", "exclude", "threads", "operator")}
    return OnnxHost(
        args.model,
        state=state,
        standard=standard,
        only_whole=args.standalone,
        timed=args.plan is None,
        training=training,
        **options,
    )


def _search(
    args: argparse.Namespace,
    host: "Host",
    given: list[Any],
    train: Any,
    plan: Plan | None,
    start: float,
    *,
    standard: bool,
) -> "Result":
    from leanlstm import search

    options = {name: getattr(args, name) for name in ("max_error", "minutes", "techniques", "seed", "threads")}
    job = search.Job(
        samples=given,
        train=train,
        error=measures.measure_of(args.error, host.arrays),
        plan=plan,
        standard_onnx=standard,
        **options,
    )
    return search.optimize(host, job, search.Clock(job.minutes, start))


def _write(args: argparse.Namespace, result: "Result", *, faster: bool, exported: bool) -> dict[str, Path]:
    """The model comes last: if it cannot be written, the plan gives it again without a search."""
    written: dict[str, Path] = {}
    if args.report is not None:
        result.report(written.setdefault("report", args.report))
    if faster and args.save_plan is not None:
        result.plan.save(written.setdefault("plan", args.save_plan))
    if faster:
        model = api.Model(result, state=samples.state_of(args)) if args.standalone else result.model
        (partial(api.export_onnx, operator=args.operator) if exported else api.save)(
            model, written.setdefault("model", args.output)
        )
    return written


def _read(args: argparse.Namespace, session: Runnable) -> tuple[list[Any], list[Any] | None]:
    """The samples, and any batches to train on."""
    return samples.read(args, session), args.train and samples.read(args, session, train=True)


def _onnx_samples(args: argparse.Namespace) -> tuple[list[Any], list[Any] | None]:
    """The session that reading needs is gone again before the search makes its own."""
    from leanlstm.formats.onnx.survey import survey
    from leanlstm.formats.onnx.whole import require_whole

    found = survey(args.model, args.include, args.exclude)
    models.require_lstm(args.model, found.targets | dict.fromkeys(found.spelled_out), found.skipped)
    if args.standalone:
        require_whole(found)
    return _read(args, found.session(found.networks, args.threads))
