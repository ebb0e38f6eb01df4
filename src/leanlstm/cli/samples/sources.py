"""Gives each input of a model its array from a file, whose kind is told by its content."""

import warnings
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from leanlstm.calls.feeds import Input
from leanlstm.cli.samples.arrays import MOST_BYTES, ZIP_ERRORS, members, read_member, read_npy
from leanlstm.cli.samples.columns import Columns
from leanlstm.cli.samples.rows import Rows, windows
from leanlstm.core.arrays import Array

MOST_LISTED = 20
STATE_HINT = "if an input is a state, name the output that feeds it with --state OUTPUT=INPUT"


@dataclass
class Source:
    """`needed` are the inputs that are no state, and `picks` the values of --array."""

    inputs: dict[str, Input]
    needed: list[str]
    picks: list[str]
    columns: Columns
    window: int | None
    in_folder: bool
    room: int = MOST_BYTES

    def arrays(self, path: Path) -> dict[str, Array]:
        if not path.is_file():
            raise ValueError("it is not a regular file")
        with path.open("rb") as file:
            head = file.read(6)
            file.seek(0)
            if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                return self._cut(self._from_zip(path))
            if self.picks:
                raise ValueError("--array picks from an .npz file, and this is none")
            if head == b"\x93NUMPY":
                return self._cut({self._only_input(): self._counted(read_npy(file, path.stat().st_size, self.room))})
        if head.startswith(b"\x80") or path.suffix.lower() in (".npy", ".npz"):
            raise ValueError("it is not a NumPy file: it is empty, damaged, or a pickle, which is never loaded")
        rows = Rows(self.inputs[self._only_input()], self.window, self.in_folder)
        return {rows.input.name: self._counted(rows.shaped(self.columns.read(path, rows.fits, rows.wanted)))}

    def _from_zip(self, path: Path) -> dict[str, Array]:
        try:
            with zipfile.ZipFile(path) as archive:
                found = members(archive)
                keys = self._keys(found)
                return {name: self._counted(read_member(archive, found[key], self.room)) for name, key in keys.items()}
        except ZIP_ERRORS as error:
            raise ValueError(f"it is damaged or cut short ({error})") from None

    def _keys(self, keys: Collection[str]) -> dict[str, str]:
        """The key for each input."""
        listed = ", ".join(list(keys)[:MOST_LISTED]) + (", ..." if len(keys) > MOST_LISTED else "")
        picked: dict[str, str] = {}
        for pick in self.picks:
            name, _, key = ("", "", pick) if pick in keys else pick.rpartition("=")
            if key not in keys:
                raise ValueError(f"--array {pick}: there is no array {key}; the arrays are {listed}")
            unfed = [each for each in self.needed if each not in keys and each not in picked] or self.needed
            name = name or (unfed[0] if len(unfed) == 1 else "")
            if name not in self.inputs:
                raise ValueError(f"--array {pick} must be INPUT={key}, with one of the inputs {', '.join(self.inputs)}")
            if picked.setdefault(name, key) != key:
                raise ValueError(f"--array gives the input {name} two arrays")
        chosen = {name: name for name in self.inputs if name in keys} | picked
        missing = [name for name in self.needed if name not in chosen]
        spare = [key for key in keys if key not in chosen.values()]
        if len(missing) == len(keys) == len(spare) == 1:
            return {missing[0]: spare[0]}
        if missing:
            remedy = "pick one with --array " + ("KEY" if len(self.needed) == 1 else f"{missing[0]}=KEY; {STATE_HINT}")
            raise ValueError(f"no array is named as the input {missing[0]}; the arrays are {listed}; {remedy}")
        if spare and not self.picks:
            warnings.warn(f"no input is named as {', '.join(spare[:MOST_LISTED])}, which is left out", stacklevel=1)
        return chosen

    def _only_input(self) -> str:
        if len(self.needed) != 1:
            raise ValueError(
                f"it holds one array, and the model has the inputs {', '.join(self.needed or self.inputs)}; "
                f"give an .npz with an array named as each; {STATE_HINT}"
            )
        return self.needed[0]

    def _cut(self, arrays: dict[str, Array]) -> dict[str, Array]:
        if self.window is None:
            return arrays
        series = {name: array for name, array in arrays.items() if name in self.needed and array.size > 1}
        return arrays | {name: windows(array, self.window) for name, array in series.items()}

    def _counted(self, array: Array) -> Array:
        self.room -= array.nbytes
        if self.room < 0:
            raise ValueError(f"the samples take more than {MOST_BYTES >> 30} GiB; a few hundred of them are enough")
        return array
