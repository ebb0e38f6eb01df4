"""Random networks, inputs and states. Every gate gets weights of its own, so that a mix-up of gates shows."""

import numpy as np

from leanlstm.compress.quantise import quantise
from leanlstm.core import Cell, Dense, LinearMap, Network

FORWARD, REVERSE, BOTH = (False,), (True,), (False, True)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_factor(rng, outputs, inputs, precision="float32"):
    """`precision` is a name, or several to draw one from. Rows differ in size, so that a mix-up of scales shows."""
    sizes = rng.uniform(0.5, 1.5, (outputs, 1)) / np.sqrt(inputs)
    values = (rng.uniform(-1, 1, (outputs, inputs)) * sizes).astype(np.float32)
    return quantise(Dense(values), precision if isinstance(precision, str) else str(rng.choice(precision)))


def random_map(rng, outputs, inputs, precision="float32", rank=None):
    if rank is None:
        return LinearMap((random_factor(rng, outputs, inputs, precision),))
    return LinearMap((random_factor(rng, rank, inputs, precision), random_factor(rng, outputs, rank, precision)))


def random_network(
    rng, inputs=5, hidden=19, layers=2, *, precision="float32", directions=FORWARD, projection=None, ranks=(None,)
):
    """Each map draws its rank from `ranks`, where None stands for a single factor."""
    outputs = projection or hidden

    def linear(rows, columns):
        return random_map(rng, rows, columns, precision, ranks[rng.integers(len(ranks))])

    def cell(width, reverse):
        maps = linear(4 * hidden, width), linear(4 * hidden, outputs)
        return Cell(*maps, 0.5 * normal(rng, 4 * hidden), linear(outputs, hidden) if projection else None, reverse)

    widths = [inputs] + [outputs * len(directions)] * (layers - 1)
    return Network(tuple(tuple(cell(width, reverse) for reverse in directions) for width in widths))


def random_state(rng, network, batch):
    return tuple(0.5 * normal(rng, *shape) for shape in network.state_shapes(batch))


def flat(result):
    """(y, (h, c)) as a list of three arrays, each with the batch on axis 1."""
    y, (h, c) = result
    return [y, h, c]


def rows_of(result, rows):
    y, h, c = (array[:, rows] for array in flat(result))
    return y, (h, c)


def assert_same(found, expected):
    """Two results of `run` hold the very same numbers."""
    for name, one, other in zip("yhc", flat(found), flat(expected), strict=True):
        np.testing.assert_array_equal(one, other, err_msg=name, strict=True)


def assert_close(found, expected, tolerance=1e-5):
    for name, one, other in zip("yhc", flat(found), flat(expected), strict=True):
        assert one.shape == other.shape
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, err_msg=name, equal_nan=False)


def assert_same_map(found, expected):
    for one, other in zip(found.factors, expected.factors, strict=True):
        np.testing.assert_array_equal(one.values, other.values, strict=True)
        np.testing.assert_array_equal(one.scales, other.scales, strict=True)


def assert_same_part(found, expected):
    assert type(found) is type(expected)
    if not isinstance(expected, Network):
        assert_same_map(found.map, expected.map)
        np.testing.assert_array_equal(found.bias, expected.bias, strict=True)
        return
    for (name, one), (expected_name, other) in zip(found.cells(), expected.cells(), strict=True):
        assert name == expected_name
        assert list(one.maps()) == list(other.maps())
        np.testing.assert_array_equal(one.bias, other.bias, strict=True)
        for role, linear_map in other.maps().items():
            assert_same_map(one.maps()[role], linear_map)
