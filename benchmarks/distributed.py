"""Two workers in network namespaces of their own, joined by a limited link. It needs root, `ip` and `tc`.

    python benchmarks/distributed.py FOLDER NAME ... [--links 100mbit 1gbit unlimited] [--rivals ours]

All contestants are `fit`, with the same kernels, optimiser and batches. Figures leave out the time of validation.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import suite
import torch
from report import heading, table

import leanlstm

BURSTS = {"100mbit": "32kb", "1gbit": "256kb", "unlimited": None}  # a smaller burst would cost a third of the rate
CONTESTANTS = {
    "dense DDP": {"decompose": False},
    "PowerSGD": {"decompose": False, "compress": True},
    "ours": {},
    "ours, compress=True": {"compress": True},
}
SPACES = [f"leanlstm-{os.getpid()}-{rank}" for rank in (0, 1)]


@contextmanager
def link(rate: str) -> Iterator[None]:
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    try:
        for space in SPACES:
            run(f"ip netns add {space}")
        run(f"ip link add wire netns {SPACES[0]} type veth peer name wire netns {SPACES[1]}")
        for rank, space in enumerate(SPACES):
            run(f"ip -n {space} address add 10.0.0.{rank + 1}/24 dev wire")
            for device in ("lo", "wire"):
                run(f"ip -n {space} link set {device} up")
            if BURSTS[rate]:
                run(f"tc -n {space} qdisc add dev wire root tbf rate {rate} burst {BURSTS[rate]} latency 400ms")
        yield
    finally:
        for space in SPACES:
            subprocess.run(["ip", "netns", "delete", space], check=False)


def counters() -> list[float]:
    """Seconds, CPU seconds, and the bytes that this worker has sent."""
    return [time.monotonic(), time.process_time(), int(Path("/sys/class/net/wire/statistics/tx_bytes").read_text())]


class Share:
    def __init__(self, workload: Any) -> None:
        self.workload = workload

    def __iter__(self) -> Iterator[Any]:
        return islice(self.workload.batches("train"), int(os.environ["RANK"]), None, 2)


def work(workload: Any, contestant: str) -> dict[str, Any]:
    """The counters at each validation, with its score, and at the end."""
    history = []

    def used() -> list[float]:
        return [now - then for now, then in zip(counters(), start, strict=True)]

    def score(model: torch.nn.Module) -> float:
        before = used()
        history.append([value := suite.validation_score(workload, model), *before])
        for index, after in enumerate(used()[:2]):
            start[index] += after - before[index]
        return value

    random.seed(0)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    torch.distributed.init_process_group("gloo")  # so that both have loaded their data when the clock starts
    model, start = workload.build(), counters()
    options = {"epochs": workload.epochs, "score": score, **CONTESTANTS[contestant]}
    model = leanlstm.nn.fit(model, Share(workload), workload.loss, **options)
    found = {"history": history, "whole": used(), "test": workload.score(model, "test")}
    torch.distributed.destroy_process_group()
    return found


def compete(folder: Path, name: str, contestant: str) -> dict[str, Any]:
    """Worker 0's findings, with CPU seconds and bytes summed over both."""
    workers = []
    for rank, space in enumerate(SPACES):
        place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}
        environment = os.environ | place | {"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"}
        command = ["ip", "netns", "exec", space, sys.executable, __file__, folder, name, "--work", contestant]
        workers.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
    first, second = (json.loads(worker.communicate()[0]) for worker in workers)
    for mine, theirs in zip([first["whole"], *first["history"]], [second["whole"], *second["history"]], strict=True):
        mine[-2:] = mine[-2] + theirs[-2], mine[-1] + theirs[-1]
    return first


def compare(folder: Path, name: str, workload: Any, rate: str, rivals: list[str]) -> Iterator[list[str]]:
    """The goal is the best validation metric of dense DDP, less what counts as no loss."""
    for contestant in ["dense DDP", *rivals]:
        found = compete(folder, name, contestant)
        best = max(score for score, *_ in found["history"])
        if contestant == "dense DDP":
            goal, dense = best - suite.allowed_loss(workload, best), found["test"]
        reached = next(
            ([f"{s:.1f}", f"{cpu:.1f}"] for score, s, cpu, _ in found["history"] if score >= goal), ["never"] * 2
        )
        seconds, cpu, sent = found["whole"]
        within = "yes" if suite.share_of_limit(workload, dense, found["test"]) <= 1 else "no"
        whole = [f"{seconds:.1f}", f"{cpu:.1f}", f"{sent / 1e6:,.0f}", f"{best:.4f}", f"{found['test']:.4f}", within]
        print(*(row := [name, rate, contestant, *reached, *whole]), sep=", ", file=sys.stderr)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    suite.add_arguments(parser)
    parser.add_argument("--links", nargs="+", choices=BURSTS, default=list(BURSTS))
    parser.add_argument("--rivals", nargs="+", choices=list(CONTESTANTS)[1:], default=["PowerSGD", "ours"])
    parser.add_argument("--work", choices=CONTESTANTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    workloads, names = suite.open_suite(parser, args)
    if args.work:
        print(json.dumps(work(workloads.load(names[0])[0], args.work)))
        return
    rows = []
    for name in names:
        for rate in args.links:
            with link(rate):
                rows += compare(args.folder, name, workloads.WORKLOADS[name], rate, args.rivals)
    header = ["workload", "link", "", "to the goal, s", "CPU s", "whole run, s", "CPU s", "MB sent"]
    print(heading(1), table([*header, "best validation score", "test metric", "no loss"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
