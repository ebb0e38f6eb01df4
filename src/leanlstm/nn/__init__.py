"""Trainable layers, and training from scratch at low rank. Importing this package imports torch."""

from leanlstm.nn.conversion import convert
from leanlstm.nn.layer import GRU, LSTM
from leanlstm.nn.training import fit

__all__ = ["GRU", "LSTM", "convert", "fit"]
