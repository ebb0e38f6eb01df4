"""`leanlstm bench MODEL`."""

import argparse
import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from leanlstm.api import Engine, Model
from leanlstm.calls.feeds import Feeder, Feeds
from leanlstm.calls.sessions import ModelSession, Runnable
from leanlstm.calls.tapping import alone, tapped
from leanlstm.cli import models, samples
from leanlstm.cli.common import CommandError, Report
from leanlstm.compress import rewrite_part
from leanlstm.core import PRECISIONS, Network, Part, Recipe
from leanlstm.core.text import columns, escaped
from leanlstm.machine import changing, laps, race
from leanlstm.runtime import PackedNetwork

SECONDS, ROUNDS = 2.0, 9
COMPARED_SAMPLES = 16
COMPARING_SECONDS, CLIP_SECONDS = 2.0, 0.5  # of the first contestant's time: for all samples, and for one clip
STEPS = 100  # of the made-up sequence for a layer that has no graph around it
ORIGINAL, THEIR_INT8, SAVED, READER, LSTMS_ALONE = "onnxruntime", "onnxruntime-int8", "saved", "reader", "alone"
TITLES = {ORIGINAL: "ONNX Runtime", THEIR_INT8: "ONNX Runtime, int8"}
Contestants = Callable[[list[Feeds]], dict[str, Runnable]]
"""For the calls of one clip. The others are held against the first."""


def run(args: argparse.Namespace) -> Report:
    kind = models.kind_of(args.model)
    if kind == "onnx":
        return _time_onnx(args)
    if kind == "keras":
        if not args.samples or isinstance(model := models.whole_keras(args.model, args.threads), str):
            return _time_networks(args, *models.open_keras(args.model), saved=False)
        forms = {
            key: Model(model, recipe=Recipe(key), threads=args.threads) for key in _in_each_precision(model.graph.parts)
        }
        return _time_sessions(args, ModelSession(model), lambda _: {key: ModelSession(m) for key, m in forms.items()})
    found = Model(args.model, threads=args.threads) if kind == "nam" else models.open_saved(args.model, args.threads)
    if isinstance(found, dict):
        networks = {name: part for name, part in found.items() if isinstance(part, Network)}
        return _time_networks(args, networks, {}, saved=True)
    session = ModelSession(found) if isinstance(found, Model) else found
    models.require_lstm(args.model, session.packed, session.skipped)
    return _time_sessions(args, session, lambda _: {SAVED: session})


def _time_onnx(args: argparse.Namespace) -> Report:
    from leanlstm.formats.onnx.placement import best_session
    from leanlstm.formats.onnx.quantised import quantised_session
    from leanlstm.formats.onnx.survey import survey

    found = survey(args.model)
    models.require_lstm(args.model, found.targets, found.skipped)
    nodes = found.session(found.networks, args.threads)

    def contestants(clip: list[Feeds]) -> dict[str, Runnable]:
        best = best_session(found, nodes, clip[:1], rounds=True)
        sessions: dict[str, Runnable] = {ORIGINAL: found.session({}, args.threads)}
        try:
            (theirs := quantised_session(found.original, args.threads)).call(clip[0])
            sessions[THEIR_INT8] = theirs
        except ValueError as error:
            warnings.warn(f"ONNX Runtime's int8 is left out: {error}", stacklevel=1)
        forms = _in_each_precision(best.parts)
        return sessions | {key: found.session(parts, args.threads, best.placement) for key, parts in forms.items()}

    return _time_sessions(args, nodes, contestants)


def _in_each_precision(parts: Mapping[str, Part]) -> dict[str, dict[str, Any]]:
    forms: dict[str, dict[str, Any]] = {"float32": dict(parts)}
    for precision in PRECISIONS[1:]:
        try:
            forms[precision] = {name: rewrite_part(each, Recipe(precision), name) for name, each in parts.items()}
        except ValueError as error:  # a weight beyond the range of float16
            warnings.warn(f"{precision} is left out: {error}", stacklevel=1)
    return forms


