"""Makes a trained LSTM, GRU or RNN run many times faster on a CPU, without losing accuracy."""

import importlib
from typing import TYPE_CHECKING

from leanlstm import moved as _moved
from leanlstm.api import Engine, Model, accelerate, export_onnx, inspect, load, optimize, read_keras, restore, save
from leanlstm.core import LinearMap, Network, Plan, Recipe, State
from leanlstm.core.format.container import FormatError

__version__ = "0.1.0"

_moved.install()

__all__ = [
    "Engine",
    "FormatError",
    "LinearMap",
    "Model",
    "Network",
    "Plan",
    "Recipe",
    "State",
    "__version__",
    "accelerate",
    "export_onnx",
    "inspect",
    "load",
    "optimize",
    "read_keras",
    "restore",
    "save",
]

if TYPE_CHECKING:
    from leanlstm import nn as nn
else:

    def __getattr__(name):
        if name == "nn":  # it needs torch, so it loads on first use, and is left out of __all__
            return importlib.import_module("leanlstm.nn")
        raise AttributeError(f"module 'leanlstm' has no attribute {name!r}")
