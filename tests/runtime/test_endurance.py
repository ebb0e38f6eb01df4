import numpy as np
import pytest
from fresh_process import run_python

from leanlstm import Engine, Recipe
from leanlstm.machine.shapes import Shape


@pytest.mark.parametrize("precision", ["float32", "int8", "dynamic"])
def test_a_thousand_interleaved_streams_each_equal_their_solo_run(precision, rng):
    engine = Engine(Shape(7, 40, 2, 1, 1).random_network(rng), Recipe(precision=precision))
    x = rng.standard_normal((1000, 12, 7), np.float32)
    streams, outputs = [engine.stream() for _ in x], [[] for _ in x]
    for client in rng.permutation(np.repeat(np.arange(1000), 12)):
        outputs[client].append(streams[client].step(x[client, len(outputs[client])]))
    assert np.array_equal(outputs, [engine.stream().run(frames) for frames in x])


def test_memory_is_flat_over_ten_million_steps():
    run_python(
        """
        import resource, numpy as np
        from leanlstm import Engine
        from leanlstm.machine.shapes import Shape

        rng = np.random.default_rng(0)
        stream = Engine(Shape(4, 16, 1, 1, 1).random_network(rng)).stream()
        block, peaks = rng.standard_normal((20, 4), np.float32), []
        for _ in range(10):
            for _ in range(50_000):  # a million steps in 100,000 calls, as a leak would grow with the calls
                stream.run(block[:19])
                y = stream.step(block[19])
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        assert peaks[-1] <= 1.01 * peaks[0], peaks
        assert np.isfinite(y).all() and y.any()
        """
    )
