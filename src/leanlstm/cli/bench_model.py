"""`leanlstm bench MODEL`."""

import argparse
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from leanlstm.api import Engine
from leanlstm.cli import models, samples
from leanlstm.cli.common import CommandError, Report
from leanlstm.cli.terminal import escaped
from leanlstm.compress import rewrite_part
from leanlstm.core import PRECISIONS, Network, Recipe
from leanlstm.core.arrays import Array
from leanlstm.core.text import columns
from leanlstm.machine import race

if TYPE_CHECKING:
    from leanlstm.adapters.onnx import Session

SECONDS = 2.0
COMPARED_SAMPLES = 16
STEPS = 100  # of the made-up sequence for an LSTM that has no graph around it
ORIGINAL, SAVED, LSTMS_ALONE = "onnxruntime", "saved", "alone"


def run(args: argparse.Namespace) -> Report:
    kind = models.kind_of(args.model)
    if kind == "onnx":
        return _time_sessions(args, _sessions(args))
    if kind == "keras":
        return _time_networks(args, *models.open_keras(args.model), saved=False)
    if isinstance(found := models.open_saved(args.model, args.threads), dict):
        networks = {name: part for name, part in found.items() if isinstance(part, Network)}
        return _time_networks(args, networks, {}, saved=True)
    models.require_lstm(args.model, found.ports, found.skipped)
    return _time_sessions(args, {SAVED: found})


def _sessions(args: argparse.Namespace) -> dict[str, "Session"]:
    from leanlstm.adapters.onnx import Session
    from leanlstm.adapters.onnx.survey import survey

    found = survey(args.model)
    models.require_lstm(args.model, found.targets, found.skipped)
    forms = _in_each_precision(found.networks)
    ours = {precision: found.session(networks, args.threads) for precision, networks in forms.items()}
    return {ORIGINAL: Session(found.model, threads=args.threads), **ours}


def _in_each_precision(networks: Mapping[str, Network]) -> dict[str, dict[str, Network]]:
    forms = {"float32": dict(networks)}
    for precision in PRECISIONS[1:]:
        try:
            forms[precision] = {name: rewrite_part(each, Recipe(precision), name) for name, each in networks.items()}
        except ValueError as error:  # a weight beyond the range of float16
            warnings.warn(f"{precision} is left out: {error}", stacklevel=1)
    return forms


def _time_sessions(args: argparse.Namespace, sessions: dict[str, "Session"]) -> Report:
    from leanlstm.adapters.onnx.feeds import Feeder
    from leanlstm.cli.samples.made_up import made_up_feeds
    from leanlstm.cli.samples.probe import lstm_calls
    from leanlstm.search.wording import SMALL_SHARE

    ours = sessions.get("float32") or sessions[SAVED]
    feeder = Feeder(ours, samples.state_of(args))
    if args.samples is None:
        clips = [[made_up_feeds(ours)]]
    else:
        given = samples.read(args, ours)
        clips = [feeder.calls(sample) for sample in given[:: math.ceil(len(given) / COMPARED_SAMPLES)]]
    outputs = {key: [feeder.judged(feeder.run(each, clip)) for clip in clips] for key, each in sessions.items()}

    seen = lstm_calls(ours, partial(feeder.run, ours, clips[0]))
    calls: dict[str, Callable[[], object]] = {
        key: partial(feeder.run, each, clips[0]) for key, each in sessions.items()
    }
    calls[LSTMS_ALONE] = lambda: [engine.run(x, lengths=lengths) for engine, x, lengths in seen]
    seconds = race(calls, seconds=SECONDS, summary=min)  # the share is a difference, which doubles any noise
    # ONNX Runtime's own nodes cannot be timed apart from their graph, but the rest of the graph is the same in ours.
    rest = seconds[SAVED if SAVED in sessions else "float32"] - seconds.pop(LSTMS_ALONE)
    share = min(max(1 - rest / next(iter(seconds.values())), 0.0), 1.0)

    errors = {key: _error(outputs[ORIGINAL], found) for key, found in outputs.items()} if ORIGINAL in outputs else {}
    fed = samples.shapes_of(clips[0][0])
    notes = [f"Timed on {f'a clip of {len(clips[0])} call(s)' if feeder.state else 'one call'} with {fed}."]
    if args.samples is None:
        notes.append("These feeds are made up, so sizes and errors may be unlike yours; give --samples for real ones.")
    if errors:
        notes.append(f"The error is relative L2 against ONNX Runtime over {len(clips)} sample(s), without calibration.")
    else:
        notes.append("The file does not hold the original; to compare, run bench on its ONNX file.")
    limit = " That is a small share, which limits what faster LSTMs can gain." if share < SMALL_SHARE else ""
    notes.append(f"The LSTMs take about {share:.0%} of the {'original' if errors else 'model'}'s time.{limit}")
    notes += [escaped(f"Left as it is: {name}, which {reason}.") for name, reason in ours.skipped.items()]
    data = {
        "threads": args.threads,
        "made_up": args.samples is None,
        "feeds": {name: list(array.shape) for name, array in clips[0][0].items()},
        "seconds": seconds,
        "errors": errors,
        "lstm_share": share,
        "skipped": ours.skipped,
    }
    return Report(data, "\n".join([_table(f"{args.threads} thread(s)", seconds, errors), "", *notes]))


