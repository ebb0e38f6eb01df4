"""Gives a timed call other values each time, so that nothing which remembers an answer can look fast."""

from collections.abc import Callable, Iterable
from itertools import cycle, product

import numpy as np

from leanlstm.core.arrays import Array

PLACES = 256  # with each one's value in each other's place, that is more inputs than a race makes calls


def changing(call: Callable[[], object], inputs: Iterable[object]) -> Callable[[], object]:
    """`call` reads the arrays among `inputs`. While it runs, one value of the most varied one is another of its own.

    So ids stay ids, and the sizes and the work stay those of the request.
    """
    arrays = [each for each in inputs if isinstance(each, np.ndarray) and each.dtype.kind in "fiu"]
    found = [(array.flat, _places(array)) for array in arrays if array.flags.writeable]
    if not (found := [each for each in found if len(each[1]) > 1]):
        return call
    flat, places = max(found, key=lambda each: len(each[1]))
    own = [(place, flat[place]) for place in np.random.default_rng().permutation(places).tolist()]
    changes = cycle(product(own, own))

    def changed() -> object:
        (_, value), (place, earlier) = next(changes)
        flat[place] = value
        try:
            return call()
        except Exception:  # the model may insist on an order, as of lengths or times
            flat[place] = earlier
            return call()
        finally:
            flat[place] = earlier

    return changed


def _places(array: Array) -> Array:
    """One for each of some distinct values. Zero and the commonest value may be padding, which decides the work."""
    step = array.size // PLACES | 1
    values, first, counts = np.unique(array.flat[::step], return_index=True, return_counts=True)
    return step * first[(values != 0) & (counts < max(counts.max(initial=0), 2))]
