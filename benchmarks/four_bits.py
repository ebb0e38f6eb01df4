"""int4 and dynamic precision beside our own int8, and dynamic precision beside the paper's controls.

    python benchmarks/four_bits.py                      speed on the large shapes
    python benchmarks/four_bits.py FOLDER SPEAKER [--plot FILE]

FOLDER holds `workloads.py`, and SPEAKER what speaker.py needs. In the second form only the recurrent maps change.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import islice, repeat
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import peers
import speaker
import torch
from report import heading, joules, microseconds, table
from torch import Tensor, nn

from leanlstm import Engine, Recipe
from leanlstm.calls.observer import Observer
from leanlstm.compress import quantise_map
from leanlstm.core import LinearMap, Network, with_maps
from leanlstm.core.maps.detector import WIDE_STEPS, Detector, share_at_four_bits
from leanlstm.machine.cost_model import BYTES_READ, DYNAMIC_SHARE
from leanlstm.machine.shapes import SHAPES
from leanlstm.search import Clock
from leanlstm.search.detectors import calibrate_detector, with_detector
from leanlstm.search.hosts.pytorch import TorchHost
from leanlstm.search.stages.calibration import grams

LARGE = ("tagger", "decoder-step", "lm-medium", "lm-large")


class Case(NamedTuple):
    model: nn.Module
    samples: list[Tensor]
    request: Tensor
    quality: Callable[[nn.Module], str]


def forced(network: Network, shares: Iterable[float]) -> Network:
    """With a share for each cell."""
    cells = zip(network.cells(), shares, strict=False)
    return with_maps(
        network, {f"{name}.recurrent": with_detector(c.recurrent, Detector(forced=share)) for (name, c), share in cells}
    )


def shapes() -> str:
    rng, rows, gains = np.random.default_rng(0), [], []
    for name in LARGE:
        shape = SHAPES[name]
        network, x = (
            shape.random_network(rng),
            rng.standard_normal((shape.steps, shape.batch, shape.inputs), np.float32),
        )
        engines = {precision: Engine(network, Recipe(precision)) for precision in ("int8", "int4")}
        dynamic = Engine(network, Recipe("dynamic")).network
        engines |= {
            "dynamic": Engine(forced(dynamic, repeat(DYNAMIC_SHARE))),
            "100%": Engine(forced(dynamic, repeat(1))),
        }
        planes = {f"{key}.recurrent": LinearMap(cell.dynamic.planes()[:1]) for key, cell in dynamic.cells()}
        inputs = {f"{key}.input": cell.input for key, cell in engines["int4"].network.cells()}
        engines["int4 inputs"] = Engine(forced(with_maps(dynamic, inputs), repeat(DYNAMIC_SHARE)))
        engines["upper"] = Engine(with_maps(dynamic, planes))
        for label, steps in {name: x, **({"lm-large, one step": x[:1]} if name == "lm-large" else {})}.items():
            times = peers.race({key: partial(engine.run, steps) for key, engine in engines.items()}, rounds=9)
            gains += [times["int8"] / times["int4"]] * (label == name)
            ratios = [f"{times['int8'] / times[key]:.2f}x" for key in ("int4", "dynamic", "int4 inputs")]
            sizes = f"{engines['int4'].nbytes / engines['int8'].nbytes:.0%}"
            rows.append(
                [
                    label,
                    microseconds(times["int8"]),
                    ratios[0],
                    sizes,
                    *ratios[1:],
                    f"{times['100%'] / times['upper'] - 1:.0%}",
                ]
            )
    header = [
        "shape",
        "int8, µs",
        "int4",
        "its bytes",
        f"dynamic, {DYNAMIC_SHARE:.0%} at 4 bits",
        "with int4 input maps",
        "the detector's overhead",
    ]
    return table(header, [*rows, ["geometric mean of the four", "", f"{geometric_mean(gains):.2f}x", *[""] * 4]])


def shares_of(memory: np.ndarray) -> np.ndarray:
    """At 4 bits, for each cell: one with a fixed choice counts no steps."""
    return np.array(list(map(share_at_four_bits, memory)))


def contestants(host: TorchHost, samples: list[Tensor], unseen: np.ndarray) -> dict[str, Network]:
    """The random choice gets, cell by cell, the share that the calibrated choice reaches on the `unseen` input."""
    network, observer = host.parts["lstm"], Observer(host.parts)
    found_grams, _ = grams(host, observer, samples, 60, Clock(10))
    maps: dict[str, dict[str, LinearMap]] = {key: {} for key in ("int8", "int4", "dynamic")}
    for name, cell in network.cells():
        site = f"lstm.{name}.recurrent"
        for precision, own in maps.items():
            own[site] = quantise_map(cell.recurrent, precision, found_grams[site])
        both = maps["dynamic"][site]
        best = calibrate_detector(replace(cell, recurrent=both), observer.longest[site])
        maps["dynamic"][site] = with_detector(both, best.detector)
    found = {key: with_maps(network, own, "lstm") for key, own in maps.items()}

    def shares(each: Network) -> np.ndarray:
        return shares_of(Engine(each).run(unseen)[1].detector)

    asked = wanted = shares(found["dynamic"])
    for _ in range(4):  # so few draws do not give quite the share that is asked for
        asked = np.clip(asked + wanted - shares(forced(found["dynamic"], asked.tolist())), 0, 1)
    return found | {"random": forced(found["dynamic"], asked.tolist())}


def cost(call: Callable[[], object], repeats: int = 100) -> list[str]:
    """CPU microseconds and, where the machine has a counter, millijoules for a call."""
    start = time.process_time(), joules()
    for _ in range(repeats):
        call()
    used = 1e3 * (joules() - start[1]) / repeats
    return [microseconds((time.process_time() - start[0]) / repeats), f"{used:.1f}" if used >= 0 else "-"]


def controls(name: str, case: Case, plot: Path | None) -> list[list[str]]:
    with TorchHost(case.model, include="lstm") as host:
        host.use(host.parts)
        x, unseen = (host.capture(each)["lstm"][0].x for each in (case.request, case.samples[0]))
        networks = contestants(host, case.samples[1:], unseen)
        engines = {key: Engine(network) for key, network in networks.items()}
        times = peers.race({key: partial(engine.run, x) for key, engine in engines.items()})
        expected, rows = Engine(original := host.parts["lstm"]).run(unseen)[0], []
        for key, network in networks.items():
            y, state = engines[key].run(unseen)
            share = float(key == "int4") if state.detector is None else shares_of(state.detector).mean()
            weights = sum(cell.recurrent.multiply_adds for _, cell in network.cells())
            moved = len(x) * weights * (1 if key == "int8" else BYTES_READ["int4"] + (1 - share) / 2)
            host.use({"lstm": network})
            figures = [
                host.evaluate(case.quality),
                f"{peers.relative_error(y, expected):.4f}",
                f"{share:.0%}",
                f"{moved / 1e6:.0f}",
            ]
            rows.append([name, key, *figures, microseconds(times[key]), *cost(partial(engines[key].run, x))])
    if plot is not None:
        draw(Engine(original, Recipe("dynamic")), x, plot)
    return rows


def draw(engine: Engine, x: np.ndarray, path: Path) -> None:
    """The unit of the first layer whose cell value moves the most."""
    from matplotlib.figure import Figure

    states = [None]
    for frame in x:
        states.append(engine.run(frame[None], states[-1])[1])
    cells = np.array([state.c[0, 0] for state in states[1:]])
    unit = cells.std(axis=0).argmax()
    wide = np.diff([0, *(state.detector[0, 0, WIDE_STEPS, unit] for state in states[1:])]) > 0
    figure = Figure((7, 3), layout="constrained")
    axes, steps = figure.subplots(), np.arange(len(x))
    axes.plot(steps, cells[:, unit], color="grey", linewidth=1)
    for label, chosen in {"4 bits": ~wide, "8 bits": wide}.items():
        axes.plot(steps[chosen], cells[chosen, unit], ".", label=f"its tile at {label}")
    axes.set(xlabel="step", ylabel="cell value")
    axes.legend()
    figure.savefig(path, dpi=100, metadata={"Software": None})


def speaker_case(folder: Path) -> Case:
    model, calibration, test = speaker.load(folder)
    with torch.no_grad():
        expected = model(test)
    quality = torch.no_grad()(lambda each: f"cosine {float((each(test) * expected).sum(1).mean()):.4f}")
    return Case(model, list(calibration.split(8)), test[:1], quality)


def workload_case(folder: Path, name: str) -> Case:
    sys.path.insert(0, str(folder))
    workload, model = import_module("workloads").load(name)
    samples = [x for x, _ in islice(workload.batches("valid"), 8)]
    return Case(
        model, samples, workload.request(), lambda each: f"{workload.metric} {workload.score(each, 'test'):.4g}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--plot", type=Path, help="draw a cell value of the speaker encoder, with the precision chosen")
    args = parser.parse_args()
    if len(args.folders) not in (0, 2):
        parser.error("give both folders, or none")

    torch.set_num_threads(1)
    if not args.folders:
        print(heading(1), shapes(), sep="\n\n")
        return
    rows = controls("speaker", speaker_case(args.folders[1]), args.plot)
    for name in ("language", "speech"):
        rows += controls(name, workload_case(args.folders[0], name), None)
    header = ["model", "recurrent maps", "quality", "error", "at 4 bits", "MB read", "µs", "CPU µs", "mJ"]
    print(heading(1), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
