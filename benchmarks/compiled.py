"""The speaker encoder in int8, as it is and under torch.compile: how much of its gain is kept.

python benchmarks/compiled.py FOLDER
"""

import argparse
from functools import partial
from pathlib import Path

import speaker
import torch
from peers import race
from report import heading, microseconds

import leanlstm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="as for speaker.py")
    torch.set_num_threads(1)
    model, _, windows = speaker.load(parser.parse_args().folder)
    fast = leanlstm.accelerate(model, leanlstm.Recipe("int8"))
    models = {"PyTorch": model, "leanlstm": fast, "compiled": torch.compile(fast)}
    with torch.no_grad():
        torch.testing.assert_close(models["compiled"](windows[:1]), fast(windows[:1]))
        times = race({name: partial(each, windows[:1]) for name, each in models.items()}, rounds=21)
    listed = ", ".join(f"{name} {microseconds(seconds)} µs" for name, seconds in times.items())
    print(heading(1), f"{listed}: it keeps {times['leanlstm'] / times['compiled']:.0%} of its speed.", sep="\n\n")


if __name__ == "__main__":
    main()
