"""Einstein's sums in a graph's operators. A product with a constant is a linear layer, in groups if need be."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from string import ascii_letters

import numpy as np

from leanlstm.core import Affine, LinearMap
from leanlstm.graph.builder import GraphBuilder
from leanlstm.graph.layers import sizes


def einsum(g: GraphBuilder, name: str, equation: str, operands: Sequence[int], ranks: Sequence[int] = ()) -> int:
    """The `ranks` of the operands matter only beside an ellipsis."""
    if "..." in equation and not ranks:
        ranks = list(map(g.rank, operands))
    terms, result = _spelled_out(equation, ranks or [0] * len(operands))
    pairs = sorted(zip(terms, operands, strict=True), key=lambda pair: pair[1] in g.constants)
    known: dict[str, int] = {}  # the size of each letter, as a vector of one
    for letters, each in pairs:
        for axis, letter in enumerate(letters):
            size = sizes(g, each, axis, axis + 1)
            known[letter] = g("where", g("equal", size, [1]), known[letter], size) if letter in known else size
    arranged = partial(_arranged, g, known)
    own, x = pairs.pop(0)

    def needed_after(at: int) -> str:
        return result + "".join(letters for place, (letters, _) in enumerate(pairs) if place != at)

    while pairs:  # the product with the fewest axes comes first
        at = min(range(len(pairs)), key=lambda at: len({*own, *pairs[at][0]} & {*needed_after(at)}))
        later, (other, y) = needed_after(at), pairs.pop(at)
        both, inner = ("".join(c for c in own if c in other and (c in later) == kept) for kept in (True, False))
        left, right = ("".join(c for c in a if c not in b and c in later) for a, b in ((own, other), (other, own)))
        weights = g.constants.get(y)
        shape = {} if weights is None or not g.is_real(y) else dict(zip(other, weights.shape, strict=True))
        if weights is not None and shape.keys() == {*both, *inner, *right} and right and min(weights.shape) > 1:
            matrix = weights.transpose(list(map(other.index, both + right + inner)))
            matrix = matrix.reshape(-1, math.prod(map(shape.__getitem__, inner)))
            part = Affine(LinearMap.of(matrix), groups=math.prod(map(shape.__getitem__, both)))
            x, own = g.add_affine(name, part, arranged(x, own, *left, both + inner)), left + both + right
        else:
            x, own = (
                g("matmul", arranged(x, own, *both, left, inner), arranged(y, other, *both, inner, right)),
                both + left + right,
            )
        x = g("reshape", x, _shape(g, known, *own), [1])
    return arranged(x, own, *result)


def _arranged(g: GraphBuilder, known: Mapping[str, int], x: int, letters: str, *groups: str) -> int:
    """With an axis for each group. What is in none is summed."""
    wanted, x = "".join(groups), g("expand", x, _shape(g, known, *letters))
    if summed := [at for at, letter in enumerate(letters) if letter not in wanted]:
        x = g("sum", x, summed)
    x = g("transpose", x, [*map(letters.index, wanted), *summed]) if letters else x
    return g("reshape", x, _shape(g, known, *groups), [1])


def _shape(g: GraphBuilder, known: Mapping[str, int], *groups: str) -> int:
    products = [reduce(partial(g, "multiply"), map(known.__getitem__, each), g.constant([1])) for each in groups]
    return g("concatenate", g.constant(0), *products) if products else g.constant(np.zeros(0, np.int64))


def _spelled_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with new ones for an ellipsis."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    spare, terms = "".join(letter for letter in ascii_letters if letter not in equation), given.split(",")
    counts = [max(rank - len(term) + 3, 0) * ("..." in term) for term, rank in zip(terms, ranks, strict=True)]
    terms = [term.replace("...", spare[:count][::-1]) for term, count in zip(terms, counts, strict=True)]
    if any(len(set(term)) < len(term) for term in terms):
        raise ValueError("the engine takes no diagonal")
    once = sorted(letter for letter, count in Counter(given).items() if count == 1 and letter.isalpha())
    return terms, (result if arrow else "..." + "".join(once)).replace("...", spare[: max(counts)][::-1])
