import json
from dataclasses import asdict, replace

import pytest

from leanlstm.core import PRECISIONS
from leanlstm.machine import Level, Machine, cache, measure, probe, roofline_seconds, system
from leanlstm.machine.shapes import SHAPES, Shape
from leanlstm.runtime import active_instruction_set, cores, instruction_sets, usable_cores

FIXED = Machine(
    cpu="a fixed machine",
    instruction_set="avx2",
    cores=2,
    threads=1,
    caches={"L1": 1000, "L2": 100_000},
    levels=(Level("L1", 1000, 100e9), Level("L2", 100_000, 50e9), Level("memory", None, 10e9)),
    multiply_adds_per_second={"float32": 40e9, "float16": 40e9, "int8": 160e9, "int4": 120e9},
    seconds_per_unit_step=1e-9,
    seconds_per_step=1e-8,
    seconds_per_call=1e-6,
)


@pytest.fixture
def measurements(monkeypatch, tmp_path):
    """An empty cache, and the list of thread counts for which `probe` had to measure."""
    made = []
    monkeypatch.setenv("LEANLSTM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_known", {})
    monkeypatch.setattr(cache, "measure", lambda threads: made.append(threads) or FIXED)
    return made


def test_a_machine_survives_json():
    assert Machine.from_json(FIXED.to_json()) == FIXED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seconds_per_step": 0}, "seconds_per_step must be a positive number"),
        ({"cores": "two"}, "cores must be a positive number"),
        ({"multiply_adds_per_second": {"float32": 1}}, "rate of float16"),
        ({"levels": []}, "end with memory"),
        ({"levels": [{"name": "memory", "nbytes": None, "bytes_per_second": float("nan")}]}, "rate of memory"),
        ({"colour": "red"}, "colour"),
    ],
)
def test_an_impossible_machine_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Machine.from_json(json.dumps(asdict(FIXED) | change))


def test_weights_are_read_from_the_fastest_levels_that_hold_them():
    assert [FIXED.level_for(nbytes).name for nbytes in (1000, 1001, 10**9)] == ["L1", "L2", "memory"]
    assert FIXED.seconds_to_read(500) == pytest.approx(500 / 100e9)
    assert FIXED.seconds_to_read(300_000) == pytest.approx(1000 / 100e9 + 99_000 / 50e9 + 200_000 / 10e9)


def test_the_roofline_is_bandwidth_for_one_row_arithmetic_for_many_and_activations_for_few_units(rng):
    shape = Shape(inputs=100, hidden=100, layers=2, steps=1, batch=1)
    network, narrow = shape.random_network(rng), replace(shape, inputs=1, hidden=2).random_network(rng)
    assert roofline_seconds(FIXED, network, 1, 1) == pytest.approx(FIXED.seconds_to_read(4 * shape.weights))
    assert roofline_seconds(FIXED, network, 10, 64) == pytest.approx(640 * shape.weights / 40e9)
    assert roofline_seconds(FIXED, narrow, 10, 64) == pytest.approx(640 * 4 * FIXED.seconds_per_unit_step)


def test_a_shape_counts_the_weights_of_its_network(rng):
    network = SHAPES["tagger"].random_network(rng)
    counted = sum(found.multiply_adds for _, cell in network.cells() for found in cell.maps().values())
    assert counted == SHAPES["tagger"].weights


@pytest.mark.parametrize(
    ("reported", "threads"),
    [({}, 1), ({"L1": 32 << 10, "L2": 1 << 20, "L3": 300 << 20}, 2), ({"L1": 128 << 10, "L2": 16 << 20}, 1)],
    ids=["nothing reported", "a whole socket's L3", "a large L2 and no L3"],
)
def test_any_system_can_be_measured(monkeypatch, reported, threads):
    monkeypatch.setattr(measure, "cache_sizes", lambda: reported)
    monkeypatch.setattr(measure, "SECONDS_PER_RATE", 0.002)
    monkeypatch.setattr(measure, "MOST_WEIGHTS", 32 << 20)
    machine = measure.measure(threads)
    assert (machine.caches, machine.threads, machine.cores) == (reported, threads, usable_cores())
    assert machine.instruction_set == active_instruction_set().name
    assert tuple(machine.multiply_adds_per_second) == PRECISIONS
    assert [level.name for level in machine.levels if level.name != "L3"] == ["L1", "L2", "memory"]
    assert Machine.from_json(machine.to_json()) == machine


def test_cache_sizes_come_from_sysfs_or_are_unknown(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "CACHE_INFO", tmp_path)
    monkeypatch.setattr(system, "CPU_INFO", tmp_path / "absent")
    monkeypatch.setattr(system, "_sysctl", lambda _: "")
    assert system.cache_sizes() == {}
    assert system.cpu_name()
    for index, entry in enumerate(["Data 1 48K", "Instruction 1 32K", "Unified 2 2M", "Unified 3 ?", "Unified"]):
        (tmp_path / f"index{index}").mkdir()
        for name, text in zip(["type", "level", "size"], entry.split(), strict=False):
            (tmp_path / f"index{index}" / name).write_text(text + "\n")
    assert system.cache_sizes() == {"L1": 48 << 10, "L2": 2 << 20}


def test_a_machine_is_measured_once_for_this_process_and_the_next(measurements):
    first = probe()
    assert probe() == first == replace(FIXED, cores=usable_cores())
    cache._known.clear()
    assert probe() == first
    assert measurements == [1]
    probe(refresh=True)
    assert measurements == [1, 1]


def test_another_cpu_instruction_set_version_or_thread_count_is_measured_anew(measurements, monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    monkeypatch.setenv("LEANLSTM_ISA", "portable")
    probe()
    if not (usable := [name for name, each in instruction_sets().items() if each.supported and name != "portable"]):
        pytest.skip("only the portable kernels run here")
    monkeypatch.setenv("LEANLSTM_ISA", usable[0])
    probe()
    for source in ("cpu_name", "package_version"):
        monkeypatch.setattr(cache, source, lambda: "another")
        probe()
    probe(2)
    assert measurements == [1, 1, 1, 1, 2]


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe", b"[]", b"{}", b'{"levels": 3}', FIXED.to_json().encode()[:-9]])
def test_a_damaged_cache_is_measured_again_and_mended(measurements, damage):
    first = probe()
    (file,) = cache.cache_folder().iterdir()
    file.write_bytes(damage)
    cache._known.clear()
    assert probe() == first
    assert Machine.from_json(file.read_text()) == FIXED


def test_an_unwritable_cache_is_harmless(measurements):
    cache.cache_folder().write_text("a file, where the folder should be")
    assert probe() == probe()
    assert measurements == [1]


def test_the_cache_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("LEANLSTM_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_folder() == tmp_path / "leanlstm"


@pytest.mark.parametrize("threads", [0, 1.5, True])
def test_threads_are_checked(threads):
    with pytest.raises((TypeError, ValueError), match="threads"):
        probe(threads)
