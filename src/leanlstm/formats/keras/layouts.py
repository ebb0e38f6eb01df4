"""Finds each recurrent layer's weights, in either of the two layouts that Keras has had."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from leanlstm.core import GRU, LSTM, Kind
from leanlstm.formats.keras.config import Described
from leanlstm.formats.keras.hdf5 import Hdf5, Place, place_of
from leanlstm.formats.keras.kinds import Shapes, plain_kind, shapes_of

CELL_WEIGHTS = ("kernel", "recurrent_kernel", "bias")
CELL_SCOPE = re.compile(r"(\w*cell|stacked_rnn_cells)(_\d+)*")
STOCK_CELL = re.compile(r"(lstm|gru|simple_rnn)_cell(_\d+)?")
DIRECTIONS = ("forward_layer", "backward_layer")


@dataclass
class Held:
    """A recurrent layer's weights. Each cell lists its kernel, its recurrent kernel and perhaps its bias.

    `extra` are weights that no cell has. `groups` are the classes of layer and cell, as far as the layout tells them.
    """

    name: str
    described: Described | None = None
    forward: list[list[Place]] = field(default_factory=list)
    backward: list[list[Place]] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    problem: str | None = None


def find_layers(file: Hdf5, described: list[Described]) -> tuple[list[Held], list[str]]:
    """The recurrent layers, and the names of the others that the weights show."""
    for root in ((), ("model_weights",)):
        if (names := file.names(root, "layer_names")) is not None:
            inside = defaultdict(list)
            for each in described:
                inside[each.names[0]].append(each)
            found = {name: _by_name(file, (*root, *place_of(name)), name, inside[name]) for name in names}
            return [each for held in found.values() for each in held], [name for name in found if not found[name]]
    if not any(place[-1:] == ("vars",) for place in file.groups):
        raise ValueError("it is an HDF5 file, but not one that Keras wrote")
    return _by_class(file, described)


def _by_name(file: Hdf5, group: Place, name: str, described: list[Described]) -> list[Held]:
    """The older layout: a group for each outermost layer, in which weights go by their names in scopes."""
    listed = file.names(group, "weight_names")
    if listed is None:
        raise ValueError(f"it is damaged: it lists the layer {name!r}, but not its weights")
    scopes: dict[Place, dict[str, Place]] = defaultdict(dict)
    for path in map(place_of, listed):
        scopes[path[:-1]][path[-1].partition(":")[0]] = (*group, *path)
    cells = [scope for scope, weights in scopes.items() if "recurrent_kernel" in weights]
    recurrent = [each for each in described if each.entry.is_recurrent]
    is_one_layer = [each.names for each in recurrent] == [(name,)]
    pairs = [
        scope[:at] for scope in cells for at, part in enumerate(scope) if part.startswith("forward_") and part != name
    ]

    def owner_of(scope: Place) -> Place:
        while scope and scope[-1] != name and CELL_SCOPE.fullmatch(scope[-1]):
            scope = scope[:-1]
        return () if is_one_layer else scope[:-1] if scope[:-1] in pairs else scope

    owners: dict[Place, list[Place]] = defaultdict(list)
    for scope in cells:
        owners[owner_of(scope)].append(scope)
    found = {}
    for owner, own in owners.items():
        is_outermost = len(owners) == 1 and (not owner or re.fullmatch(re.escape(name) + r"(_\d+)*", owner[-1]))
        inner = owner[owner.index(name) + 1 :] if name in owner else owner
        held = found[owner] = Held(name if is_outermost else "/".join((name, *inner)))
        sides = [part for scope in own for part in scope[len(owner) :] if part.startswith("forward_") and part != name]
        for scope in own:
            side = held.backward if sides and sides[0] not in scope else held.forward
            side.append([scopes[scope][key] for key in CELL_WEIGHTS if key in scopes[scope]])
        for scope, weights in scopes.items():
            if scope[: len(owner)] == owner and (scope in own or scope not in cells):
                held.extra += [key for key in weights if scope not in own or key not in CELL_WEIGHTS]
    if recurrent:
        _match(found, recurrent)
    return list(found.values())


def _match(found: dict[Place, Held], recurrent: list[Described]) -> None:
    """Scopes are the layers' names, unless TensorFlow numbered them. Then the order tells, if none is frozen."""
    by_name = [[owner for owner in found if owner[-1:] == each.names[-1:]] for each in recurrent]
    owners = [candidates[0] for candidates in by_name if len(candidates) == 1]
    if len(set(owners)) != len(recurrent):
        owners = list(found)
        if len(owners) != len(recurrent) or len({each.is_frozen for each in recurrent}) > 1:
            for held in found.values():
                held.problem = "its weights cannot be matched to a layer of the nested model; save the model as .keras"
            return
    for owner, each in zip(owners, recurrent, strict=True):
        found[owner].name, found[owner].described = "/".join(each.names), each


