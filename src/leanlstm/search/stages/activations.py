"""Decides whether lossy plans also take fast activations. The checks of those plans then cover them."""

from collections.abc import Callable
from dataclasses import replace

from leanlstm.core import Network, qualified
from leanlstm.search.frontier import WORTHWHILE, Option
from leanlstm.search.sites import EXACT, Selection
from leanlstm.search.state import SearchState

HARMLESS = 0.25  # of a plan's own distance; adding that much to it moves its error by a tenth


def with_fast_activations(search: SearchState, rungs: list[Option], distance: Callable[[], float]) -> list[Option]:
    """The `rungs`, which get faster, each with fast activations if those gain enough and harm it little.

    `distance` measures the working model as the rungs were measured.
    """
    sized = search.sized
    networks = {name: part for name, part in sized.parts.items() if isinstance(part, Network)}
    cells = {qualified(name, key, "recurrent"): cell for name, each in networks.items() for key, cell in each.cells()}
    names = [name for name, cell in cells.items() if cell.variant is None and sized.sites[name].checked]

    def faster(selection: Selection) -> Selection:
        return {**selection, **{name: replace(selection.get(name, EXACT), activations="fast") for name in names}}

    saved = sized.seconds(sized.exact) - sized.seconds(faster(sized.exact))
    if not search.job.allows("activations") or search.job.standard_onnx or saved < WORTHWHILE * rungs[-1].seconds:
        return rungs
    search.host.use(sized.fitter.parts(faster(sized.exact)))
    with search.clock.step("distance"):
        added = distance()
    changed = [Option(each.seconds - saved, each.distance + added, faster(each.selection)) for each in rungs]
    # The rungs that are too accurate to hide it in are followed by the fastest of them with it.
    plain = sum(not added <= HARMLESS * each.distance for each in rungs)
    return rungs[:plain] + changed[max(plain - 1, 0) :]
