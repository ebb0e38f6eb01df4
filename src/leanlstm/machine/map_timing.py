"""Times one map in the real kernels, with made-up weights of its shape."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from leanlstm.core import (
    LSTM,
    Affine,
    Banded,
    Cell,
    Dense,
    Diagonal,
    Dynamic,
    Factor,
    LinearMap,
    Network,
    Preview,
    Sparse,
)
from leanlstm.core.arrays import Array
from leanlstm.core.maps.blocks import grid_shape, per_weight
from leanlstm.core.maps.detector import Detector
from leanlstm.core.maps.factors import steps_shape
from leanlstm.machine.cost_model import DYNAMIC_SHARE, Block, Sketch
from leanlstm.machine.description import Machine
from leanlstm.machine.timing import race
from leanlstm.runtime import PackedAffine, PackedNetwork

MOST_ROWS = 256  # a longer call is timed in part and scaled up
LEAST_STEPS = 8  # but with steps enough that the weights are read from where they settle
MOST_FLOOR = 0.9  # of the quickest call; a map's time is found by subtraction, which noise could push below zero


def time_maps(machine: Machine, sketches: list[Sketch], steps: int, batch: int, seconds: float) -> dict[Sketch, float]:
    """Seconds for one call of each form of one map. A cell's map runs in a cell whose others are next to nothing."""
    rng = np.random.default_rng(0)
    rows = min(batch, MOST_ROWS * 4)
    length = min(steps, max(LEAST_STEPS, MOST_ROWS // rows))
    role, first, last = sketches[0].role, sketches[0].blocks[0], sketches[0].blocks[-1]
    kind = sketches[0].kind
    gates = kind.gate_count * first.inputs if role == "projection" else last.outputs * last.copies
    least = Sketch("output", (Block(1, 1, "float32"),))
    if role in ("input", "projection"):
        least = Sketch("input", (Block(gates, 1, "float32"),), kind=kind)
    calls = {sketch: _call(sketch, length, rows, machine.threads, rng) for sketch in [*sketches, least]}
    times = race(calls, seconds=seconds, summary=min)  # races are compared with each other, and drift between them
    floor = times[least]
    if role == "recurrent":  # no cell runs without one, so the rest of a cell cannot be timed
        units = gates / LSTM.gate_count  # of the LSTM that the machine was measured on, with as many activations
        floor += length * (machine.seconds_per_step + rows * units * machine.seconds_per_unit_step)
    floor = min(floor, MOST_FLOOR * min(times[sketch] for sketch in sketches))
    return {sketch: (times[sketch] - floor) * steps * batch / (length * rows) for sketch in sketches}


def _factor(block: Block, gates: int, rng: np.random.Generator) -> Dense:
    shape, scales, steps = (block.outputs, block.inputs), None, None
    values = rng.integers(-4, 4, shape, np.int8) * np.int8(2)
    if block.precision.startswith("float"):
        values = (values * np.float32(block.inputs**-0.5 / 16)).astype(block.precision)
    else:
        scales = np.full(block.outputs, 1e-2, np.float32)
        values = values.astype(np.int16) if block.precision == "int16" else values
    if block.precision == "dynamic":
        base = _factor(replace(block, precision="int4"), gates, rng)
        residual = Dense(values, scales, steps=np.ones(steps_shape(*shape), np.int8))
        return Dynamic.of_planes(base, residual, Detector(forced=DYNAMIC_SHARE))
    if block.precision == "int4":
        steps = np.full(steps_shape(block.outputs, block.inputs), 2 if block.density is None else 1, np.int8)
    if block.density is None:
        return Dense(values, scales, block.copies if block.copies > 1 else 0, steps)
    kept = per_weight(rng.random(grid_shape(shape, gates)) < block.density, shape, gates)
    return Sparse(values * kept, scales, steps=steps, gates=gates)


def _banded(bands: tuple[Block, ...], rng: np.random.Generator) -> Banded:
    ranks = np.repeat(np.array([each.inputs for each in bands], np.int32), [each.outputs for each in bands])
    rng.shuffle(ranks)
    whole = _factor(replace(bands[-1], outputs=len(ranks)), 0, rng)
    return Banded(whole.values * (np.arange(whole.inputs) < ranks[:, None]), whole.scales, ranks=ranks)


def _call(sketch: Sketch, steps: int, batch: int, threads: int, rng: np.random.Generator) -> Callable[[], object]:
    def noise(*shape: int) -> Array:
        return (rng.random(shape, np.float32) - 0.5) * shape[-1] ** -0.5

    def narrow(outputs: int, inputs: int) -> LinearMap:
        return LinearMap((Dense(noise(1, inputs)), Dense(noise(outputs, 1))))

    def cell_of(input: LinearMap, recurrent: LinearMap, projection: LinearMap | None = None) -> Cell:
        own_bias = noise(input.outputs // gates) if sketch.kind.has_recurrent_bias else None
        return Cell(input, recurrent, noise(input.outputs), projection, kind=sketch.kind, recurrent_bias=own_bias)

    gates = sketch.kind.gate_count
    factors: list[Factor] = []
    chain, bands = (sketch.blocks[:1], sketch.blocks[1:]) if sketch.bands else (sketch.blocks, ())
    for block in chain:
        if block.copies > 1:
            factors.append(Diagonal(noise(block.copies, block.inputs)))
        puts_out_gates = block is sketch.blocks[-1] and sketch.role in ("input", "recurrent")
        factors.append(_factor(block, gates * puts_out_gates, rng))
    factors += [_banded(bands, rng)] if bands else []
    timed = LinearMap(tuple(factors), noise(sketch.table, factors[0].inputs) if sketch.table else None)
    outputs, inputs = timed.outputs, timed.inputs
    x = noise(steps, batch, inputs) if timed.table is None else rng.choice(timed.table, (steps, batch))

    if sketch.role == "output":
        affine = Affine(timed)
        if sketch.exact:
            affine = Affine(LinearMap.of(noise(outputs, inputs)), None, Preview(timed, sketch.exact))
        return partial(PackedAffine(affine, threads=threads).run, x)
    if sketch.role == "input":
        cell = cell_of(timed, narrow(outputs, outputs // gates))
    elif sketch.role == "recurrent":
        projection = None if outputs == gates * inputs else narrow(inputs, outputs // gates)
        cell = cell_of(LinearMap.of(noise(outputs, 1)), timed, projection)
    else:
        cell = cell_of(LinearMap.of(noise(gates * inputs, 1)), narrow(gates * inputs, outputs), timed)
    if sketch.role != "input":
        x = noise(steps, batch, 1)
    return partial(PackedNetwork(Network(((cell,),)), threads=threads).run, x)
