"""Live streams of a saved Model in real time: through `step` in one process, and through examples/serve.py on Ray.

    python benchmarks/serving.py MODEL CALL.npz --seconds-a-frame 0.032

CALL.npz holds the inputs of one call. Each stream's frames fall due at its own phase, and a frame's latency counts from
then. The number of streams rises until the 99th percentile passes the length of a frame. Run it where there is only
loopback, as with `unshare --map-root-user --net sh -c 'ip link set lo up && ...'`.
"""

import argparse
import asyncio
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy
from report import ROOT, heading, table

import leanlstm

SECONDS, PORT = 8, 8000


def in_process(model: leanlstm.Model, call: dict[str, np.ndarray], period: float, count: int) -> np.ndarray:
    streams, total, done, found = [model.stream() for _ in range(count)], int(SECONDS / period) * count, 0, []
    start = time.perf_counter()
    while done < total:
        due = min(int((time.perf_counter() - start) / period * count) + 1, done + min(count, 256), total)
        if ready := range(done, due):
            inputs = {name: np.stack([x] * len(ready)) if x.ndim else x for name, x in call.items()}
            model.step([streams[at % count] for at in ready], **inputs)
            found.append(time.perf_counter() - start - np.array(ready) * period / count)
            done = due
    return np.concatenate(found)


async def over_http(call: dict[str, np.ndarray], period: float, count: int) -> np.ndarray:
    async def client(start: float) -> list[float]:
        (reader, writer), state, found = await asyncio.open_connection("127.0.0.1", PORT), {}, []
        for due in start + np.arange(0, SECONDS, period):
            await asyncio.sleep(due - time.perf_counter())
            body = safetensors.numpy.save(call | state)
            writer.write(f"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
            if b" 200 " not in (head := await reader.readuntil(b"\r\n\r\n")):
                raise RuntimeError(head.decode())
            answer = await reader.readexactly(int(head.lower().partition(b"content-length:")[2].split()[0]))
            state = {name: x for name, x in safetensors.numpy.load(answer).items() if name.startswith("state/")}
            found.append(time.perf_counter() - due)
        writer.close()
        return found

    starts = time.perf_counter() + 0.1 + period * np.arange(count) / count
    return np.concatenate(await asyncio.gather(*map(client, starts)))


def is_up(call: dict[str, np.ndarray]) -> bool:
    try:
        return bool(len(asyncio.run(over_http(call, 1, 1))))
    except (OSError, RuntimeError):
        return False


def most_streams(latencies: Callable[[int], np.ndarray], count: int, period: float) -> list[str]:
    held = [f"under {count}", "", ""]
    while (found := np.quantile(latencies(count), [0.5, 0.99]))[1] < period:
        held, count = [f"{count:,}", *(f"{1e3 * each:.1f}" for each in found)], count * 5 // 4
    return held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("call", type=lambda path: dict(np.load(path)))
    parser.add_argument("--seconds-a-frame", type=float, required=True, dest="period")
    parser.add_argument("--first", type=int, default=64, help="the streams to begin with in one process")
    args = parser.parse_args()
    model, call, period = leanlstm.load(args.model), args.call, args.period
    rows = [["`step`, on one core", *most_streams(lambda n: in_process(model, call, period, n), args.first, period)]]
    with subprocess.Popen([sys.executable, ROOT / "examples" / "serve.py", args.model, "--port", str(PORT)]) as server:
        try:
            while not is_up(call):
                if server.poll() is not None:
                    sys.exit("the server did not start")
                time.sleep(1)
            held = most_streams(lambda count: asyncio.run(over_http(call, period, count)), 4, period)
            rows.append(["Ray Serve, with one replica", *held])
        finally:
            server.terminate()
    print(heading(1), table(["through", "streams", "median, ms", "99th percentile, ms"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
