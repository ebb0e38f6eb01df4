"""What this machine can do, and how long things take on it."""

from leanlstm.machine.cache import probe
from leanlstm.machine.changing_values import changing
from leanlstm.machine.description import Level, Machine
from leanlstm.machine.roofline import roofline_seconds
from leanlstm.machine.timing import Gain, laps, race

__all__ = ["Gain", "Level", "Machine", "changing", "laps", "probe", "race", "roofline_seconds"]
