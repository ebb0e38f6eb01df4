"""examples/serve.py with the speaker encoder's LSTM, on our engine and on PyTorch, driven from a second process.

    python benchmarks/serving.py FOLDER

FOLDER is as for speaker.py. Requests of one window arrive at random times, whether or not earlier ones have been
answered, and each one's latency counts from when it was due.
"""

import argparse
import asyncio
import multiprocessing
import socket
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import speaker
import torch
import uvicorn
from report import heading, table

import leanlstm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

LIMIT, SECONDS = 0.05, 5
RATES = (10, 25, 50, 75, 100, 150, 200, 300, 400, 500, 600, 800)


class OnPyTorch:
    def __init__(self, lstm: torch.nn.LSTM) -> None:
        self.lstm, self.state = lstm, None

    def stream(self) -> "OnPyTorch":
        return OnPyTorch(self.lstm)

    @torch.inference_mode()
    def run(self, frames: np.ndarray) -> np.ndarray:
        y, self.state = self.lstm(torch.from_numpy(frames), self.state)
        return y.numpy()


def serve(listener: socket.socket, folder: Path, saved: Path | None) -> None:
    from serve import create_app

    torch.set_num_threads(1)
    engine = OnPyTorch(speaker.load(folder)[0].lstm) if saved is None else leanlstm.load(saved)
    uvicorn.Server(uvicorn.Config(create_app(engine, 40), log_level="error", timeout_keep_alive=60)).run([listener])


async def latencies(port: int, body: bytes, rate: float, seconds: float) -> np.ndarray:
    message = f"POST /run HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def one(due: float) -> float:
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
        writer.write(message)
        if b" 200 " not in (head := await reader.readuntil(b"\r\n\r\n")):
            raise RuntimeError(head.decode())
        await reader.readexactly(4 * 256)
        idle.append((reader, writer))
        return time.monotonic() - due

    tasks = []
    for due in time.monotonic() + np.random.default_rng(0).exponential(1 / rate, int(rate * seconds)).cumsum():
        await asyncio.sleep(due - time.monotonic())
        tasks.append(asyncio.create_task(one(due)))
    found = np.array(await asyncio.gather(*tasks))
    for _, writer in idle:
        writer.close()
    return found


def ramp(folder: Path, saved: Path | None, body: bytes) -> list[str]:
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(1024)
        server = multiprocessing.get_context("spawn").Process(target=serve, args=(listener, folder, saved), daemon=True)
        server.start()
        port, found, held = listener.getsockname()[1], {}, 0
        asyncio.run(latencies(port, body, 20, 1))
        for rate in RATES:
            found[rate] = np.quantile(asyncio.run(latencies(port, body, rate, SECONDS)), [0.5, 0.99])
            held = rate if found[rate][1] < LIMIT else held
            if held < rate >= 100:
                break
        server.terminate()
        server.join()
    return [*(f"{1e3 * each:,.1f}" for each in found[100]), str(held)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    torch.set_num_threads(1)
    model, calibration, test = speaker.load(folder)
    with tempfile.TemporaryDirectory() as work:
        saved = Path(work, "fast.safetensors")
        leanlstm.save(leanlstm.optimize(model, calibration.split(1), max_error=0.04, minutes=1).model, saved)
        body = test[0].numpy().astype("<f4").tobytes()
        rows = [[name, *ramp(folder, file, body)] for name, file in {"PyTorch": None, "leanlstm": saved}.items()]
    header = ["server on", "median at 100 a second, ms", "99th percentile", "highest rate with that under 50 ms"]
    print(heading(1), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
