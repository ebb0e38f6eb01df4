"""`read_keras`, and what it returns."""

import os
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from leanlstm.core import Network
from leanlstm.core.format.atomic import PathLike, check_path
from leanlstm.core.format.container import FormatError
from leanlstm.core.text import escaped
from leanlstm.formats.file_kinds import refuse_foreign
from leanlstm.formats.keras.assumptions import NEWEST, Assumptions
from leanlstm.formats.keras.config import first_uses, layers_of
from leanlstm.formats.keras.kinds import shapes_of
from leanlstm.formats.keras.layouts import Held, find_layers
from leanlstm.formats.keras.networks import check_weights, network_of
from leanlstm.formats.keras.settings import UnsupportedError, directions_of
from leanlstm.formats.keras.shards import doubt_of_whole
from leanlstm.formats.keras.source import Source, check_is_file, opened

AS_A_WHOLE = "To run a whole Sequential or functional model, pass its file to leanlstm.Model."
READABLE = "LSTM, GRU or SimpleRNN"
# What h5py and zipfile raise on damage, and what JSON of the wrong shape causes.
DAMAGE = OSError, EOFError, RuntimeError, LookupError, TypeError, AttributeError, OverflowError
ZIP_DAMAGE = zipfile.BadZipFile, zlib.error


class KerasNetworks(dict[str, Network]):
    """A network for each recurrent layer by name, in order. `skipped` says why each other layer was left out."""

    def __init__(self) -> None:
        super().__init__()
        self.skipped: dict[str, str] = {}

    def __repr__(self) -> str:
        lines = [f"{len(self)} recurrent layer(s):"]
        for name, network in self.items():
            sizes = f"{network.kind.family}, {network.inputs} inputs, {network.outputs} outputs"
            lines.append(f"  {name!r}: {'; '.join([sizes, *network.peculiarities])}")
        if self.skipped:
            lines += ["Left out:", *(f"  {name!r}: {why}" for name, why in self.skipped.items()), AS_A_WHOLE]
        return "\n".join(map(escaped, lines))


def read_keras(path: PathLike, *, subclasses: str | Iterable[str] = (), **settings: Any) -> KerasNetworks:
    """See `leanlstm.read_keras`, which names the `settings`."""
    if (version := settings.get("keras_version")) is not None and str(version).partition(".")[0] not in ("2", "3"):
        raise ValueError(f"keras_version must be '2' or '3', not {version!r}")
    check_path(path)
    assumptions = Assumptions(settings)
    name = os.fspath(path)
    networks, lost, doubt = _read(name, assumptions, {subclasses} if isinstance(subclasses, str) else set(subclasses))
    reasons = "; ".join(f"{layer!r}: {networks.skipped[layer]}" for layer in lost)
    if doubt:
        warnings.warn(f"{name}: {doubt}", stacklevel=3)
    if not networks:
        lack = f"usable {READABLE} ({reasons})" if lost else READABLE
        raise ValueError(f"{name} has no {lack}")
    assumptions.check_all_used()
    if assumed := assumptions.warning():
        warnings.warn(f"{name}: {assumed}", stacklevel=3)
    if lost:
        warnings.warn(f"{name}: recurrent layers were left out ({reasons})", stacklevel=3)
    return networks


def _read(
    path: str, assumptions: Assumptions, subclasses: Collection[str]
) -> tuple[KerasNetworks, list[str], str | None]:
    with reading(path) as source:
        doubt = doubt_of_whole(Path(path), source)
        return *convert(source, assumptions, subclasses), doubt


@contextmanager
def reading(path: PathLike) -> Iterator[Source]:
    """What goes wrong inside it is the file's fault."""
    refuse_foreign(path)
    try:
        check_is_file(path)
        with open(path, "rb") as file:
            try:
                with opened(file, Path(path)) as source:
                    yield source
            except (*DAMAGE, *ZIP_DAMAGE) as error:
                raise ValueError(f"it is damaged or cut short ({type(error).__name__}: {error})") from None
    except ValueError as error:
        raise FormatError(f"cannot read {path}: {error}") from None


def convert(source: Source, assumptions: Assumptions, subclasses: Collection[str]) -> tuple[KerasNetworks, list[str]]:
    """Also returns the recurrent layers that were left out."""
    if source.config is not None and source.version is None:
        raise ValueError("it does not say which version of Keras wrote it")
    described = layers_of(source.config)
    found, others = find_layers(source.weights, described)
    order = {"/".join(each.names): index for index, each in enumerate(described)}
    networks, lost = KerasNetworks(), []
    for held in sorted(found, key=lambda held: order.get(held.name, len(order))):
        if held.name in networks or held.name in networks.skipped:
            raise ValueError(f"two of its recurrent layers are called {held.name!r}")
        try:
            networks[held.name] = _network(source, held, assumptions, subclasses)
        except UnsupportedError as reason:
            networks.skipped[held.name] = str(reason)
            lost.append(held.name)
        except ValueError as error:
            raise ValueError(f"in the layer {held.name!r}, {error}") from None
    shared = {names: "/".join(first.names) for names, first in first_uses(described).items()}
    for each in described:
        if (name := "/".join(each.names)) in networks or name in networks.skipped:
            continue
        if shared.get(each.names) in networks:
            networks[name] = networks[shared[each.names]]
        elif each.entry.is_recurrent:
            networks.skipped[name] = f"no recurrent weights were found for this {each.entry.kind}"
            lost.append(name)
        else:
            networks.skipped[name] = f"it is not recurrent ({each.entry.kind})"
    if not described:
        networks.skipped |= {name: "it has no recurrent weights" for name in others if name not in networks}
    return networks, lost


def _network(source: Source, held: Held, assumptions: Assumptions, subclasses: Collection[str]) -> Network:
    if held.problem:
        raise UnsupportedError(held.problem)
    layer = held.described
    directions = layer and directions_of(layer.entry, source.version or NEWEST, subclasses)
    check_weights(source.weights, held)
    if not directions:
        shapes = shapes_of(source.weights, (held.forward or held.backward)[0])
        directions = assumptions.directions(held, source.version, shapes, subclasses)
    return network_of(source.weights, held, directions)