def _time_networks(
    args: argparse.Namespace, networks: Mapping[str, Network], skipped: dict[str, str], *, saved: bool
) -> Report:
    models.require_lstm(args.model, networks, skipped)
    if args.samples or args.state:
        raise CommandError(f"--samples and --state need a whole ONNX graph, and {args.model} gives only its LSTMs")
    results: dict[str, dict[str, Any]] = {}
    for name, network in networks.items():
        forms = {SAVED: {name: network}} if saved else _in_each_precision({name: network})
        engines = {key: Engine(form[name], threads=args.threads) for key, form in forms.items()}
        x = np.random.default_rng(0).standard_normal((STEPS, 1, network.inputs), np.float32)
        seconds = race({key: partial(each.run, x) for key, each in engines.items()}, seconds=SECONDS / len(networks))
        outputs = {key: [[each.run(x)[0]]] for key, each in engines.items()}
        errors = {} if saved else {key: _error(outputs["float32"], found) for key, found in outputs.items()}
        results[name] = {"seconds": seconds, "errors": errors}
    tables = [_table(escaped(name) or "(model)", **result) for name, result in results.items()]
    notes = [f"Each LSTM runs alone in an Engine, with {args.threads} thread(s), on {STEPS} made-up steps at batch 1."]
    notes += [] if saved else ["The error is against float32; on real inputs it may be far smaller or larger."]
    notes += [escaped(f"Left out: {name}: {reason}") for name, reason in skipped.items()]
    data = {"threads": args.threads, "made_up": True, "networks": results, "skipped": skipped}
    return Report(data, "\n\n".join([*tables, "\n".join(notes)]))


def _error(references: Iterable[list[Array]], outputs: Iterable[list[Array]]) -> float:
    """Relative L2 over all samples together, at the worst output, as `optimize` measures it."""
    errors = []
    for pair in zip(zip(*references, strict=True), zip(*outputs, strict=True), strict=True):
        reference, output = (np.concatenate(each, axis=None, dtype=np.float64) for each in pair)
        if reference.shape != output.shape:
            return math.inf
        finite = np.isfinite(reference)  # masked logits are -inf
        errors.append(np.linalg.norm(output[finite] - reference[finite]) / (np.linalg.norm(reference[finite]) or 1))
    return float(np.max(errors)) if errors else math.nan


def _table(title: str, seconds: dict[str, float], errors: dict[str, float]) -> str:
    """The first contestant is what the others are held against."""
    from leanlstm.search.wording import error_text

    rows, base = [[title, "microseconds", "speed", "error"]], next(iter(seconds.values()))
    for key, took in seconds.items():
        name = "ONNX Runtime" if key == ORIGINAL else f"leanlstm, {key}"
        rows.append([name, f"{took * 1e6:,.1f}", f"{base / took:.2f}x", error_text(errors.get(key))])
    return columns(row if errors else row[:2] for row in rows)
