"""Streams, threads, forks and quotas: an engine inside a server."""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fresh_process import run_python
from random_networks import BOTH, REVERSE, assert_same, normal, random_network

from leanlstm import Engine
from leanlstm.core import PRECISIONS, State
from leanlstm.runtime import usable_cores

linux_only = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux's affinity and /proc")
two_cores = pytest.mark.skipif(usable_cores() < 2, reason="needs two cores, or no worker starts")

# Enough work for a call to use its workers.
LARGE = """
        import os, time
        import numpy as np
        from random_networks import assert_same, normal, random_network
        from leanlstm import Engine
        rng = np.random.default_rng(0)
        network, x = random_network(rng, 64, 256), normal(rng, 30, 4, 64)
        def tasks():
            return set(os.listdir("/proc/self/task"))
"""


@pytest.fixture
def engine(rng):
    return Engine(random_network(rng, precision=PRECISIONS))


def test_steps_with_and_without_a_batch_equal_one_run(engine, rng):
    x, bare, batched = normal(rng, 5, 1, 5), engine.stream(), engine.stream()
    assert_same((np.stack([bare.step(frame) for frame in x[:, 0]])[:, None], bare.state), engine.run(x))
    assert_same((np.stack([batched.step(frame) for frame in x]), batched.state), engine.run(x))


def test_a_stream_can_be_copied_restored_and_reset(engine, rng):
    first, second, stream = normal(rng, 3, 2, 5), normal(rng, 4, 2, 5), engine.stream()
    start = stream.run(first)
    branch, state = stream.copy(), stream.state
    expected = stream.run(second)
    for saved in (branch, state, branch):
        stream.restore(saved)
        np.testing.assert_array_equal(stream.run(second), expected)
    np.testing.assert_array_equal(branch.run(second), expected)
    stream.reset()
    np.testing.assert_array_equal(stream.run(first), start)
    stream.reset([0])
    y = stream.run(second)
    np.testing.assert_array_equal(y[:, 0], engine.run(second)[0][:, 0])
    np.testing.assert_array_equal(y[:, 1], expected[:, 1])


@pytest.mark.parametrize("directions", [BOTH, REVERSE])
def test_a_network_that_looks_ahead_refuses_to_stream(rng, directions):
    with pytest.raises(ValueError, match="bidirectional or reverse"):
        Engine(random_network(rng, directions=directions)).stream()


@pytest.mark.parametrize("threads", [1, 2])
def test_streams_on_two_threads_equal_their_solo_runs_while_one_resets(rng, threads):
    engine, inputs = Engine(random_network(rng, 64, 256), threads=threads), normal(rng, 2, 40, 8, 1, 64)

    def serve(blocks, resets):
        stream, outputs = engine.stream(), []
        for block in blocks:
            outputs.append(stream.run(block))
            if resets:
                stream.reset()
        return np.stack(outputs)

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(serve, inputs, [False, True]))
    np.testing.assert_array_equal(together, list(map(serve, inputs, [False, True])))


def test_64_clients_join_and_leave_one_batch(engine, rng):
    solo = [engine.stream() for _ in range(64)]
    states = [engine.run(normal(rng, 0, 1, 5))[1]] * 64
    for _ in range(12):
        present = rng.permutation(64)[: rng.integers(1, 65)]
        restarting, frames = rng.random(len(present)) < 0.2, normal(rng, 1, len(present), 5)
        y, state = engine.run(frames, State.join(states[client] for client in present).reset(restarting))
        for row, client in enumerate(present):
            states[client] = state.take(row)
            if restarting[row]:
                solo[client].reset()
            np.testing.assert_array_equal(y[0, row], solo[client].step(frames[0, row]))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_of_engines_streams_and_states_give_the_same_bits(engine, rng, duplicate):
    x, stream = normal(rng, 4, 2, 5), engine.stream()
    stream.run(x)
    assert_same(duplicate(engine).run(x, duplicate(stream.state)), engine.run(x, stream.state))
    np.testing.assert_array_equal(duplicate(stream).run(x), stream.run(x))


def test_a_pickled_engine_runs_in_a_new_process_without_torch(engine, rng, tmp_path):
    x, path = normal(rng, 4, 2, 5), tmp_path / "engine.pickle"
    path.write_bytes(pickle.dumps((engine, x, engine.run(x))))
    code = """
        import pathlib, pickle, sys
        from random_networks import assert_same
        engine, x, expected = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        assert_same(engine.run(x), expected)
        print("torch" in sys.modules)
    """
    assert run_python(code, path).strip() == "False"


@linux_only
@two_cores
@pytest.mark.parametrize("busy", [False, True], ids=["after use", "during use"])
def test_a_forked_child_finishes_with_the_same_answer(busy):
    code = f"""{LARGE}
        import signal, threading
        engine, done = Engine(network, threads=2), threading.Event()
        expected = engine.run(x)
        def keep_busy():
            while {busy} and not done.is_set():
                engine.run(x)
        threading.Thread(target=keep_busy).start()
        for _ in range(5):
            if os.fork() == 0:
                signal.alarm(20)
                os._exit(0 if np.array_equal(engine.run(x)[0], expected[0]) else 1)
            print(os.wait()[1])
        done.set()
        assert_same(engine.run(x), expected)
    """
    assert run_python(code).split() == ["0"] * 5


@linux_only
@pytest.mark.parametrize("cores", [1, pytest.param(2, marks=two_cores)])
def test_no_more_threads_start_than_affinity_allows(cores):
    code = f"""{LARGE}
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:{cores}])
        before = tasks()
        assert_same(Engine(network, threads=64).run(x), Engine(network).run(x))
        print(len(tasks() - before))
    """
    assert int(run_python(code)) == cores - 1


@linux_only
@two_cores
def test_idle_workers_sleep_while_torch_runs():
    code = f"""{LARGE}
        import torch
        engine, before = Engine(network, threads=2), tasks()
        expected = engine.run(x)
        (worker,) = tasks() - before
        def state():
            return open(f"/proc/self/task/{{worker}}/stat").read().rsplit(")")[-1].split()[0]
        torch.set_num_threads(2)
        torch.ones(256, 256) @ torch.ones(256, 256)
        for _ in range(500):
            if state() == "S":
                break
            time.sleep(0.01)
        print(*(time.sleep(0.01) or state() for _ in range(5)))
        assert_same(engine.run(x), expected)
    """
    assert run_python(code).split() == ["S"] * 5


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "garbage"}, 64),
        ("0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "800000 100000"}, 2),
        ("0::/not/mounted", {"cpu.max": "300000 100000"}, 3),
        ("4:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "200000", "cpu/job/cpu.cfs_period_us": "100000"}, 2),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("4:cpu:/docker/a1/job", {"cpu/job/cpu.cfs_quota_us": "300000", "cpu/job/cpu.cfs_period_us": "100000"}, 3),
        ("0::/pod/app", {"pod/app/cpu.max": "max 100000", "app/cpu.max": "100000 100000"}, 64),
        ("", {}, 64),
    ],
)
def test_a_quota_on_a_large_host_is_respected(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{key}": files[key] for key in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores
