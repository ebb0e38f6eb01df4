"""Serves a saved LSTM over HTTP: one engine for all clients, and a stream for each. It needs starlette and uvicorn.

    python serve.py fast.safetensors [--port 8000]

    POST   /run            frames in, the last step's output out; nothing is remembered
    POST   /streams/NAME   the same, going on from this client's earlier frames
    DELETE /streams/NAME   forgets the client

Bodies are little-endian float32, frame after frame. There is no authentication, so it listens on loopback.
"""

import argparse
import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import leanlstm

MOST_BYTES = 8 << 20
MOST_CLIENTS = 10_000
IDLE_SECONDS = 600  # once the server is full, a client that has been silent this long is forgotten


@dataclass
class Client:
    stream: Any
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # a stream belongs to one thread at a time
    seen: float = field(default_factory=time.monotonic)


async def read_frames(request: Request, inputs: int) -> np.ndarray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            raise HTTPException(413, f"send at most {MOST_BYTES} bytes at a time")
    if not body or len(body) % (4 * inputs):
        raise HTTPException(400, f"the body must be whole frames of {inputs} float32 values, not {len(body)} bytes")
    frames = np.frombuffer(body, "<f4").astype(np.float32).reshape(-1, inputs)
    if not np.isfinite(frames).all():
        raise HTTPException(400, "the frames hold NaN or infinity, which would stay in the stream")
    return frames


def create_app(engine: Any, inputs: int) -> Starlette:
    clients: dict[str, Client] = {}
    cores = ThreadPoolExecutor(os.cpu_count())  # the engine releases the GIL

    def client_named(name: str) -> Client:
        if name not in clients and len(clients) >= MOST_CLIENTS:
            for idle in [key for key, each in clients.items() if time.monotonic() - each.seen > IDLE_SECONDS]:
                del clients[idle]
            if len(clients) >= MOST_CLIENTS:
                raise HTTPException(503, "there are too many streams; try again later")
        client = clients[name] = clients.get(name) or Client(engine.stream())
        client.seen = time.monotonic()
        return client

    async def run(request: Request) -> Response:
        frames, name = await read_frames(request, inputs), request.path_params.get("name")
        client = Client(engine.stream()) if name is None else client_named(name)
        async with client.turn:
            outputs = await asyncio.get_running_loop().run_in_executor(cores, client.stream.run, frames)
        return Response(outputs[-1].astype("<f4").tobytes(), media_type="application/octet-stream")

    async def forget(request: Request) -> Response:
        return Response(status_code=204 if clients.pop(request.path_params["name"], None) else 404)

    routes = [Route(path, run, methods=["POST"]) for path in ("/run", "/streams/{name}")]
    return Starlette(routes=[*routes, Route("/streams/{name}", forget, methods=["DELETE"])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a file that leanlstm.save wrote")
    parser.add_argument("--name", help="which LSTM, if the file holds several")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    engine = leanlstm.load(args.model, name=args.name)
    engine.stream()  # refuses a bidirectional network now, and not in the first request
    uvicorn.run(create_app(engine, engine.network.inputs), host=args.host, port=args.port, access_log=False)


if __name__ == "__main__":
    main()
