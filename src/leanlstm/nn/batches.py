"""Training batches as `fit` reads them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.utils.rnn import PackedSequence

RE_ITERABLE = "pass a list, a DataLoader, or an object whose __iter__ starts afresh"


class Batches:
    """Checks each pass over `train`. Without a length of its own, it is counted in one extra pass."""

    def __init__(self, train: Iterable[Any]) -> None:
        if isinstance(train, Iterator):
            raise TypeError(f"train is an iterator, which the first epoch would exhaust; {RE_ITERABLE}")
        if not isinstance(train, Iterable) and not hasattr(train, "__getitem__"):
            raise TypeError(f"train must hold (input, target) batches, not be a {type(train).__name__}; {RE_ITERABLE}")
        self._train = train
        try:
            self.count = len(train)  # type: ignore[arg-type]
        except TypeError:  # a DataLoader has the method even where its data set has no length
            self.count = sum(1 for _ in train)
        if not self.count:
            raise ValueError("train is empty: it gave no batches")

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        empty = True
        for batch in self._train:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
                raise TypeError(f"each batch must be a pair (input, target), not a {type(batch).__name__}{size}")
            empty = False
            yield batch[0], batch[1]
        if empty:
            raise ValueError(f"train is exhausted: a new pass over it gave no batches; {RE_ITERABLE}")


def call(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    if isinstance(inputs, tuple) and not isinstance(inputs, PackedSequence):
        return model(*inputs)
    return model(inputs)
