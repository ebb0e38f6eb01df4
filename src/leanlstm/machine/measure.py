"""Measures a `Machine` by timing the kernels that will do the real work. Takes a second or two."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from leanlstm.core import LSTM, PRECISIONS, Affine, Cell, Dense, LinearMap, Network
from leanlstm.core.maps.factors import steps_shape
from leanlstm.machine.cost_model import FLOAT_BYTES
from leanlstm.machine.description import Level, Machine
from leanlstm.machine.system import cache_sizes, cpu_name
from leanlstm.machine.timing import race
from leanlstm.runtime import PackedAffine, PackedNetwork, active_instruction_set, usable_cores

KIB, MIB = 2**10, 2**20
USUAL_CACHES = {"L1": 32 * KIB, "L2": 512 * KIB, "L3": 32 * MIB}  # assumed where the system reports none
MOST_WEIGHTS = 256 * MIB  # the most memory that probing takes; more than one core keeps of any shared cache
SECONDS_PER_RATE = 0.04

# A fixed cost is found by subtraction, which noise could push to zero or below.
LEAST_SHARE = 0.05


def measure(threads: int = 1, *, brief: bool = False) -> Machine:
    caches, seconds = cache_sizes(), SECONDS_PER_RATE / (8 if brief else 1)
    arithmetic = _arithmetic_rates(threads, seconds)
    sizes = {**USUAL_CACHES, **caches}
    private = _private_levels(sizes["L1"], sizes["L2"], threads, seconds)
    shared = _assumed_levels(private[-1], sizes["L3"]) if brief else _shared_levels(private[-1], sizes["L3"], threads)
    per_unit_step, per_step, per_call = _cell_costs(arithmetic["float32"], threads, seconds)
    return Machine(
        cpu=cpu_name(),
        instruction_set=active_instruction_set().name,
        cores=usable_cores(),
        threads=threads,
        caches=caches,
        levels=(*private, *shared),
        multiply_adds_per_second=arithmetic,
        seconds_per_unit_step=per_unit_step,
        seconds_per_step=per_step,
        seconds_per_call=per_call,
    )


def _map(outputs: int, inputs: int, precision: str = "float32") -> LinearMap:
    """Weights whose values do not matter, since no kernel's time depends on them."""
    if precision in ("int8", "int4"):
        steps = np.full(steps_shape(outputs, inputs), 2, np.int8) if precision == "int4" else None
        return LinearMap(
            (Dense(np.full((outputs, inputs), 2, np.int8), np.full(outputs, 0.01, np.float32), steps=steps),)
        )
    return LinearMap.of(np.full((outputs, inputs), 0.01, precision))


def _product(linear_map: LinearMap, rows: int, threads: int) -> Callable[[], object]:
    x = np.ones((rows, linear_map.inputs), np.float32)
    return partial(PackedAffine(Affine(linear_map), threads=threads).run, x)


def _arithmetic_rates(threads: int, seconds: float) -> dict[str, float]:
    rows, outputs, inputs = 96, 1024, 384  # whole tiles on every instruction set
    calls = {precision: _product(_map(outputs, inputs, precision), rows, threads) for precision in PRECISIONS}
    times = race(calls, seconds=2 * seconds * len(calls))
    return {precision: rows * outputs * inputs / took for precision, took in times.items()}


def _private_levels(first: int, second: int, threads: int, seconds: float) -> list[Level]:
    """A product this small is not worth sharing, so one core is timed and counted once for each that is used."""
    cores, outputs = min(threads, usable_cores()), 128
    second = max(second, 4 * first)
    maps = {
        "call": _map(outputs, 1),
        "L1": _map(outputs, first * 2 // 3 // (outputs * FLOAT_BYTES)),
        "L2": _map(outputs, second // 2 // (outputs * FLOAT_BYTES)),
    }
    times = race({name: _product(found, 1, 1) for name, found in maps.items()}, seconds=3 * seconds)
    rates = {name: maps[name].nbytes / _less(times[name], times["call"]) for name in ("L1", "L2")}
    return [Level("L1", first * cores, max(rates.values()) * cores), Level("L2", second * cores, rates["L2"] * cores)]


def _assumed_levels(second: Level, reported: int) -> list[Level]:
    """Each is commonly about half as fast as the one before."""
    share, rate = min(reported, USUAL_CACHES["L3"]) // 2, second.bytes_per_second
    return [*([Level("L3", share, rate / 2)] if share > (second.nbytes or 0) else []), Level("memory", None, rate / 4)]


def _shared_levels(second: Level, reported: int, threads: int) -> list[Level]:
    """Reads ever more weights. The shared cache ends where the rate is nearer to memory's than to its own."""
    inputs, private = 512, second.nbytes or 0
    block = _map(min(max(3 * private, 2 * MIB), MOST_WEIGHTS // 4) // (inputs * FLOAT_BYTES), inputs)
    most = min(max(4 * reported, 4 * block.nbytes), MOST_WEIGHTS) // block.nbytes
    products = [_product(block, 1, threads) for _ in range(most)]

    def rate(count: int) -> float:
        # One size at a time: a cache takes several passes to settle, which taking turns would undo.
        calls = {count: lambda: [product() for product in products[:count]]}
        return count * block.nbytes / race(calls, seconds=SECONDS_PER_RATE * (3 if count == most else 1))[count]

    memory = Level("memory", None, rate(most))
    fastest, count = rate(1), 1
    if not private < block.nbytes <= reported or fastest <= memory.bytes_per_second:
        return [memory]
    halfway = math.sqrt(fastest * memory.bytes_per_second)
    while 2 * count < most and 2 * count * block.nbytes <= reported and rate(2 * count) > halfway:
        count *= 2
    return [Level("L3", count * block.nbytes, fastest), memory]


def _cell_costs(multiply_adds_per_second: float, threads: int, seconds: float) -> tuple[float, float, float]:
    """Seconds per unit and step, per step and per call, on a cell so narrow that its products are a small part."""
    units, steps, rows = 16, 128, 48
    cell = Cell(
        _map(LSTM.gate_count * units, 1),
        _map(LSTM.gate_count * units, units),
        np.zeros(LSTM.gate_count * units, np.float32),
    )
    packed = PackedNetwork(Network(((cell,),)), threads=threads)
    shapes = {"call": (1, 1, 1), "steps": (1 + steps, 1, 1), "rows": (steps, rows, 1)}
    calls = {name: partial(packed.run, np.ones(shape, np.float32)) for name, shape in shapes.items()}
    times = race(calls, seconds=3 * seconds)
    products = (cell.input.multiply_adds + cell.recurrent.multiply_adds) / multiply_adds_per_second
    row_step = _less(times["rows"], times["call"]) / (steps * rows)
    lone_step = _less(times["steps"], times["call"]) / steps
    return _less(row_step, products) / units, _less(lone_step, row_step), _less(times["call"], lone_step)


def _less(whole: float, part: float) -> float:
    return max(whole - part, LEAST_SHARE * whole)
