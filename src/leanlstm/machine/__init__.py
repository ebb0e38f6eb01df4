"""What this machine can do, and how long things take on it."""

from leanlstm.machine.cache import probe
from leanlstm.machine.description import Level, Machine
from leanlstm.machine.roofline import roofline_seconds
from leanlstm.machine.timing import race

__all__ = ["Level", "Machine", "probe", "race", "roofline_seconds"]
