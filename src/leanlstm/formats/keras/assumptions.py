"""Settles what a layer computes where the file holds only its weights."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from leanlstm.core.cells import GRU_RESET_FIRST
from leanlstm.formats.keras.config import snake_case
from leanlstm.formats.keras.kinds import Shapes, is_cudnn, stored_kind
from leanlstm.formats.keras.layouts import Held
from leanlstm.formats.keras.settings import (
    CellSettings,
    Direction,
    UnsupportedError,
    check_merge_mode,
    has_gates,
    why_not,
)
from leanlstm.formats.keras.source import Version

NEWEST = Version(3, 0, False)
STOCK_GROUPS = {"rnn", "bidirectional", "lstm", "lstm_cell", "gru", "gru_cell", "simple_rnn", "simple_rnn_cell"}


class Assumptions:
    """Each of `given` is one value, or values by layer name. Keras's defaults fill in the rest, and are noted."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = {key: value for key, value in given.items() if value is not None}
        self._used: dict[str, set[str]] = defaultdict(set)
        self._assumed: dict[str, list[str]] = defaultdict(list)
        for key, value in self._given.items():
            kind = bool if key in ("go_backwards", "zero_output_for_mask") else str
            if not all(isinstance(each, kind) for each in (value.values() if isinstance(value, Mapping) else [value])):
                raise TypeError(f"{key} must be a {kind.__name__}, or a dict of those by layer name; not {value!r}")

    def directions(
        self, held: Held, version: Version | None, shapes: Shapes, subclasses: Collection[str]
    ) -> list[Direction]:
        """`shapes` are those of its first cell."""
        known = STOCK_GROUPS | set(map(snake_case, subclasses))
        if custom := [kind for group in held.groups if (kind := re.sub(r"_\d+$", "", group)) not in known]:
            raise UnsupportedError(why_not(custom[0], is_custom=True))
        assumed = []

        def setting(key: str, default: Any) -> Any:
            value = self._given.get(key)
            if (value := value.get(held.name) if isinstance(value, Mapping) else value) is not None:
                self._used[key].add(held.name)
                return value
            assumed.append(f"{key}={default!r}")
            return default

        activation, gates = setting("activation", "tanh"), "sigmoid"
        if has_gates(stored_kind(shapes)):
            gates = setting("recurrent_activation", "hard_sigmoid" if _had_hard_gates(version, shapes) else gates)
        names = activation, gates
        if version is None and "hard_sigmoid" in names:
            version = Version.of(setting("keras_version", "3"))
        cells = [CellSettings.of(*names, version or NEWEST)] * len(held.forward)
        if held.backward:
            check_merge_mode(setting("merge_mode", "concat"))
            found = [Direction(cells, backwards, True) for backwards in (False, True)]
        else:
            found = [Direction(cells, setting("go_backwards", False), setting("zero_output_for_mask", False))]
        if assumed:
            self._assumed[", ".join(assumed)].append(held.name)
        return found

    def check_all_used(self) -> None:
        for key, value in self._given.items():
            unused = sorted(set(value) - self._used[key]) if isinstance(value, Mapping) else []
            if unused or not self._used[key]:
                whom = f"the layer {unused[0]!r}" if unused else "any layer"
                raise ValueError(f"{key}= is only for what the file does not say, and does not apply to {whom}")

    def warning(self) -> str | None:
        if not self._assumed:
            return None
        listed = "; ".join(f"{', '.join(names)}: {what}" for what, names in self._assumed.items())
        return f"settings that it lacks were assumed ({listed}); confirm or correct them with read_keras's arguments"


def _had_hard_gates(version: Version | None, shapes: Shapes) -> bool:
    """The default changed in 2.3. TensorFlow 2.0 and 2.1 had changed it already, and call their Keras 2.2.4-tf.

    So does TensorFlow 1, whose GRU shows itself by resetting first.
    """
    if version is None or is_cudnn(shapes):
        return False
    changed_early = version.in_tensorflow and stored_kind(shapes) is not GRU_RESET_FIRST
    return version.release < (2, 2 if changed_early else 3)
