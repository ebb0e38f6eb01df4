"""Serves live streams of a saved Model over HTTP, on Ray Serve. It needs ray[serve].

    python serve.py fast.safetensors [--replicas 2] [--port 8000]

Post a frame to / as safetensors, with each array under the name of its input. The answer holds the outputs, and the
stream's state under names that begin with "state/". Send that state back with the next frame. No replica remembers a
stream, so any of them can go on with it. A frame whose replica was lost gets the status 408, or one of 500 or more, and
is simply sent again.

It joins the cluster that RAY_ADDRESS names, or starts one. There is no authentication, so it listens on loopback.
"""

import argparse
import os
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import numpy as np
import ray
import safetensors.numpy
from ray import serve
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

import leanlstm

STATE, MOST_BYTES, MOST_TOGETHER = "state/", 8 << 20, 64
MOST_SECONDS = 5  # Ray now and then never answers a request whose replica dies under it
BAD_INPUT = (ValueError, TypeError, KeyError, safetensors.SafetensorError)


@dataclass
class Frame:
    stream: Any
    inputs: dict[str, np.ndarray]


@serve.deployment(
    max_ongoing_requests=4 * MOST_TOGETHER, health_check_period_s=1, logging_config={"enable_access_log": False}
)
class Streams:
    def __init__(self, model: leanlstm.Model) -> None:
        self.model = model
        self.shown = [port.name for port in model.outputs if port.name not in model.state] or list(model.state)

    async def __call__(self, request: Request) -> Response:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MOST_BYTES:
                return PlainTextResponse(f"send at most {MOST_BYTES} bytes at a time", 413)
        try:
            arrays = safetensors.numpy.load(bytes(body))
            state = {name.removeprefix(STATE): arrays.pop(name) for name in list(arrays) if name.startswith(STATE)}
            frame = Frame(self.model.stream(**state), arrays)
        except BAD_INPUT as error:
            return PlainTextResponse(str(error), 400)
        return await self.answer_ready(frame)

    @serve.batch(max_batch_size=MOST_TOGETHER, batch_wait_timeout_s=0)
    async def answer_ready(self, frames: list[Frame]) -> list[Response]:
        alike, answers = defaultdict(list), {}
        for at, frame in enumerate(frames):
            alike[frozenset((name, x.dtype, x.shape) for name, x in frame.inputs.items())].append(at)
        for group in alike.values():
            answers.update(zip(group, self.step([frames[at] for at in group]), strict=True))
        return [answers[at] for at in range(len(frames))]

    def step(self, frames: list[Frame]) -> list[Response]:
        inputs = {name: np.stack([each.inputs[name] for each in frames]) for name in frames[0].inputs}
        try:
            # Alone, a frame that lacks an axis is refused, where `step` would give it to all.
            if len(frames) == 1 or any(len(each.shape or ()) >= inputs[each.name].ndim for each in self.given(inputs)):
                return [self.alone(each) for each in frames]
            outputs = self.named(self.model.step([each.stream for each in frames], **inputs))
        except BAD_INPUT:  # no state has changed, and one client's mistake must not fail the others
            return [self.alone(each) for each in frames]
        return [answer({name: y[at] for name, y in outputs.items()}, each) for at, each in enumerate(frames)]

    def alone(self, frame: Frame) -> Response:
        try:
            return answer(self.named(frame.stream(**frame.inputs)), frame)
        except BAD_INPUT as error:
            return PlainTextResponse(str(error), 400)

    def given(self, inputs: dict[str, np.ndarray]) -> list[Any]:
        return [port for port in self.model.inputs if port.name in inputs]

    def named(self, outputs: Any) -> dict[str, np.ndarray]:
        return dict(zip(self.shown, outputs if self.shown[1:] else [outputs], strict=True))


def answer(outputs: dict[str, np.ndarray], frame: Frame) -> Response:
    arrays = {name: np.asarray(y) for name, y in outputs.items()}
    arrays |= {STATE + name: array for name, array in frame.stream.state.items()}
    return Response(safetensors.numpy.save(arrays), media_type="application/octet-stream")


def start(model: leanlstm.Model, replicas: int, port: int, *, blocking: bool = False) -> None:
    model.stream()  # refuses what cannot stream now, and not in the first request
    serve.start(http_options={"host": "127.0.0.1", "port": port, "request_timeout_s": MOST_SECONDS})
    serve.run(Streams.options(num_replicas=replicas).bind(model), blocking=blocking)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Model with state, as leanlstm.save wrote it")
    parser.add_argument("--replicas", type=int, default=1, help="each takes a core")
    parser.add_argument("--port", type=int, default=8000)
    args = parser.parse_args()
    model = leanlstm.load(args.model)
    on_loopback = {} if os.environ.get("RAY_ADDRESS") else {"address": "local", "_node_ip_address": "127.0.0.1"}
    ray.init(include_dashboard=False, **on_loopback)
    start(model, args.replicas, args.port, blocking=True)


if __name__ == "__main__":
    main()
