"""`leanlstm inspect`."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from leanlstm import api
from leanlstm.calls.feeds import Feeder
from leanlstm.calls.sessions import ModelSession
from leanlstm.cli import models, samples
from leanlstm.cli.common import NOTHING_DONE, CommandError, Report
from leanlstm.inspection.layers import inspect_parts

SUMMARY = "list the layers of a model that can be converted and, given samples, what could be gained"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX, Keras or saved leanlstm file")
    samples.add_options(parser, required=False)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> Report:
    kind, size = models.kind_of(args.model), args.model.stat().st_size
    if kind == "onnx":
        found = api.inspect(args.model, _sample(args, args.model))
    elif kind == "keras":
        networks, skipped = models.open_keras(args.model)
        whole = models.whole_keras(args.model)
        note = f"{whole}." if isinstance(whole, str) else "The whole model can run in the engine."
        sample = _sample(args, whole)
        verdict = None if sample is None else api.inspect(whole, sample).verdict
        found = replace(inspect_parts(networks, skipped, size, converted=False), notes=(note,), verdict=verdict)
    elif kind == "nam":
        found = api.inspect(model := api.Model(args.model), _sample(args, model))
    elif isinstance(saved := models.open_saved(args.model, threads=1), dict):
        _sample(args, f"{args.model} holds only layers")
        found = api.inspect(args.model)
    else:
        found = api.inspect(saved, _sample(args, saved))
    data: dict[str, Any] = {"format": kind, "modules": list(map(asdict, found.modules)), "skipped": found.skipped}
    data["provenance"] = found.provenance and asdict(found.provenance)
    if (verdict := found.verdict) is not None:
        data["verdict"] = asdict(verdict)
    return Report(data, str(found), 0 if found.modules else NOTHING_DONE)


def _sample(args: argparse.Namespace, model: Any) -> Any:
    """The first call of the samples, if there are any. A `model` that is text says why it cannot be run."""
    if args.samples is None:
        return None
    if isinstance(model, str):
        raise CommandError(f"--samples needs a whole model, and {model}")
    if isinstance(model, Path):
        from leanlstm.formats.onnx.survey import survey

        model = (found := survey(model)).session(found.networks, 1)
    session = ModelSession(model) if isinstance(model, api.Model) else model
    return Feeder(session, samples.state_of(args)).calls(samples.read(args, session)[0])[0]
