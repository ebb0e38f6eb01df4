"""Other people's ONNX models, each driven as its authors drive it: over whole clips or words, with the state carried.

DTLN is by Nils Westhausen, Silero VAD by the Silero team, and thai2rom by PyThaiNLP. The speech is from LibriSpeech
(Panayotov et al., 2015). None is part of this repository.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

WORDS = ("สวัสดี", "กรุงเทพมหานคร", "ภาษาไทย", "ขอบคุณ")

Driver = Callable[[Any], np.ndarray]
"""Runs a session over everything, and returns all its outputs in one vector."""


def carry(session: Any, calls: list[dict[str, Any]], state: dict[str, Any], pairs: dict[int, str]) -> np.ndarray:
    found = []
    for feeds in calls:
        outputs = session.run(None, feeds | state)
        state = {name: outputs[index] for index, name in pairs.items()}
        found += [each.ravel() for index, each in enumerate(outputs) if index not in pairs]
    return np.concatenate(found)


def drivers(folder: Path, clip: np.ndarray) -> dict[Path, Driver]:
    """By the model's file. `clip` is speech at 16 kHz."""
    frames = np.lib.stride_tricks.sliding_window_view(clip, 512)[::128]
    spectra = [{"input_2": each[None, None]} for each in np.abs(np.fft.rfft(frames)).astype(np.float32)]
    blocks = np.lib.stride_tricks.sliding_window_view(np.pad(clip, (64, 0)), 576)[::512].copy()
    chunks = [{"input": each[None], "sr": np.array(16000)} for each in blocks]
    zeros = np.zeros((1, 1, 128), np.float32)

    letters = json.loads((folder / "thai2rom/thai2rom_loader_onnx.json").read_text())["char_to_ix"]
    ids = [np.array([[letters[each] for each in (*word, "<end>")]]) for word in WORDS]
    words = [{"input_tensor": each, "input_lengths": np.array([each.size], np.int32)} for each in ids]

    def decode(session: Any) -> np.ndarray:
        found = []
        for memory, hidden in encoded:
            feeds = {"encoder_outputs": memory, "mask": np.ones(memory.shape[:2], np.float32)}
            letter, hidden = 2, hidden.reshape(1, 1, -1)  # <start>
            while letter != 3 and len(found) < 200:  # <end>
                given = {"decoder_input": np.array([[letter]], np.int32), "decoder_hidden_1": hidden}
                logits, hidden, _ = session.run(None, feeds | given)
                letter = int(logits.argmax())
                found.append(logits.ravel())
        return np.concatenate(found)

    encoder = stock(folder / "thai2rom/thai2rom_encoder.onnx")
    encoded = [encoder.run(None, word)[:2] for word in words]
    found: dict[str, Driver] = {
        "dtln/model_1": lambda s: carry(s, spectra, {"input_3": np.zeros((1, 2, 128, 2), np.float32)}, {1: "input_3"}),
        "silero-vad/silero_vad_6.2.3": lambda s: carry(s, chunks, {"state": np.tile(zeros, (2, 1, 1))}, {1: "state"}),
        "silero-vad/silero_vad_6.3_sequence": lambda s: carry(s, [{"input": blocks}], {"h": zeros, "c": zeros}, {}),
        "thai2rom/thai2rom_encoder": lambda s: carry(s, words, {}, {}),
        "thai2rom/thai2rom_decoder": decode,
    }
    return {folder / f"{name}.onnx": driver for name, driver in found.items()}


def stock(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
