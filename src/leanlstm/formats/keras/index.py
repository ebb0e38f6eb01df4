"""The `.weights.json` file that lists the shards of sharded weights."""

import re
from typing import Any, NamedTuple

from leanlstm.formats.keras.hdf5 import Hdf5, Place, place_of

MOST_SHARDS = 512  # all are open at once
PLAIN_NAME = re.compile(r"[^/\\:\0]+\.h5")


class Index(NamedTuple):
    """`groups` are those that hold weights, and `nbytes` the size of all the weights."""

    shards: list[str]
    groups: list[Place]
    nbytes: float

    @classmethod
    def of(cls, content: Any) -> "Index":
        listed = content.get("weight_map") if isinstance(content, dict) else None
        if not isinstance(listed, dict) or not listed:
            raise ValueError("it is JSON without a weight_map, so not the index of sharded weights")
        names = [name for each in listed.values() for name in (each if isinstance(each, list) else [each])]
        for name in names:
            if not isinstance(name, str) or not PLAIN_NAME.fullmatch(name):
                raise ValueError(f"it lists the shard {name!r}, and only .h5 files beside the index are read")
        if len(shards := sorted(set(names))) > MOST_SHARDS:
            raise ValueError(f"it is too large: it has more than {MOST_SHARDS} shards")
        return cls(shards, list(map(place_of, listed)), float(content.get("metadata", {}).get("total_size", 0)))

    def check(self, weights: Hdf5) -> None:
        """`weights` are the shards together."""
        filled = {place[:-1] for place in weights.datasets}
        if missing := [place for place in self.groups if place not in filled]:
            raise ValueError(f"its index lists {'/'.join(missing[0])!r}, which no shard holds")
        if (held := sum(each.nbytes for each in weights.datasets.values())) < self.nbytes:
            raise ValueError(f"its index counts {self.nbytes:,.0f} bytes of weights, and the shards hold {held:,}")
