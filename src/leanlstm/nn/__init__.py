"""Trainable layers, and training from scratch at low rank. Importing this package imports torch."""

from leanlstm.nn.layers.conversion import convert
from leanlstm.nn.layers.recurrent import GRU, LSTM
from leanlstm.nn.train.fit import fit

__all__ = ["GRU", "LSTM", "convert", "fit"]
