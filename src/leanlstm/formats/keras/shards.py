"""Tells one shard of sharded weights from a whole file, which Keras does not mark as such.

Keras writes a layer's named group, and then its weights one by one. It may go on to the next shard before any weight.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from leanlstm.core import LSTM
from leanlstm.formats.keras.hdf5 import Hdf5, Place
from leanlstm.formats.keras.kinds import plain_kind
from leanlstm.formats.keras.layouts import DIRECTIONS, STOCK_CELL
from leanlstm.formats.keras.source import Source, read_index

SHARD_NAME = re.compile(r".*_(\d{5})\.weights\.h5")
WITH_WEIGHTS = re.compile(r"(dense|einsum_dense|embedding|(depthwise_|separable_)?conv\dd|batch_normalization)(_\d+)?")
ALL_BUILT = re.compile(r"(sequential|functional)(_\d+)?")  # a subclassed model may hold a layer that it never called
ONE_LAYER = [{("layers", name, "cell"): {"0", "1", "2"}} for name in ("lstm", "gru", "simple_rnn")]
REMEDY = "read the .weights.json index, with all its shards beside it"


class Sign(NamedTuple):
    """Of a shard. One that is not `sure` is also found in some whole files. A `faint` one only ever warns."""

    text: str
    sure: bool
    faint: bool = False


def doubt_of_whole(path: Path, source: Source) -> str | None:
    """Why the weights may be a shard, if that cannot be told.

    Raises:
        ValueError: if they are one.
    """
    if source.config is not None or source.weights.names((), "layer_names") is not None:
        return None  # a configuration shows what is missing, and the older layout has no shards
    named = None if source.indexed else SHARD_NAME.fullmatch(path.name)
    if named and (index := _index_of(path)):
        index_path, shards = index
        if len(shards) == 1:
            return None
        raise ValueError(f"it is one of {len(shards)} shards; read {index_path}, their index")
    signs = sorted(_signs(source.weights), key=lambda each: (not each.sure, each.faint))
    if source.indexed:
        if signs and signs[0].sure:
            raise ValueError(f"its shards are not the whole model: {signs[0].text}")
        return None
    # The name alone does not tell, since files that are numbered by epoch have such names too.
    is_first = named is not None and not int(named[1])
    is_later = named is not None and not is_first and ("vars",) not in source.weights.groups
    if signs and not signs[0].faint and (signs[0].sure or is_first or is_later):
        raise ValueError(f"it is one shard of sharded weights, as {signs[0].text}; {REMEDY}")
    if is_first:
        signs = [Sign("it is named as the first one is", False)]
    return f"it may be one shard of sharded weights, as {signs[0].text}; if so, {REMEDY}" if signs else None


def _index_of(shard: Path) -> tuple[Path, list[str]] | None:
    for path in sorted(shard.parent.glob("*weights.json")):
        try:
            if path.is_file() and shard.name in (shards := read_index(path).shards):
                return path, shards
        except (OSError, ValueError, TypeError, AttributeError, OverflowError):
            continue  # another file's damage is no reason to refuse this one
    return None


def _signs(file: Hdf5) -> Iterator[Sign]:
    held: dict[Place, set[str]] = defaultdict(set)
    for place in file.datasets:
        held[place[:-1]].add(place[-1])
    layers = {place[:-1]: held[place] for place in file.groups if place[-1:] == ("vars",)}
    has_names = any(file.text((*place, "vars"), "name") for place in layers)
    # Keras's file editor also drops the model's own group, but with it all names.
    if layers and () not in layers and (has_names or len(layers) == 1):
        yield Sign("it lacks the start of the model", has_names or layers not in ONE_LAYER)
    if has_names:  # Keras noted names before it had shards
        yield from _cuts(file, layers)


def _cuts(file: Hdf5, layers: Mapping[Place, set[str]]) -> Iterator[Sign]:
    """`layers` holds the numbers of each one's weights."""
    is_built = ("layers", "input_layer") in layers or bool(ALL_BUILT.fullmatch(file.text(("vars",), "name") or ""))
    begun = {place[:end] for place, keys in layers.items() if keys for end in range(len(place))}
    for place, keys in layers.items():
        name, is_cell = "/".join(place), _is_stock_cell(file, place)
        if place[-1:] == DIRECTIONS[1:] and (*place[:-1], DIRECTIONS[0]) not in layers:  # it is written first
            yield Sign(f"{name!r} has no forward layer beside it", True)
        elif is_cell and keys and not {"0", "1"} <= keys:
            yield Sign(f"{name!r} has only part of a cell's weights", True)
        elif _is_followed(file, place):
            continue
        elif is_cell and keys == {"0", "1"}:
            yield Sign(f"{name!r} has no bias", False)
        elif place[-1:] == ("cell",) and keys == {"0", "1"} and plain_kind(file.shape((*place, "vars", "1"))):
            yield Sign(f"{name!r} has no bias", False, faint=True)  # a renamed cell, or one of the user's
        elif not keys and (is_cell or (place[-2:-1] == ("layers",) and WITH_WEIGHTS.fullmatch(place[-1]))):
            is_part = place[-2] in (*DIRECTIONS, "cells") and place[:-2] in begun
            is_called = is_built and place.count("layers") == 1 + sum(bool(ALL_BUILT.fullmatch(at)) for at in place)
            yield Sign(f"{name!r} has no weights", is_part or is_called)


def _is_followed(file: Hdf5, place: Place) -> bool:
    """Whether the file holds something that is written later, so that it was not cut here."""
    if place[:1] == ("layers",) and ("optimizer",) in file.groups:
        return True
    for at, part in enumerate(place):
        kind, _, number = part.rpartition("_")
        later = f"{kind}_{int(number) + 1}" if number.isdecimal() else f"{part}_1"
        if (*place[:at], DIRECTIONS[0] if part == DIRECTIONS[1] else later) in file.groups:
            return True
    return False


def _is_stock_cell(file: Hdf5, place: Place) -> bool:
    """A stack of cells has no weights of its own, and a cell of the user's may have any."""
    if place[-2:-1] == ("cells",):
        return bool(STOCK_CELL.fullmatch(place[-1]))
    if len(place) < 2 or place[-1] != "cell" or (*place, "cells") in file.groups:
        return False
    shape = file.shape(recurrent) if (recurrent := (*place, "vars", "1")) in file.datasets else ()
    return plain_kind(shape) is LSTM or bool(STOCK_CELL.fullmatch(file.text((*place, "vars"), "name") or ""))
