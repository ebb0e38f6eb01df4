"""`leanlstm demo`."""

import argparse
import json
import textwrap
from functools import partial

import leanlstm
from leanlstm.cli import character_model
from leanlstm.cli.character_model import LAYERS, UNITS
from leanlstm.cli.common import Report
from leanlstm.core.text import columns
from leanlstm.machine import race

SUMMARY = "optimise a small character model of Shakespeare, and compare it with the original"

SAMPLES, STEPS = 96, 128
MINUTES = 0.25
PROMPT, GENERATED = "ROMEO:\n", 200
INTRODUCTION = (
    f"The model is an embedding, {LAYERS} LSTM layers of {UNITS} units and a linear layer.\n"
    "It starts in leanlstm's engine, in float32, so the gain below comes on top of the engine's own."
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> Report:
    model = character_model.trained_model()
    text = character_model.windows(character_model.encode(character_model.held_out_text()), STEPS)
    samples, unseen = list(text[:SAMPLES, None]), text[SAMPLES:]
    result = leanlstm.optimize(model, samples, minutes=MINUTES)

    models = {"before": model, "after": result.model}
    seconds = race({when: partial(found, samples[0]) for when, found in models.items()}, seconds=1.0)
    losses = {when: character_model.next_character_loss(found, unseen) for when, found in models.items()}
    written = {when: character_model.generate(found, PROMPT, GENERATED) for when, found in models.items()}

    speedup = seconds["before"] / seconds["after"]
    comparison = [
        ["", *models],
        [f"microseconds for {STEPS} characters", *(f"{took * 1e6:,.0f}" for took in seconds.values())],
        [f"loss on {unseen.size:,} unseen characters (nats)", *(f"{loss:.4f}" for loss in losses.values())],
    ]
    sections = [
        INTRODUCTION,
        "result = leanlstm.optimize(model, samples)",
        str(result).rstrip(),
        f"Checked afresh, on one thread: {speedup:.1f}x as fast.",
        columns(comparison),
        *(f"Written {when}:\n{textwrap.indent(sample.rstrip(), '    ')}" for when, sample in written.items()),
    ]
    data = {when: {"seconds": seconds[when], "loss": losses[when], "text": written[when]} for when in models}
    return Report({**data, "speedup": speedup, "plan": json.loads(result.plan.to_json())}, "\n\n".join(sections))
