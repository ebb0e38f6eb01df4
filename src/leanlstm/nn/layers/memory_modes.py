"""What a layer keeps for its backward pass: the `memory`, `budget` and `skip` of the trainable layers."""

import math
import warnings
from collections.abc import Sequence
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from leanlstm.nn.backends.operators import CellTensors, Steps
from leanlstm.nn.layers.fused_spans import in_fused_spans
from leanlstm.nn.layers.skipping import Skipper
from leanlstm.nn.layers.spans import recomputed, run_spans
from leanlstm.nn.layers.stacks import Stack
from leanlstm.runtime.training import tape_bytes

MEMORIES = ("full", "compact", "recompute", "auto")
SKIP_TOLERANCE = 0.1
SPAN_ROWS = 1024  # each span packs the weights again, which in a shorter one takes a noticeable share of the time
SPAN_VALUES = 1 << 19  # rows times units; in fewer, Python does
LEAST_SPANS = 12  # unless the sequence is short: one span's tape is then about a third of a float per unit and step
WEIGHTS_PER_VALUE = 10  # a span's tape need not be smaller than half the weights, whose gradients each span adds to
FACTORED_ROWS = 256  # in a span of so many, what factors save outweighs Python, which alone can apply them there
OPERATOR_VALUES = 11  # that PyTorch's operators keep per unit and step


class MemoryMode:
    """It belongs to one layer, as skipping learns from that layer's batches."""

    def __init__(self, memory: str = "full", budget: int | None = None, skip: bool | float = False) -> None:
        if memory not in MEMORIES:
            raise ValueError(f"memory must be one of {', '.join(map(repr, MEMORIES))}, not {memory!r}")
        if (memory == "auto") != (budget is not None):
            raise ValueError('memory="auto" and budget=, the bytes that a call may keep, each need the other')
        whole = isinstance(budget, Integral) or (isinstance(budget, float) and budget.is_integer())
        if budget is not None and (isinstance(budget, bool) or not whole or budget < 1):
            raise ValueError(f"budget must be a positive whole number of bytes, not {budget!r}")
        if not isinstance(skip, bool) and not (isinstance(skip, Real) and 0 < skip < 1):
            raise ValueError(f"skip must be True, False or a tolerance between 0 and 1, not {skip!r}")
        self.memory, self.budget = memory, None if budget is None else int(budget)
        self.skipper = Skipper(SKIP_TOLERANCE if skip is True else float(skip)) if skip else None
        self._warned = False

    def __str__(self) -> str:
        """The arguments that differ from the defaults, each after a comma."""
        memory = None if self.memory == "full" else self.memory
        given = {"memory": memory, "budget": self.budget, "skip": self.skipper and self.skipper.tolerance}
        return "".join(f", {name}={value!r}" for name, value in given.items() if value is not None)

    @property
    def is_plain(self) -> bool:
        return self.memory == "full" and self.skipper is None

    def choose(self, cells: Sequence[CellTensors], call: "Call", obstacle: str | None) -> str:
        """The setting for this call. `obstacle` is what keeps it from our kernels."""
        if self.memory == "compact" and obstacle is not None:
            self.warn_once(f'memory="compact" needs our kernels, which lack {obstacle}; "recompute" does not')
        if self.budget is None:
            return self.memory
        settings = ("full", "compact", "recompute") if obstacle is None else ("full", "recompute")
        needs = {memory: kept_bytes(memory, cells, call, fused=obstacle is None) for memory in settings}
        if fitting := [memory for memory in settings if needs[memory] <= self.budget]:
            return fitting[0]
        raise ValueError(
            f"a budget of {self.budget:,} bytes is too small for {len(call.steps)} steps of {call.steps.batch} rows, "
            f"which need {min(needs.values()):,}; raise it, or shorten the sequence or the batch"
        )

    def warn_once(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"leanlstm: keeping all that PyTorch keeps for the backward pass: {problem}", stacklevel=2)

    def run(self, memory: str, key: int, stack: Stack, x: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        """As `Stack.run`. `key` tells the layer's stacks apart."""
        if memory != "recompute" and self.skipper is None:
            return stack.run(x, state)
        if not torch.is_grad_enabled() or not any(each.requires_grad for each in (x, *state, *stack.weights())):
            return stack.run(x, state)
        run = _in_spans if memory == "recompute" else Stack.run
        return run(stack, x, state) if self.skipper is None else self.skipper.run(key, stack, x, state, run)


class Call(NamedTuple):
    steps: Steps
    bidirectional: bool
    dropout: bool


def span_steps(steps: Steps, cells: Sequence[CellTensors]) -> int:
    """Beyond the root of the length, longer spans cost more in tape than they save in states."""
    root, units = math.isqrt(len(steps) // 2) + 1, sum(len(cell.input) // cell.kind.gate_count for cell in cells)
    ample = min(-(-max(SPAN_ROWS, SPAN_VALUES // units) // steps.batch), -(-len(steps) // LEAST_SPANS))
    weights = sum(cell.input.numel() + cell.recurrent.numel() for cell in cells)
    length = max(root, ample, weights // (WEIGHTS_PER_VALUE * units * steps.batch))
    return -(-len(steps) // max(1, round(len(steps) / length)))  # a stub at the end would cost as much in packing


def _in_spans(stack: Stack, x: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
    cells = [level.cell for level in stack.levels]
    length = span_steps(stack.steps, cells)
    factored = any(cell.input_down is not None or cell.recurrent_down is not None for cell in cells)
    if (
        stack.tape is not None
        and cells[0].gate is None
        and not (factored and length * stack.steps.batch >= FACTORED_ROWS)
    ):
        return in_fused_spans(stack, x, state, length)
    edges = [*range(0, len(stack.steps), length), len(stack.steps)]
    return run_spans(stack, x, state, edges, [recomputed] * (len(edges) - 1))


def kept_bytes(memory: str, cells: Sequence[CellTensors], call: Call, *, fused: bool) -> int:
    """Between the passes, outputs included. For "recompute", with the span that is being run again."""
    rows, size, length = call.steps.starts[-1], cells[0].input.element_size(), span_steps(call.steps, cells)
    tapes = outputs = masks = states = 0
    for cell in cells:
        hidden = len(cell.input if cell.gate is None else cell.gate) // cell.kind.gate_count
        width = hidden if cell.projection is None else len(cell.projection)
        between = sum(len(each) for each in (cell.input_down, cell.recurrent_down, cell.projection) if each is not None)
        if fused:
            tapes += tape_bytes(cell.kind, "compact" if memory == "compact" else "full", hidden)
            tapes += size * (hidden + between)
        else:
            tapes += size * (OPERATOR_VALUES * hidden + (0 if cell.gate is None else 3 * len(cell.input)))
        tapes += size * width * call.dropout
        outputs += size * width * call.bidirectional
        masks += (width + (0 if cell.gate is None else len(cell.input))) * call.dropout
        states += size * (hidden + width)
    states *= call.steps.batch
    if memory != "recompute":
        return rows * (tapes + outputs + masks) + 3 * states
    spans = -(-len(call.steps) // length)
    return rows * ((outputs or size * width) + masks) + (spans + 2) * states + length * call.steps.batch * tapes
