"""Random networks, inputs and states. Every gate gets weights of its own, so that a mix-up of gates shows."""

from dataclasses import replace

import numpy as np

from leanlstm.compress import prune_map, quantise_map
from leanlstm.compress.narrow import cut
from leanlstm.compress.prune import block_diagonal
from leanlstm.compress.quantise import quantise
from leanlstm.core import LSTM, Cell, Dense, Diagonal, LinearMap, Network, State, maps_of, with_maps
from leanlstm.core.network import gates_of
from leanlstm.core.variant import Variant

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


def random_cp(rng, outputs, inputs, precision, rank, gates=4):
    shared = random_factor(rng, outputs // gates, rank, precision)
    last = quantise(Dense(shared.matrix(), each_gate=gates), shared.precision)
    return LinearMap((random_factor(rng, rank, inputs, precision), Diagonal(normal(rng, gates, rank)), last))


def random_network(
    rng,
    inputs=5,
    hidden=19,
    layers=2,
    *,
    precision="float32",
    directions=FORWARD,
    projection=None,
    ranks=(None,),
    cp=0.0,
    kind=LSTM,
):
    """Each map draws its rank from `ranks`, where None stands for a single factor; `cp` is the chance of CP."""
    outputs = projection or hidden

    def linear(rows, columns, gates=0):
        rank = ranks[rng.integers(len(ranks))]
        if gates and rank and cp and rng.random() < cp:
            return random_cp(rng, rows, columns, precision, rank, gates)
        return random_map(rng, rows, columns, precision, rank)

    def cell(width, reverse):
        gates = kind.gate_count
        maps = linear(gates * hidden, width, gates), linear(gates * hidden, outputs, gates)
        bias, last = 0.5 * normal(rng, gates * hidden), linear(outputs, hidden) if projection else None
        own_bias = 0.5 * normal(rng, hidden) if kind.has_recurrent_bias else None
        return Cell(*maps, bias, last, reverse, kind=kind, recurrent_bias=own_bias)

    widths = [inputs] + [outputs * len(directions)] * (layers - 1)
    return Network(tuple(tuple(cell(width, reverse) for reverse in directions) for width in widths))


def deepened(rng, network, width):
    """An H-LSTM of the same sizes, in float32."""

    def cell(old):
        maps = (random_map(rng, 4 * width, each.inputs) for each in (old.input, old.recurrent))
        gate = LinearMap((block_diagonal(random_factor(rng, 4 * old.hidden, width).values),))
        return Cell(*maps, 0.5 * normal(rng, 4 * width), old.projection, old.reverse, gate, old.bias)

    return Network(tuple(tuple(map(cell, layer)) for layer in network.layers))


def varied(rng, network, activations=None, *, clip=None, peepholes=False, coupled=False):
    """Each cell gets that variant, with peepholes of its own."""

    def cell(old):
        weights = 0.5 * normal(rng, 3, old.hidden) if peepholes else None
        return replace(old, variant=Variant(activations or old.kind.activations, clip, weights, coupled))

    return Network(tuple(tuple(map(cell, layer)) for layer in network.layers))


def narrowed(rng, network):
    """Each layer keeps a random number of random units, in float32."""
    width, directions = network.layers[0][0].hidden, len(network.layers[0])
    counts = rng.integers(1, width + 1, len(network.layers)).repeat(directions)
    names = [name for name, _ in network.cells()]
    return cut(network, {name: np.sort(rng.permutation(width)[:n]) for name, n in zip(names, counts, strict=True)})


def rounded(rng, network, precision, densities=(None,)):
    """Each map draws its density from `densities`, where None leaves it whole."""
    maps = {}
    for name, found in maps_of(network).items():
        if density := densities[rng.integers(len(densities))]:
            found = prune_map(found, density, gates=gates_of(network)[name])
        maps[name] = quantise_map(found, precision if isinstance(precision, str) else str(rng.choice(precision)))
    return with_maps(network, maps)


def with_table(network, table):
    """`table` on the input maps of the first layer."""
    first = tuple(replace(cell, input=replace(cell.input, table=table)) for cell in network.layers[0])
    return Network((first, *network.layers[1:]))


def with_shared_projections(network):
    """Each input map begins as the recurrent map before it, where their shapes allow."""
    for index in range(1, len(network.layers)):
        name, cell = list(network.cells())[index]
        given, (own, *rest) = network.layers[index - 1][0].recurrent.factors, cell.input.factors
        if len(network.layers[index]) == 1 and len(given) > 1 and rest and given[0].outputs == own.outputs:
            network = with_maps(network, {f"{name}.input": LinearMap((replace(given[0]), *rest))})
    return network


def random_state(rng, network, batch):
    return tuple(0.5 * normal(rng, *shape) for shape in network.state_shapes(batch))


def flat(result):
    """A result of `run` as a list of y, h and any c, each with the batch on axis 1."""
    y, state = result
    return [y, *State.of(*state).arrays]


def rows_of(result, rows):
    y, *state = (array[:, rows] for array in flat(result))
    return y, tuple(state)


def assert_same(found, expected):
    """Two results of `run` hold the very same numbers."""
    for name, (one, other) in zip("yhc", zip(flat(found), flat(expected), strict=True), strict=False):
        np.testing.assert_array_equal(one, other, err_msg=name, strict=True)


def assert_close(found, expected, tolerance=1e-5):
    for name, (one, other) in zip("yhc", zip(flat(found), flat(expected), strict=True), strict=False):
        assert one.shape == other.shape
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, err_msg=name, equal_nan=False)


def assert_same_factor(found, expected):
    assert type(found) is type(expected)
    for field, value in vars(expected).items():
        if isinstance(value, Dense):
            assert_same_factor(getattr(found, field), value)
        else:
            np.testing.assert_array_equal(getattr(found, field), value, strict=True)


def assert_same_map(found, expected):
    for one, other in zip(found.factors, expected.factors, strict=True):
        assert_same_factor(one, other)
    np.testing.assert_array_equal(found.table, expected.table, strict=True)


def assert_same_part(found, expected):
    assert type(found) is type(expected)
    if not isinstance(expected, Network):
        assert_same_map(found.map, expected.map)
        np.testing.assert_array_equal(found.bias, expected.bias, strict=True)
        assert (found.preview is None) == (expected.preview is None)
        if expected.preview is not None:
            assert_same_map(found.preview.map, expected.preview.map)
            assert found.preview.exact == expected.preview.exact
        return
    for (name, one), (expected_name, other) in zip(found.cells(), expected.cells(), strict=True):
        assert (name, one.kind) == (expected_name, other.kind)
        assert list(one.maps()) == list(other.maps())
        for field in ("bias", "recurrent_bias", "gate_bias", "places", "width"):
            np.testing.assert_array_equal(getattr(one, field), getattr(other, field), strict=True)
        assert (one.variant is None) == (other.variant is None)
        for field, value in vars(other.variant).items() if other.variant else ():
            np.testing.assert_array_equal(getattr(one.variant, field), value, strict=True)
        for role, linear_map in other.maps().items():
            assert_same_map(one.maps()[role], linear_map)
