"""Finds the weights of a layer that is not recurrent."""

from leanlstm.core.arrays import Array
from leanlstm.formats.keras.config import first_uses, layers_of
from leanlstm.formats.keras.hdf5 import Place, place_of
from leanlstm.formats.keras.layouts import usual
from leanlstm.formats.keras.settings import UnsupportedError
from leanlstm.formats.keras.source import Source

ORDER = (
    *("embeddings", "kernel", "depthwise_kernel", "pointwise_kernel", "bias"),
    *("gamma", "beta", "moving_mean", "moving_variance", "mean", "variance", "scale"),
)


class Weights:
    def __init__(self, source: Source) -> None:
        described = layers_of(source.config)
        shared = first_uses(described)
        self._file = source.weights
        self._places = {each.names: shared.get(each.names, each).place for each in described}
        self._inside: dict[Place, list[Place]] = {}
        for place in sorted(self._file.datasets, key=lambda place: (len(place), len(place[-1]), place)):
            for end in range(len(place)):
                self._inside.setdefault(usual(place[:end]), []).append(place)

    def of(self, names: tuple[str, ...]) -> list[tuple[str, Array]]:
        """All that the file holds for the layer, in the order in which Keras makes them, each with its holder."""
        places = self._by_name(names) if ("model_weights",) in self._file.groups else self._by_place(names)
        places = [each for each in places if not self._is_whole(each) or self._file.shape(each)]  # no counters
        if whole := [self._file.datasets[each].dtype for each in places if self._is_whole(each)]:
            raise UnsupportedError(f"it has a weight of the type {whole[0]}")
        return [(place[-3 if place[-2] == "vars" else -2], self._file.floats(place)) for place in places]

    def _is_whole(self, place: Place) -> bool:
        return place in self._file.datasets and self._file.datasets[place].dtype.kind in "iub"

    def _by_place(self, names: tuple[str, ...]) -> list[Place]:
        return self._inside.get(self._places[names], [])

    def _by_name(self, names: tuple[str, ...]) -> list[Place]:
        """The older layout lists frozen weights last."""

        def order(path: Place) -> int:
            name = path[-1].partition(":")[0]
            return ORDER.index(name) if name in ORDER else len(ORDER)

        group = ("model_weights", *place_of(names[0]))
        listed = map(place_of, self._file.names(group, "weight_names") or ())
        own = [path for path in listed if not names[1:] or f"/{names[-1]}/" in "/".join(("", *path))]
        return [(*group, *path) for path in sorted(own, key=order)]
