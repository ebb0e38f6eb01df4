"""What an engine holds, and what a call needs beside its input and output."""

import sys
import tracemalloc

import numpy as np
import pytest
from fresh_process import run_python
from random_networks import normal, random_network

from leanlstm import Engine, Recipe
from leanlstm.machine.shapes import Shape

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size from /proc")

RESIDENT = """
        import sys
        import numpy as np
        from random_networks import random_network
        from leanlstm import Engine
        def peak():
            return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmHWM"))
"""


@pytest.mark.parametrize(("inputs", "hidden"), [(1, 128), (40, 128), (128, 128), (129, 129), (257, 130), (40, 256)])
def test_an_int8_engine_holds_at_most_30_percent_from_128_units_up(isa, rng, inputs, hidden):
    shape = Shape(inputs, hidden, layers=1, steps=1, batch=1)
    held = Engine(shape.random_network(rng), Recipe(precision="int8")).nbytes
    assert 0.25 <= held / (4 * shape.weights) <= 0.30


def test_an_engine_keeps_no_other_copy_of_its_weights(rng):
    network = random_network(rng, 256, 256, 1)
    tracemalloc.start()
    engine = Engine(network, Recipe(precision="int8"))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 0.1 * engine.nbytes  # the packed ones are the extension's


@linux_only
@pytest.mark.parametrize(("precision", "threads", "lengths"), [("float32", 1, False), ("int8", 2, True)])
def test_working_memory_does_not_grow_with_the_sequence(precision, threads, lengths):
    code = f"""{RESIDENT}
        engine = Engine(random_network(np.random.default_rng(0), 8, 32, 3, precision="{precision}"), threads={threads})
        x = np.ones((100_000, 4, 8), np.float32)
        def run(steps):
            return engine.run(x[:steps], lengths=[steps - 1] * 4 if {lengths} else None)[0]
        run(10_000)
        before = peak()
        y = run(100_000)
        print(peak() - before - y.nbytes * 9 // 10, y.nbytes)
    """
    growth, one_layer = map(int, run_python(code).split())
    assert growth < one_layer / 8


def test_a_stream_with_out_allocates_no_array(rng):
    """Python's own small objects, such as the tuple of a shape, are all that is left."""
    engine, block = Engine(random_network(rng, 64, 128, precision="int8")), normal(rng, 20, 16, 64)
    stream, out = engine.stream(), np.empty((20, 16, 128), np.float32)
    _, state = engine.run(block)
    stream.run(block, out=out)
    tracemalloc.start()
    returned = stream.run(block, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2048 < min(state.h.nbytes, block[0].nbytes)
    assert returned is out
    np.testing.assert_array_equal(out, engine.run(block, state)[0])


@linux_only
def test_a_stream_with_out_touches_no_new_memory_in_native_code_either():
    """With these settings glibc maps and unmaps each sizeable allocation anew, so each costs page faults."""
    code = f"""{RESIDENT}
        import ctypes, resource
        M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3
        for setting in (M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 0)
        stream = Engine(random_network(np.random.default_rng(0), 64, 128, precision="int8")).stream()
        block, out = np.ones((64, 16, 64), np.float32), np.empty((64, 16, 128), np.float32)
        stream.run(block, out=out)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(50):
            stream.run(block, out=out)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    assert int(run_python(code)) < 25


@linux_only
def test_memory_that_training_keeps_for_reuse_makes_room_for_arrays_of_another_size():
    code = f"""{RESIDENT}
        from leanlstm.runtime.training import aligned
        before = peak()
        for mib in (24, 16, 8, 4):
            arrays = [aligned(mib, 1 << 18, zeroed=True) for _ in range(24 // mib)]
            del arrays
        print(peak() - before)
    """
    assert 20 << 20 < int(run_python(code)) < 30 << 20
