"""Writes the files of run_operator.c into the current folder, beside those of voice_detector.py."""

import numpy as np
from voice_detector import noise, windows

import leanlstm

leanlstm.export_onnx(leanlstm.load("detector.safetensors"), "detector.onnx", operator=True)
np.concatenate(windows(noise())).astype("<f4").tofile("frames.bin")
