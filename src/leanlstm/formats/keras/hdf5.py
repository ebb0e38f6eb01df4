"""Reads an HDF5 file that may be damaged or hostile: nothing from outside it, and nothing of unreasonable size."""

import math
from collections.abc import Iterable
from typing import IO, Any, TypeAlias

import numpy as np

from leanlstm.core.arrays import Array
from leanlstm.formats.keras.hdf5_checks import CheckedHdf5File

Place: TypeAlias = tuple[str, ...]

MOST_OBJECTS, MOST_DEPTH = 200_000, 64
MOST_WEIGHT_BYTES = 4 << 30
SMALL_BYTES, MOST_EXPANSION = 64 << 20, 100  # weights hardly compress, so what unpacks to much more is something else
BUILT_IN_FILTERS = {1, 2, 3, 4, 32000}  # gzip, shuffle, checksum, szip and lzf; any other would load a plug-in


def most_unpacked(packed: int) -> int:
    return max(SMALL_BYTES, MOST_EXPANSION * packed)


def place_of(path: str) -> Place:
    """Some releases of Keras joined names with backslashes on Windows."""
    return tuple(name for name in path.replace("\\", "/").split("/") if name)


class Hdf5:
    """`groups` and `datasets` hold all that is in one file, or in the shards of one. Any fault is a ValueError."""

    def __init__(self, files: Iterable[IO[bytes]], size_on_disk: int) -> None:
        try:
            import h5py
        except ImportError:
            raise ImportError("reading a Keras file needs h5py: pip install h5py") from None
        self._h5py, self._bytes_left = h5py, min(MOST_WEIGHT_BYTES, most_unpacked(size_on_disk))
        self.groups: dict[Place, Any] = {}
        self.datasets: dict[Place, Any] = {}
        self._visited = 0
        self._files: list[Any] = []
        try:
            for file in files:
                self._files.append(h5py.File(CheckedHdf5File(file), "r"))
                self._visit(self._files[-1], ())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for file in self._files:
            file.close()

    def text(self, place: Place, attribute: str) -> str | None:
        value = self.groups[place].attrs.get(attribute) if place in self.groups else None
        return None if value is None else _text(value, attribute)

    def names(self, place: Place, attribute: str) -> list[str] | None:
        """Keras cuts a long list into numbered attributes."""
        attributes = self.groups[place].attrs if place in self.groups else {}
        keys = [attribute] if attribute in attributes else []
        while attribute not in keys and f"{attribute}{len(keys)}" in attributes:
            keys.append(f"{attribute}{len(keys)}")
        return [_text(name, attribute) for key in keys for name in np.ravel(attributes[key])] if keys else None

    def shape(self, place: Place) -> tuple[int, ...]:
        if place not in self.datasets:
            raise ValueError(f"it is damaged: it lists the weight {'/'.join(place)!r}, but lacks it")
        return self.datasets[place].shape or ()

    def floats(self, place: Place) -> Array:
        dataset, name = self.datasets[place], "/".join(place)
        is_bfloat16 = dataset.dtype == np.dtype("V2")  # HDF5 lacks the type, so Keras stores its bytes
        if dataset.dtype.kind != "f" and not is_bfloat16:
            raise ValueError(f"the weight {name!r} is of {dataset.dtype}, not of floating-point numbers")
        count = max(math.prod(self.shape(place)), math.prod(dataset.chunks or ()))
        self._bytes_left -= count * max(dataset.dtype.itemsize, 4)
        if self._bytes_left < 0:
            raise ValueError(f"it is too large: the weight {name!r} declares {count:,} values")
        settings = dataset.id.get_create_plist()
        if unknown := {settings.get_filter(index)[0] for index in range(settings.get_nfilters())} - BUILT_IN_FILTERS:
            raise ValueError(f"the weight {name!r} needs the HDF5 filter {min(unknown)}, which is not loaded")
        if count and not dataset.id.get_storage_size():
            raise ValueError(f"it is damaged: the weight {name!r} was never written")
        if is_bfloat16:
            return (dataset[()].view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):  # what is not finite is refused with its layer's name
            return np.asarray(dataset[()], np.float32)

    def _visit(self, group: Any, place: Place) -> None:
        if len(place) > MOST_DEPTH:
            raise ValueError(f"its groups are nested more than {MOST_DEPTH} deep, or contain themselves")
        self.groups.setdefault(place, group)  # the shard in which a group begins has its attributes
        self._visited += len(group)
        if self._visited > MOST_OBJECTS:
            raise ValueError(f"it is too large: it has more than {MOST_OBJECTS:,} groups and datasets")
        for name in group:
            inner = (*place, *(place_of(_text(name, "a name")) or (name,)))
            if not isinstance(group.get(name, getlink=True), self._h5py.HardLink):
                raise ValueError(f"{'/'.join(inner)!r} is an external or symbolic link, which is not followed")
            found = group[name]
            if isinstance(found, self._h5py.Group):
                self._visit(found, inner)
            elif isinstance(found, self._h5py.Dataset):
                if found.is_virtual or found.external:
                    kind = "a virtual dataset" if found.is_virtual else "in external storage"
                    raise ValueError(f"{'/'.join(inner)!r} is {kind}, and other files are not read")
                if inner in self.datasets:
                    raise ValueError(f"it is damaged: it holds the weight {'/'.join(inner)!r} twice")
                self.datasets[inner] = found


def _text(value: object, what: str) -> str:
    if not isinstance(value, str | bytes):
        raise ValueError(f"it is damaged: {what} is not text")
    return value.decode() if isinstance(value, bytes) else str(value)