def _by_class(file: Hdf5, described: list[Described]) -> tuple[list[Held], list[str]]:
    """The newer layout: groups follow attributes and classes, and weights are numbered."""
    numbered: dict[Place, list[Place]] = defaultdict(list)
    for place in sorted(file.datasets, key=lambda place: [(len(part), part) for part in place]):
        if place[-2:-1] == ("vars",) and place[0] != "optimizer":
            numbered[place[:-2]].append(place)
    by_place = {each.place: each for each in described}
    found: dict[Place, Held] = {}
    others = []
    for place, weights in numbered.items():
        if not _is_cell(place, shapes_of(file, weights)):
            others.append(place)
            continue
        owner = place[:-2] if place[-2:-1] == ("cells",) else place
        owner = owner[:-1] if owner[-1] == "cell" else owner
        is_backward = owner[-1:] == DIRECTIONS[1:]
        owner = owner[:-1] if owner and owner[-1] in DIRECTIONS else owner
        layer = by_place.get(usual(owner))
        held = found.setdefault(owner, Held("/".join(layer.names) if layer else _name(file, owner), layer))
        (held.backward if is_backward else held.forward).append(weights[: len(CELL_WEIGHTS)])
        held.extra += ["/".join(each[len(owner) :]) for each in weights[len(CELL_WEIGHTS) :]]
        held.groups += [each[-1] for each in (usual(owner), place) if each[-2:-1] in (("layers",), ("cells",))]
    alone = []
    for place in others:
        if owners := [place[:end] for end in range(1, len(place) + 1) if place[:end] in found]:
            found[owners[-1]].extra.append("/".join(numbered[place][0][len(owners[-1]) :]))
        elif usual(place) not in by_place:
            alone.append(place)
    layers, names = list(found.values()), []
    taken = {held.name for held in layers}
    for place in alone:
        name, weights = _name(file, place), numbered[place]
        if name in taken or not _is_bare_cell(file, place, shapes_of(file, weights)):
            names.append(name)
            continue
        inner = [each[0] for at, each in numbered.items() if at != place and at[: len(place)] == place]
        extra = ["/".join(each[len(place) :]) for each in (*weights[len(CELL_WEIGHTS) :], *inner)]
        groups = [place[-1]] if usual(place)[-2:-1] == ("layers",) else []
        layers.append(Held(name, forward=[weights[: len(CELL_WEIGHTS)]], extra=extra, groups=groups))
        taken.add(name)
    return layers, names


def _is_cell(place: Place, shapes: Shapes) -> bool:
    if not place or len(shapes) < 2:
        return False
    return place[-1] == "cell" or place[-2:-1] == ("cells",) or _shaped_as(shapes) is LSTM


def _is_bare_cell(file: Hdf5, place: Place, shapes: Shapes) -> bool:
    """A GRUCell or SimpleRNNCell that a model steps itself. Many a layer has the shapes of the latter."""
    if not place or (kind := _shaped_as(shapes)) is None:
        return False
    return kind is GRU or any(STOCK_CELL.fullmatch(at or "") for at in (place[-1], file.text((*place, "vars"), "name")))


def _shaped_as(shapes: Shapes) -> Kind | None:
    return plain_kind(shapes[1]) if len(shapes) > 1 and shapes[0][1:] == shapes[1][1:] else None


def usual(place: Place) -> Place:
    """Keras 2 reaches a model's layers through another attribute."""
    return tuple("layers" if part == "_layer_checkpoint_dependencies" else part for part in place)


def _name(file: Hdf5, place: Place) -> str:
    """Later releases note each layer's name; before, there is only its group's."""
    steps = [place[: end + 1] for end, part in enumerate(usual(place)) if part != "layers"]
    return "/".join(file.text((*step, "vars"), "name") or step[-1] for step in steps)
