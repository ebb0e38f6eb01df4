"""Predicts what one map costs on a `Machine`, from its shape alone."""

from dataclasses import dataclass

from leanlstm.core import LSTM, Kind
from leanlstm.machine.description import Machine

FLOAT_BYTES = 4
VECTOR = 16  # outputs are padded to whole vectors, which are at most this wide
DYNAMIC_SHARE = 0.65  # of its tiles that dynamic precision is expected to read at 4 bits
# For each weight.
BYTES_READ = {
    "float32": 4,
    "float16": 2,
    "int16": 2,
    "int8": 1,
    "int4": 9 / 16,
    "dynamic": (17 - 8 * DYNAMIC_SHARE) / 16,
}
SPARSE_PACE = 0.8  # of the dense rate, as each block must first be found
FAST_SAVING = 0.3  # of the time of the exact activations


@dataclass(frozen=True)
class Block:
    """The shape of a factor. With `copies`, it is applied to that many rows for each one, as in CP."""

    outputs: int
    inputs: int
    precision: str
    copies: int = 1
    density: float | None = None

    @property
    def weights(self) -> int:
        return max(1, round(self.outputs * self.inputs * (1 if self.density is None else self.density)))

    @property
    def nbytes(self) -> int:
        return max(1, round(self.weights * BYTES_READ[self.precision]))

    @property
    def multiply_adds(self) -> int:
        return self.weights * self.copies


@dataclass(frozen=True)
class Sketch:
    """All that a map's time depends on.

    Args:
        role: "input", "recurrent" or "projection" in a cell; "output" for a map that stands alone.
        table: the entries of its table, if its results are looked up.
        exact: if the blocks are a preview, the outputs of each row that are then computed exactly.
        kind: of the cell that it is in.
        bands: how many of the last blocks are bands, which give further outputs beside the block before them.
    """

    role: str
    blocks: tuple[Block, ...]
    table: int = 0
    exact: int = 0
    kind: Kind = LSTM
    bands: int = 0

    @property
    def nbytes(self) -> int:
        """Those that a call reads again and again."""
        return self.table * self.blocks[-1].outputs * FLOAT_BYTES or sum(block.nbytes for block in self.blocks)

    @property
    def multiply_adds(self) -> int:
        exact = self.exact * self.blocks[0].inputs
        return 0 if self.table else exact + sum(block.multiply_adds for block in self.blocks)

    @property
    def looped(self) -> bool:
        """Whether the weights are read once a step. Other maps take all the steps of a call in one product."""
        return self.role in ("recurrent", "projection")


def predict(machine: Machine, sketch: Sketch, steps: int, batch: int) -> float:
    """Seconds for one call: each product takes the longer of its arithmetic and its reading, and a fixed cost."""
    first, last = sketch.blocks[0], sketch.blocks[-1 - sketch.bands]
    per_byte = machine.seconds_to_read(sketch.nbytes) / sketch.nbytes
    if sketch.table:
        return steps * batch * (last.outputs + first.inputs) * FLOAT_BYTES * per_byte
    passes, rows = (steps, batch) if sketch.looped else (1, steps * batch)
    seconds = machine.seconds_per_step * (len(sketch.blocks) - 1)
    for block in sketch.blocks:
        seconds += max(rows * _arithmetic(machine, block), block.nbytes * per_byte)
        if "float" not in block.precision:  # each input is rounded and each output scaled, through the first cache
            touched = (block.inputs * 2 + block.outputs) * block.copies * FLOAT_BYTES
            seconds += rows * touched / machine.levels[0].bytes_per_second
    if sketch.role == "output":
        outputs = sum(block.outputs for block in sketch.blocks[-1 - sketch.bands :])
        seconds += machine.seconds_to_read(rows * outputs * FLOAT_BYTES) * (2 if sketch.exact or sketch.bands else 1)
    if sketch.exact:
        level = machine.level_for(last.outputs * first.inputs * FLOAT_BYTES)
        seconds += rows * sketch.exact * first.inputs * FLOAT_BYTES / level.bytes_per_second
    return passes * seconds


def saved_by_fast_activations(machine: Machine, gates: int, steps: int, batch: int) -> float:
    """In one call of a cell with so many `gates` in all. A step waits as long for one vector of units as for four."""
    units = max(batch * gates / LSTM.gate_count, 4 * VECTOR)
    return FAST_SAVING * steps * units * machine.seconds_per_unit_step


def reload_seconds(machine: Machine, nbytes: int, model_bytes: int) -> float:
    """What a call adds to fetch `nbytes` of weights, after the rest of a model has pushed them out of a cache."""
    alone = machine.seconds_to_read(nbytes)
    return max(machine.seconds_to_read(model_bytes) * nbytes / model_bytes - alone, 0.0)


def regime(machine: Machine, sketch: Sketch, steps: int, batch: int, model_bytes: int) -> tuple[str, str]:
    """What to cut, "bytes" or "multiply-adds", and the level that the weights are read from."""
    held = sketch.nbytes if sketch.looped and steps > 1 else model_bytes
    reading = machine.seconds_to_read(held) * sketch.nbytes / held
    rows = batch if sketch.looped else steps * batch
    arithmetic = rows * sum(_arithmetic(machine, block) for block in sketch.blocks)
    return "bytes" if reading > arithmetic else "multiply-adds", machine.level_for(held).name


def _arithmetic(machine: Machine, block: Block) -> float:
    padded = block.outputs + -block.outputs % VECTOR
    share = 1 if block.density is None else block.density / SPARSE_PACE
    share *= 2 - DYNAMIC_SHARE if block.precision == "dynamic" else 1
    return share * padded * block.inputs * block.copies / machine.rate_of(block.precision)
