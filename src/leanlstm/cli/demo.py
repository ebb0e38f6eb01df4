"""`leanlstm demo`."""

import argparse
import json
import textwrap
from functools import partial

import leanlstm
from leanlstm.cli.common import CommandError, Report, has_torch
from leanlstm.core.text import columns
from leanlstm.machine import race

SUMMARY = "optimise a small character model of Shakespeare, and compare it with the original"

SAMPLES, STEPS = 96, 128
MINUTES = 0.25
PROMPT, GENERATED = "ROMEO:\n", 200


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> Report:
    if not has_torch():
        raise CommandError("the demo optimises a PyTorch model, but PyTorch is not installed: pip install torch")
    import torch

    from leanlstm.cli import character_model

    torch.set_num_threads(1)  # as leanlstm's default, so that the comparison is one core against one
    model = character_model.trained_model()
    text = character_model.windows(character_model.encode(character_model.held_out_text()), STEPS)
    samples, unseen = list(text[:SAMPLES].split(1)), text[SAMPLES:]
    result = leanlstm.optimize(model, samples, minutes=MINUTES)

    models = {"before": model, "after": result.model}
    with torch.no_grad():
        seconds = race({when: partial(found, samples[0]) for when, found in models.items()}, seconds=1.0)
        losses = {when: float(character_model.next_character_loss(found, unseen)) for when, found in models.items()}
    written = {when: character_model.generate(found, PROMPT, GENERATED) for when, found in models.items()}

    speedup = seconds["before"] / seconds["after"]
    comparison = [
        ["", *models],
        [f"microseconds for {STEPS} characters", *(f"{took * 1e6:,.0f}" for took in seconds.values())],
        [f"loss on {unseen.numel():,} unseen characters (nats)", *(f"{loss:.4f}" for loss in losses.values())],
    ]
    sections = [
        f"{model}",
        "result = leanlstm.optimize(model, samples)",
        str(result).rstrip(),
        f"Checked afresh, on one thread: {speedup:.1f}x as fast.",
        columns(comparison),
        *(f"Written {when}:\n{textwrap.indent(sample.rstrip(), '    ')}" for when, sample in written.items()),
    ]
    data = {when: {"seconds": seconds[when], "loss": losses[when], "text": written[when]} for when in models}
    return Report({**data, "speedup": speedup, "plan": json.loads(result.plan.to_json())}, "\n\n".join(sections))
