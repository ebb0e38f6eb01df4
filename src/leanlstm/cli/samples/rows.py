"""Decides from an input's shape whether the rows of a table are steps or whole samples."""

import math
import warnings
from dataclasses import dataclass

from leanlstm.calls.feeds import Input
from leanlstm.core.arrays import Array


def windows(series: Array, steps: int) -> Array:
    if len(series) < steps:
        raise ValueError(f"it has {len(series):,} row(s), and one sample takes {steps:,}")
    if left := len(series) % steps:
        warnings.warn(f"the last {left:,} row(s) are left out, as they fill no window of {steps:,}", stacklevel=1)
    return series[: len(series) - left].reshape(-1, steps, *series.shape[1:])


@dataclass(frozen=True)
class Rows:
    input: Input
    window: int | None
    in_folder: bool

    @property
    def _features(self) -> int | None:
        """None where the last axis is itself the steps, as with token ids or a waveform."""
        return self.input.shape[-1] if self.input.shape else None

    @property
    def _outer(self) -> list[int]:
        """The sizes that a sample has before its features, as far as they are known, and without a batch of 1."""
        fixed = [size for size in self.input.shape[:-1] if size is not None and size > 1]
        return [self.window] if self.window and not fixed else fixed

    @property
    def wanted(self) -> str:
        step, whole = self._features or 1, (self._features or 1) * math.prod(self._outer)
        both = f"{step} for a step, or {whole} for a whole sample"
        return f"the input {self.input.name} {self.input.shown_shape} takes {step if step == whole else both}"

    def fits(self, columns: int) -> bool:
        if self._features is None:
            return self.window is None or columns in (1, self.window)
        return columns in (self._features, self._features * math.prod(self._outer))

    def shaped(self, table: Array) -> Array:
        columns, outer = table.shape[1], self._outer
        if self.window and self.window not in outer:
            raise ValueError(f"--window {self.window} does not fit {self.input.name} {self.input.shown_shape}")
        if self._features is None:
            if columns > 1:
                return table
            table = table[:, 0]
        elif columns != self._features:
            return table.reshape(-1, *outer, self._features)
        if outer:
            return windows(table, math.prod(outer)).reshape(-1, *outer, *table.shape[1:])
        open_steps = self._features is None or (len(self.input.shape) > 2 and None in self.input.shape)
        if open_steps and not self.in_folder:
            raise ValueError(
                f"its rows are steps, and the input {self.input.name} {self.input.shown_shape} leaves open how many "
                "make a sample; say so with --window STEPS"
            )
        return table
