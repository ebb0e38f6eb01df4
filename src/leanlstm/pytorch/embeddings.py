"""The embeddings of a model that may be given other rows."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from leanlstm.calls.call import LARGEST_EMBEDDING
from leanlstm.core import Part, qualified
from leanlstm.core.arrays import Array
from leanlstm.core.embedded import rows_of
from leanlstm.core.patterns import Patterns
from leanlstm.pytorch import compat
from leanlstm.pytorch.obstacles import tensor_obstacle
from leanlstm.pytorch.patching.classes import own_class
from leanlstm.pytorch.survey import Survey, matching
from leanlstm.pytorch.weights import to_array, to_tensor


class Embeddings:
    """Those that are stock, own their weight alone, and are not left out by the patterns.

    Attributes:
        modules, rows: each module and its original rows, by its name.
    """

    def __init__(self, found: Survey, include: Patterns, exclude: Patterns) -> None:
        allowed = set(found.modules) if include is None else matching(found.modules, include, "include")
        allowed -= set() if exclude is None else matching(found.modules, exclude, "exclude")
        self.modules = {
            name: module
            for name, module in found.by_name.items()
            if module in allowed and _is_plain(module) and qualified(name, "weight") not in found.ties
        }
        self._weights = {name: compat.parameters(module)["weight"] for name, module in self.modules.items()}
        self.rows = {name: to_array(weight) for name, weight in self._weights.items()}
        self._in_use: dict[str, Array | None] = {}

    def use(self, parts: Mapping[str, Part]) -> None:
        """Each gets the rows that one of those networks brings, or else its own."""
        brought = rows_of(parts)
        for name, module in self.modules.items():
            if (rows := brought.get(name)) is not self._in_use.get(name):
                compat.parameters(module)["weight"] = self._weights[name]
                self._in_use[name] = rows
                if rows is not None:
                    give_rows(module, rows)


def give_rows(module: nn.Module, rows: Array) -> None:
    """In a new parameter, since something else may share the old one's memory."""
    with torch.inference_mode(False):
        own = compat.parameters(module)
        own["weight"] = nn.Parameter(to_tensor(rows), own["weight"].requires_grad)


@contextmanager
def holding(module: nn.Module, rows: Tensor) -> Iterator[None]:
    own = compat.parameters(module)
    weight, own["weight"] = own["weight"], rows
    try:
        yield
    finally:
        own["weight"] = weight


def _is_plain(module: nn.Module) -> bool:
    if not isinstance(module, nn.Embedding) or own_class(module) is not nn.Embedding or module.max_norm is not None:
        return False
    weight = compat.parameters(module).get("weight")
    return weight is not None and weight.numel() <= LARGEST_EMBEDDING and not tensor_obstacle((weight,))
