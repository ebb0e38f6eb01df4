"""Serves a saved Model over HTTP: one model for all clients, and a stream for each. It needs starlette and uvicorn.

    python serve.py fast.safetensors [--port 8000]

    POST   /run            inputs in, outputs out; any state starts afresh, and nothing is remembered
    POST   /streams/NAME   the same, going on from this client's earlier calls
    DELETE /streams/NAME   forgets the client

A body is safetensors, with each array under the name of its input or output. A file that holds only a recurrent layer
is served too: bodies are then little-endian float32, frame after frame, and the answer is the last step's output.
There is no authentication, so it listens on loopback.
"""

import argparse
import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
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


class ModelService:
    def __init__(self, model: leanlstm.Model) -> None:
        self.model = model
        self.shown = [port.name for port in model.outputs if port.name not in model.state] or list(model.state)

    def open(self) -> Any:
        return self.model.stream() if self.model.state else self.model

    def answer(self, stream: Any, body: bytes) -> bytes:
        inputs = safetensors.numpy.load(body)
        require_finite(*inputs.values())
        outputs = stream(**inputs)
        return safetensors.numpy.save(dict(zip(self.shown, outputs if self.shown[1:] else [outputs], strict=True)))


class LayerService:
    def __init__(self, engine: Any, inputs: int) -> None:
        self.open, self.inputs = engine.stream, inputs

    def answer(self, stream: Any, body: bytes) -> bytes:
        if not body or len(body) % (4 * self.inputs):
            raise ValueError(f"the body must be whole frames of {self.inputs} float32 values, not {len(body)} bytes")
        frames = np.frombuffer(body, "<f4").astype(np.float32).reshape(-1, self.inputs)
        require_finite(frames)
        return stream.run(frames)[-1].astype("<f4").tobytes()


def require_finite(*arrays: np.ndarray) -> None:
    if not all(np.isfinite(each).all() for each in arrays):
        raise ValueError("the input holds NaN or infinity, which would stay in the stream")


async def read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BYTES:
            raise HTTPException(413, f"send at most {MOST_BYTES} bytes at a time")
    return bytes(body)


def create_app(model: Any, inputs: int | None = None) -> Starlette:
    """`inputs` are the features of a frame, for a recurrent layer alone."""
    service = ModelService(model) if inputs is None else LayerService(model, inputs)
    service.open()  # refuses what cannot stream now, and not in the first request
    clients: dict[str, Client] = {}
    cores = ThreadPoolExecutor(os.cpu_count())  # the engine releases the GIL

    def client_named(name: str) -> Client:
        if name not in clients and len(clients) >= MOST_CLIENTS:
            for idle in [key for key, each in clients.items() if time.monotonic() - each.seen > IDLE_SECONDS]:
                del clients[idle]
            if len(clients) >= MOST_CLIENTS:
                raise HTTPException(503, "there are too many streams; try again later")
        client = clients[name] = clients.get(name) or Client(service.open())
        client.seen = time.monotonic()
        return client

    async def run(request: Request) -> Response:
        body, name = await read_body(request), request.path_params.get("name")
        client = Client(service.open()) if name is None else client_named(name)
        try:
            async with client.turn:
                answer = await asyncio.get_running_loop().run_in_executor(cores, service.answer, client.stream, body)
        except (ValueError, TypeError, KeyError, safetensors.SafetensorError) as error:
            raise HTTPException(400, str(error)) from None
        return Response(answer, media_type="application/octet-stream")

    async def forget(request: Request) -> Response:
        return Response(status_code=204 if clients.pop(request.path_params["name"], None) else 404)

    routes = [Route(path, run, methods=["POST"]) for path in ("/run", "/streams/{name}")]
    return Starlette(routes=[*routes, Route("/streams/{name}", forget, methods=["DELETE"])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a file that leanlstm.save wrote")
    parser.add_argument("--name", help="which recurrent layer, to serve that alone")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    model = leanlstm.load(args.model, name=args.name)
    app = create_app(model, None if isinstance(model, leanlstm.Model) else model.network.inputs)
    uvicorn.run(app, host=args.host, port=args.port, access_log=False)


if __name__ == "__main__":
    main()
