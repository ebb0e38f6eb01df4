"""`fit` under torchrun, on loopback. Starting workers is slow, so one start runs many jobs."""

import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import worker_jobs
from torch import nn
from torch.nn.functional import cross_entropy

from leanlstm.nn.distributed.bandwidth import Compression, Costs

JOBS = (
    "threads unequal nothing_to_compress unbroken measured pruned rounded rounded_unbroken rounded_resumed "
    "compressed_otherwise settled mismatched damaged given_up stalled drawn own_group"
)


def torchrun(folder, jobs, workers=2, restarts=0, machines=1, port=0, hosts=True):
    options = f"--nproc-per-node={workers} --max-restarts={restarts} --local-addr=127.0.0.1 --monitor-interval=0.1"
    meeting = f"--nnodes={machines} --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{port} --rdzv-conf=is_host={hosts}"
    command = [sys.executable, "-m", "torch.distributed.run", *options.split(), *meeting.split(), worker_jobs.__file__]
    environment = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    done = subprocess.run(
        [*command, folder, *jobs.split()], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def results(folder, job, workers=2):
    return [json.loads((folder / f"{job}-{rank}.json").read_text()) for rank in range(workers)]


def weights(folder, job, workers=2):
    first, *others = results(folder, job, workers)
    assert isinstance(first, dict), first
    assert all(other == first for other in others)
    return {key: torch.tensor(values) for key, values in first.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    with pytest.raises(ZeroDivisionError):
        worker_jobs.drawn(folder)
    (folder / "log").write_text(torchrun(folder, JOBS))
    return folder


@pytest.mark.parametrize("job", ["unequal", "own_group"])
def test_unequal_shares_give_the_gradients_of_one_process(folder, job):
    first, second = worker_jobs.tagged_shares()
    torch.manual_seed(0)
    model = worker_jobs.Tagger()
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in 2 * [0, 1, 2]:
        together = [first[step], *second[step : step + 1]]
        logits = torch.cat([model(x).mT.flatten(0, 1) for x, _ in together])
        optimizer.zero_grad()
        cross_entropy(logits, torch.cat([y.flatten() for _, y in together])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.testing.assert_close(weights(folder, job), dict(model.state_dict()), rtol=0, atol=2e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the names of threads from /proc")
def test_gloos_threads_end_with_the_call(folder):
    """One that is left can abort the process as it exits, and torchrun then starts a finished job again."""
    within, after = weights(folder, "threads")["counts"].T
    assert within.all()
    assert not after.any()


def test_a_bucket_with_nothing_to_compress(folder):
    assert weights(folder, "nothing_to_compress")


@pytest.mark.parametrize("job", ["unbroken", "measured", "pruned", "rounded_unbroken", "compressed_otherwise"])
def test_workers_end_with_the_same_small_model(folder, job):
    found = weights(folder, job)
    if job == "pruned":
        assert (found["lstm.weight_hh_l0"] == 0).float().mean() > 0.6
    else:
        assert "lstm.weight_hh_l0_up" in found
    assert found["unused"].eq(1).all()


def test_four_bits_teach_what_whole_gradients_do(folder):
    found = weights(folder, "rounded")
    assert not found.pop("unused").any()
    for name, (apart, moved) in found.items():
        assert 0 < apart < 0.15 * moved, name


def test_a_job_in_four_bits_resumes_to_the_bit(folder):
    assert results(folder, "rounded_resumed") == results(folder, "rounded_unbroken")


def test_a_plateau_at_low_rank_does_not_slow_the_factors(folder):
    whole, rounded, compressed = weights(folder, "settled")["rates"]
    switch = len(whole) // 4
    assert rounded.equal(whole)
    assert whole[:switch].max() == compressed[switch:].max()
    assert (whole[switch:].argmax(), compressed[switch:].argmax()) == (1, 3)  # only slowed factors rise quickly


def test_a_new_worker_shares_only_the_generators_that_were_seeded_alike(folder):
    first, second = (each["draws"] for each in results(folder, "drawn"))
    assert first[0] != second[0]
    assert first[1] == second[1]


def test_only_the_leader_reports(folder):
    log = (folder / "log").read_text()
    assert log.count("Mbit/s") - log.count("gives 10 Mbit/s") == 2  # one job measures, and decides for each phase
    assert "gives 10 Mbit/s, and an exchange takes 0.10 ms: gradients are sent in four bits" in log
    assert log.count("pruned: ") == 1
    assert "find_unused_parameters" not in log


@pytest.mark.parametrize(
    ("job", "messages"),
    [
        ("mismatched", ["epochs is 2 in worker 0, and 3 in worker 1"] * 2),
        ("damaged", ["FormatError: cannot resume from"] * 2),
        ("given_up", ["another worker has died", "ZeroDivisionError"]),
        ("stalled", ["has not answered within 4 s", "another worker has died"]),
    ],
)
def test_failures_reach_every_worker(folder, job, messages):
    for found, message in zip(results(folder, job), messages, strict=True):
        assert message in found


def test_kills_around_the_switch_change_nothing(folder):
    log = torchrun(folder, "killed", restarts=3)
    assert (folder / "start-3").exists()
    assert [line.split("at step ")[1] for line in log.splitlines() if "resumed" in line] == [
        "3 of 28",
        "7 of 28",
        "16 of 28",
    ]
    assert results(folder, "killed") == results(folder, "unbroken")


def test_two_agents_go_on_after_each_has_lost_its_worker(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ThreadPoolExecutor() as pool:
        log = "".join(pool.map(lambda hosts: torchrun(folder, "killed_twice", 1, 4, 2, port, hosts), (True, False)))
    assert log.count("resumed") == len(list(folder.glob("death-*"))) == 2
    assert results(folder, "killed_twice") == results(folder, "unbroken")


def test_another_number_of_workers_goes_on(folder, tmp_path, capsys):
    shutil.copy(folder / "given-up", tmp_path)
    shutil.copy(folder / "rounded-midway", tmp_path)
    assert "at step 7 of 20" in torchrun(tmp_path, "taken_up rounded_taken_up", workers=3)
    alone = worker_jobs.taken_up(folder)
    assert "at step 19 of 52" in capsys.readouterr().err
    data = worker_jobs.Shuffled()
    untrained, alone_score = data.score(worker_jobs.Remembering().eval()), data.score(alone)
    for job in "taken_up", "rounded_taken_up":
        alone.load_state_dict(weights(tmp_path, job, 3))
        assert min(alone_score, data.score(alone)) > untrained


def test_compression_is_chosen_where_it_saves_time():
    gradients = [torch.empty(1024, 256), torch.empty(1024, 7), torch.empty(1024), torch.empty(())]
    slow, fair, fast = (Costs(1e-4, 32 / rate, 1e-4, 2e-9) for rate in (1e8, 1e9, 2e10))
    assert 1.5 < slow.least_rate(gradients) < 1.74
    assert 50 < fair.least_rate(gradients) < 51.2
    assert fast.least_rate(gradients) is None
    assert slow._replace(exchange=0.05).least_rate(gradients) is None


def test_four_bits_are_chosen_unless_the_workers_are_many():
    gradients = [torch.empty(1024, 256), torch.empty(1024), torch.empty(())]
    slow, fair, fast = (Costs(1e-4, 32 / rate, 1e-4, 3e-9) for rate in (1e8, 1e9, 2e10))
    assert slow.choice(gradients, 2) == slow.choice(gradients, 8) == fair.choice(gradients, 2) == (None, True)
    assert slow.choice(gradients, 9) == (slow.least_rate(gradients), False)
    assert fast.choice(gradients, 2) == fast.choice(gradients, 9) == slow.choice(gradients[1:], 2) == Compression()
    assert slow._replace(exchange=0.05).choice(gradients, 2) == Compression()
