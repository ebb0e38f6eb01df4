"""Dynamic precision: the detector in the kernel, and its memory in the state."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from engine_cases import BATCHES, SEEDS, WIDTHS, assert_matches_reference, pack_with_any_schedule, watching_for_ties
from hypothesis import given, settings
from hypothesis import strategies as st
from random_networks import BOTH, FORWARD, assert_same, assert_same_part, narrowed, normal, random_network

import leanlstm
from leanlstm import Engine, Recipe
from leanlstm.compress import rewrite_part
from leanlstm.core import State, reference, with_maps
from leanlstm.core.maps.detector import (
    COUNT,
    PEAK,
    PHASE,
    PROFILE,
    STABLE,
    STEPS,
    WIDE_STEPS,
    Detector,
    memory_shape,
    share_at_four_bits,
    watch,
)
from leanlstm.search.detectors import with_detector

RESTLESS = Detector(margin=0.1, profile_steps=2, stable_steps=3, peak_steps=2, peaks=7)
CHOICES = [{}, {"forced": 0.5}, {"gate": 2}, {"gate": 3}]


def dynamic(network, detector=RESTLESS):
    network = rewrite_part(network, Recipe("dynamic"))
    return with_maps(
        network, {f"{name}.recurrent": with_detector(cell.recurrent, detector) for name, cell in network.cells()}
    )


def assert_same_with_memory(found, expected):
    assert_same(found, expected)
    np.testing.assert_array_equal(found[1].detector, expected[1].detector, strict=True)


def test_a_unit_goes_from_profile_to_stable_to_peak_and_back():
    memory, phases = np.zeros(memory_shape(1, 1, 1), np.float32)[0], []
    for c in (0, 1, 1.05, 1.2, 0.5, 0.5, 0.5, 0.5, 7, 9, 0, 0, 0):
        memory = watch(RESTLESS, memory, np.array([[c]]))
        phases.append(memory[0, PHASE, 0])
    assert phases == [
        PROFILE,
        STABLE,
        STABLE,
        PEAK,
        STABLE,
        STABLE,
        STABLE,
        PROFILE,
        PROFILE,
        STABLE,
        PEAK,
        PEAK,
        PROFILE,
    ]


@settings(max_examples=25)
@given(WIDTHS, BATCHES, st.none() | st.just(5), st.none() | st.just(7), st.sampled_from(CHOICES), SEEDS)
def test_every_step_equals_the_reference(isa, hidden, batch, rank, projection, choice, seed):
    """Each step starts from the engine's state, so that a value on a threshold cannot spoil the later ones."""
    rng = np.random.default_rng(seed)
    network = random_network(rng, 5, hidden, 1, directions=BOTH, projection=projection, ranks=(rank,))
    network, state = dynamic(network, replace(RESTLESS, **choice)), None
    engine = Engine(network)
    assert_same_part(engine.network, network)
    for x in normal(rng, 7, 1, batch, 5):
        found = engine.run(x, state)
        assert_matches_reference(found, network, x, state)
        before = np.zeros_like(found[1].detector) if state is None else state.detector
        for index, (_, cell) in enumerate(network.cells()):
            np.testing.assert_array_equal(
                found[1].detector[index], watch(cell.dynamic.detector, before[index], found[1].c[index])
            )
        state = found[1]


def test_the_candidate_gate_at_eight_bits_errs_less_than_a_random_quarter(rng, tmp_path):
    network, x = random_network(rng, 5, 64, 1), normal(rng, 40, 4, 5)
    leanlstm.save(Engine(dynamic(network, Detector(gate=2))), tmp_path / "fixed")
    engines = leanlstm.load(tmp_path / "fixed"), Engine(dynamic(network, Detector(forced=0.75)))
    fixed, random = (np.linalg.norm(each.run(x)[0] - reference.run(network, x)[0]) for each in engines)
    assert fixed < 0.8 * random
    with pytest.raises(ValueError, match="gate must be a whole number from 0 to 3"):
        Detector(gate=4)


def test_a_whole_sequence_equals_the_reference_and_uses_both_precisions(isa, rng):
    network, x = dynamic(narrowed(rng, random_network(rng, 5, 40, 2))), normal(rng, 12, 16, 5)
    y, state = Engine(network).run(x)
    with watching_for_ties(16) as near:
        expected, end = reference.run(network, x)
    assert (~near).any()
    np.testing.assert_allclose(y[:, ~near], expected[:, ~near], atol=1e-5)
    np.testing.assert_array_equal(
        *(each.detector[:, ~near][:, :, [PHASE, COUNT, STEPS, WIDE_STEPS]] for each in (state, end))
    )
    assert 0.2 < share_at_four_bits(state.detector) < 0.95


@settings(max_examples=20)
@given(WIDTHS, BATCHES, st.sampled_from([FORWARD, BOTH]), st.data())
def test_a_row_depends_on_no_other_row_and_on_no_schedule(isa, hidden, batch, directions, data):
    rng = np.random.default_rng(data.draw(SEEDS))
    network = dynamic(random_network(rng, 5, hidden, 2, directions=directions))
    x, mask = normal(rng, 9, batch, 5), rng.random((9, batch)) < 0.8
    y, state = whole = Engine(network).run(x, mask=mask)
    assert_same_with_memory(pack_with_any_schedule(network, 3, data).run(x, mask=mask), whole)
    assert_same_with_memory(Engine(network).run(x[:, -1:], mask=mask[:, -1:]), (y[:, -1:], state.take(-1)))


def test_chunks_streams_copies_and_joined_states_change_no_bit(isa, rng):
    engine, x = Engine(dynamic(random_network(rng, 5, 40, 2))), normal(rng, 20, 3, 5)
    whole, (start, state) = engine.run(x), engine.run(x[:7])
    rejoined = pickle.loads(pickle.dumps(State.join([state.take([0]), state.take([1, 2])])))
    rest, end = engine.run(x[7:], rejoined)
    assert_same_with_memory((np.concatenate([start, rest]), end), whole)

    stream = engine.stream()
    steps = [stream.step(frame)[None] for frame in x[:5]]
    branch = stream.copy()
    stream.run(x)
    assert_same_with_memory((np.concatenate([*steps, branch.run(x[5:])]), branch.state), whole)


def test_a_bare_pair_or_a_reset_restarts_the_detector(rng):
    engine, x = Engine(dynamic(random_network(rng, 5, 40, 1))), normal(rng, 9, 2, 5)
    _, state = engine.run(x)
    assert engine.run(x, tuple(state))[1].detector[:, :, STEPS].max() == 9
    assert engine.run(x, state.reset(0))[1].detector[0, :, STEPS, 0].tolist() == [9, 18]
    assert engine.run(x, State.join([tuple(state.take(0)), state.take(1)]))[1].detector[0, :, STEPS, 0].tolist() == [
        9,
        18,
    ]
    with pytest.raises(ValueError, match="the state's detector must be"):
        engine.run(x, State.of(*state, state.detector[:, :1]))


@pytest.mark.parametrize("share", [0.0, 0.25, 0.75, 1.0])
def test_a_forced_share_is_met(rng, share):
    engine = Engine(dynamic(random_network(rng, 5, 128, 1), Detector(forced=share)))
    assert share_at_four_bits(engine.run(normal(rng, 200, 1, 5))[1].detector) == pytest.approx(share, abs=0.04)


def test_it_comes_back_from_a_file(rng, tmp_path):
    network = dynamic(random_network(rng, 5, 19, 2))
    leanlstm.save(Engine(network), tmp_path / "dynamic.safetensors")
    assert_same_part(leanlstm.load(tmp_path / "dynamic.safetensors").network, network)


@pytest.mark.parametrize("options", [{"density": 0.5}, {"rank": 4, "decomposition": "cp"}])
def test_what_it_cannot_be_combined_with_is_refused(options):
    with pytest.raises(ValueError, match="dynamic precision combines with SVD"):
        Recipe("dynamic", **options)
