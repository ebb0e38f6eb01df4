"""Finds the fastest form of a model that keeps its accuracy. It sees the model only through a `Host`."""

from leanlstm.search.clock import Clock
from leanlstm.search.job import Job
from leanlstm.search.result import Result
from leanlstm.search.run import optimize

__all__ = ["Clock", "Job", "Result", "optimize"]
