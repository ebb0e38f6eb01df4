"""Makes a trained LSTM run many times faster on a CPU, without losing accuracy."""

from leanlstm.api import Engine, accelerate, inspect, load, restore, save
from leanlstm.core import LinearMap, Network, Recipe, State
from leanlstm.core.files import FormatError

__version__ = "0.1.0"

__all__ = [
    "Engine",
    "FormatError",
    "LinearMap",
    "Network",
    "Recipe",
    "State",
    "__version__",
    "accelerate",
    "inspect",
    "load",
    "restore",
    "save",
]
