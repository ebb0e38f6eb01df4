"""Keras files in, without Keras or TensorFlow. h5py is imported only when a file is read."""

from leanlstm.formats.keras.reader import KerasNetworks, read_keras

__all__ = ["KerasNetworks", "read_keras"]
