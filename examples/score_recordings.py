"""Scores a folder of recordings with a voice detector, on Ray Data. It needs ray[data].

    python score_recordings.py vad.safetensors RECORDINGS RESULTS [--workers 2]

The detector has the inputs of Silero's, and the recordings are WAV files of 16-bit mono at 16 kHz. RESULTS gets Parquet
files with a row for each recording: its path, and the chance of speech in each of its frames. It joins the cluster that
RAY_ADDRESS names, or starts one. On a cluster, every machine must see both folders.
"""

import argparse
import io
import os
import wave
from typing import Any

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import numpy as np
import pyarrow as pa
import ray

import leanlstm

CONTEXT, FRAME, RATE, TOGETHER = 64, 512, 16000, 32


def samples_of(path: str, content: bytes) -> np.ndarray:
    """With silence before the first frame, and to the end of the last."""
    try:
        with wave.open(io.BytesIO(content)) as file:
            if file.getparams()[:3] != (1, 2, RATE):
                raise wave.Error("it has another format")
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
    except (wave.Error, EOFError) as error:
        raise ValueError(f"{path} is no WAV file of 16-bit mono at 16 kHz: {error}") from None
    return np.pad(samples, (CONTEXT, -len(samples) % FRAME))


class Detector:
    def __init__(self, model: leanlstm.Model) -> None:
        self.model = model

    def __call__(self, batch: dict[str, Any]) -> pa.Table:
        recordings = list(map(samples_of, batch["path"], batch["bytes"]))
        streams = [self.model.stream() for _ in recordings]
        chances = [np.empty(len(each) // FRAME, np.float32) for each in recordings]
        for frame in range(max(map(len, chances))):
            live = [at for at, each in enumerate(chances) if frame < len(each)]
            x = np.stack([recordings[at][None, frame * FRAME :][:, : CONTEXT + FRAME] for at in live])
            found = self.model.step([streams[at] for at in live], input=x, sr=np.array(RATE))
            for at, chance in zip(live, found.ravel(), strict=True):
                chances[at][frame] = chance
        return pa.table({"path": list(batch["path"]), "speech": pa.array(chances, pa.list_(pa.float32()))})


def score(model: leanlstm.Model, recordings: str, results: str, workers: int) -> None:
    files = ray.data.read_binary_files(os.path.abspath(recordings), include_paths=True)
    pool = ray.data.ActorPoolStrategy(size=workers)
    scores = files.map_batches(Detector, fn_constructor_args=[model], batch_size=TOGETHER, compute=pool)
    scores.write_parquet(os.path.abspath(results), mode="error")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "model", "recordings", "results":
        parser.add_argument(name)
    parser.add_argument("--workers", type=int, default=1, help="each takes a core, and reading takes another")
    args = parser.parse_args()
    model = leanlstm.load(args.model)
    on_loopback = {} if os.environ.get("RAY_ADDRESS") else {"address": "local", "_node_ip_address": "127.0.0.1"}
    ray.init(include_dashboard=False, **on_loopback)
    score(model, args.recordings, args.results, args.workers)


if __name__ == "__main__":
    main()
