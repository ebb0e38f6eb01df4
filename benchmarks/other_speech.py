"""The audio models of real_models.py on speech that is unlike their samples. The waveform is what changes."""

from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import soundfile
from numpy.lib.stride_tricks import sliding_window_view

MODELS = ("speaker", "silero", "dtln-1", "dtln-2", "nsnet2", "gtcrn")


class Speech(NamedTuple):
    decibels: float = 0
    noise: float = 0.003  # as real_models.py adds, which is some 25 dB below the speech
    longer: int = 1


CHANGES = {
    "-40 dB": Speech(decibels=-40),
    "-20 dB": Speech(decibels=-20),
    "+20 dB": Speech(decibels=20),
    "+40 dB": Speech(decibels=40),
    "10x the noise": Speech(noise=0.03),
    "10x as long": Speech(longer=10),
}


def case_of(cases: ModuleType, name: str, speech: Speech) -> Any:
    changed = partial(frames, cases, speech)
    if name == "speaker":  # real_models.py reads its features from a file
        powers = [abs(np.fft.rfft(each * np.hanning(401)[:400])) ** 2 for each in changed(400, 160, 160)]
        clips = [[{"mels": (each @ mel_filters()).astype(np.float32)[None]}] for each in powers]
        return replace(cases.CASES[name](), clips=clips)
    with mock.patch.object(cases, "frames", changed):
        return cases.CASES[name]()


def frames(cases: ModuleType, speech: Speech, size: int, hop: int, count: int) -> list[np.ndarray]:
    """As in real_models.py. A longer clip runs on into others, and a test clip only into test clips."""
    paths = sorted((cases.SHARED / "data/librispeech_clips").glob("*/*.flac"))
    waves = [soundfile.read(path, dtype="float32")[0] for path in paths]
    noise, first_test, count, found = np.random.default_rng(0), len(waves) * 3 // 5, count * speech.longer, []
    for split in (waves[:first_test], waves[first_test:]):
        for index, own in enumerate(split):
            wave = np.concatenate(split[index:] + split[:index]) if speech.longer > 1 else own
            wave = 10 ** (speech.decibels / 20) * (wave + speech.noise * noise.standard_normal(len(wave), np.float32))
            windows = sliding_window_view(wave, size)[::hop]
            found += [windows[:count].copy(), windows[-count:].copy()]
    return found


def mel_filters() -> np.ndarray:
    """Slaney's 40 triangles of equal area, for 400 samples at 16 kHz: linear up to 1 kHz, and then logarithmic."""
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 42)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    corners = sliding_window_view(edges, 3)
    return np.stack([np.interp(40 * np.arange(201), each, [0, 2 / (each[2] - each[0]), 0]) for each in corners], 1)