def _time_sessions(args: argparse.Namespace, reader: Runnable, contestants: Contestants) -> Report:
    """`reader` has the recurrent layers in the engine, and is otherwise as the first contestant."""
    from leanlstm.cli.samples.made_up import made_up_feeds
    from leanlstm.search.errors import error_between
    from leanlstm.search.wording import SMALL_SHARE

    feeder = Feeder(reader, samples.state_of(args))
    if args.samples is None:
        whole = [[made_up_feeds(reader)]]
    else:
        given = samples.read(args, reader)
        whole = [feeder.calls(sample) for sample in given[:: math.ceil(len(given) / COMPARED_SAMPLES)]]
    sessions = contestants(whole[0])
    ours, first = sessions.get("int8") or sessions[SAVED], next(iter(sessions))
    clips = _affordable(feeder, sessions[first], whole)
    outputs = {key: [feeder.judged(feeder.run(each, clip)) for clip in clips] for key, each in sessions.items()}
    errors = {key: error_between(outputs[first], found) for key, found in outputs.items()} if first != SAVED else {}

    with tapped(reader) as seen:
        feeder.run(reader, clips[0])
    calls = {
        key: changing(partial(feeder.run, each, clips[0]), clips[0][0].values())
        for key, each in (sessions | {READER: reader}).items()
    }
    calls[LSTMS_ALONE] = alone(reader, seen, PackedNetwork)
    found = laps(calls, seconds=SECONDS, rounds=ROUNDS, warm=True)
    gains = {key: found.gain(key, first) for key in calls}
    seconds = {key: found.median(first) / gain.ratio for key, gain in gains.items()}
    # ONNX Runtime's own nodes cannot be timed apart from their graph, but the rest of the graph is the same in ours.
    rest = min(seconds.pop(READER) - seconds.pop(LSTMS_ALONE), seconds[first])
    wider = bool(ours.engine or ours.region_slots)
    rest = rest if wider else min(rest, *seconds.values())  # no contestant can then be faster than that rest
    share, reliable = 1 - max(rest, 0.0) / seconds[first], all(gain.reliable for gain in gains.values())

    fed = samples.shapes_of(clips[0][0])
    notes = [f"Timed on {f'a clip of {len(clips[0])} call(s)' if feeder.state else 'one call'} with {fed}."]
    if any(len(clip) < len(given) for clip, given in zip(clips, whole, strict=False)):
        notes.append(f"To save time, clips were cut to their first {max(map(len, clips))} call(s).")
    if not reliable:
        notes.append("The timing is unreliable, since it varied much or could not be repeated often.")
    if args.samples is None:
        notes.append("These feeds are made up, so sizes and errors may be unlike yours; give --samples for real ones.")
    if errors:
        base = TITLES.get(first, first)
        notes.append(f"The error is relative L2 against {base} over {len(clips)} sample(s), without calibration.")
    else:
        notes.append("The file does not hold the original; to compare, run bench on its ONNX file.")
    limit = " That is a small share, which limits what faster layers can gain." if share < SMALL_SHARE else ""
    if wider:
        limit = f" The engine runs {'the whole graph' if ours.engine else 'more of the graph'}, in each precision."
    owner = "original" if errors else "model"
    notes.append(f"The recurrent layers take about {math.ceil(100 * share)}% of the {owner}'s time.{limit}")
    notes += [escaped(f"Left as it is: {name}, which {reason}.") for name, reason in ours.skipped.items()]
    data = {
        "threads": args.threads,
        "made_up": args.samples is None,
        "feeds": {name: list(array.shape) for name, array in clips[0][0].items()},
        "seconds": seconds,
        "reliable": reliable,
        "errors": errors,
        "lstm_share": share,
        "skipped": ours.skipped,
    }
    return Report(data, "\n".join([_table(f"{args.threads} thread(s)", seconds, errors), "", *notes]))


def _affordable(feeder: Feeder, session: Runnable, clips: list[list[Feeds]]) -> list[list[Feeds]]:
    """As many of the clips, and as much of each, as can be run in a few seconds."""
    kept: list[list[Feeds]] = []
    feeder.run(session, clips[0][:1])  # the first call of a session is slower
    spent = 0.0
    for clip in clips:
        start = perf_counter()
        feeder.run(session, clip[:1])
        call = perf_counter() - start
        kept.append(clip[: math.ceil(CLIP_SECONDS / call)])
        if (spent := spent + call * len(kept[-1])) > COMPARING_SECONDS:
            break
    return kept


def _time_networks(
    args: argparse.Namespace, networks: Mapping[str, Network], skipped: dict[str, str], *, saved: bool
) -> Report:
    from leanlstm.search.errors import error_between

    models.require_lstm(args.model, networks, skipped)
    if args.samples or args.state:
        raise CommandError(f"--samples and --state need a whole model, and {args.model} gives only its layers")
    results: dict[str, dict[str, Any]] = {}
    for name, network in networks.items():
        forms = {SAVED: {name: network}} if saved else _in_each_precision({name: network})
        engines = {key: Engine(form[name], threads=args.threads) for key, form in forms.items()}
        x = np.random.default_rng(0).standard_normal((STEPS, 1, network.inputs), np.float32)
        seconds = race({key: partial(each.run, x) for key, each in engines.items()}, seconds=SECONDS / len(networks))
        outputs = {key: [{name: each.run(x)[0]}] for key, each in engines.items()}
        errors = {} if saved else {key: error_between(outputs["float32"], found) for key, found in outputs.items()}
        results[name] = {"seconds": seconds, "errors": errors}
    tables = [_table(escaped(name) or "(model)", **result) for name, result in results.items()]
    notes = [f"Each layer runs alone in an Engine, with {args.threads} thread(s), on {STEPS} made-up steps at batch 1."]
    notes += [] if saved else ["The error is against float32; on real inputs it may be far smaller or larger."]
    notes += [escaped(f"Left out: {name}: {reason}") for name, reason in skipped.items()]
    data = {"threads": args.threads, "made_up": True, "networks": results, "skipped": skipped}
    return Report(data, "\n\n".join([*tables, "\n".join(notes)]))


def _table(title: str, seconds: dict[str, float], errors: dict[str, float]) -> str:
    """The first contestant is what the others are held against."""
    from leanlstm.search.wording import error_text

    rows, base = [[title, "microseconds", "speed", "error"]], next(iter(seconds.values()))
    for key, took in seconds.items():
        name = TITLES.get(key, f"leanlstm, {key}")
        rows.append([name, f"{took * 1e6:,.1f}", f"{base / took:.2f}x", error_text(errors.get(key))])
    return columns(row if errors else row[:2] for row in rows)
