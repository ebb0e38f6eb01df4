"""Truncated singular value decomposition, plain or aware of the inputs."""

import numpy as np

from leanlstm.core import Dense, LinearMap
from leanlstm.core.arrays import Array

# Share of the mean input energy that every direction is assumed to have, so that few samples cannot be overfitted.
RIDGE = 1e-3
LEAST_IMPORTANCE = 0.05  # likewise for the outputs, as a share of their mean importance


def input_root(gram: Array | None) -> Array | None:
    """R with R Rᵀ proportional to the Gram matrix: the error of W on such inputs is the plain error of W R."""
    if gram is None or not (energy := np.trace(gram) / len(gram)) > 0:
        return None
    return np.linalg.cholesky(gram.astype(np.float64) / energy + RIDGE * np.eye(len(gram)))


def row_weights(importance: Array | None, rows: int) -> Array:
    if importance is None or not 0 < (mean := importance.mean(dtype=np.float64)) < np.inf:
        return np.ones((rows, 1))
    return np.sqrt(importance / mean + LEAST_IMPORTANCE)[:, None].astype(np.float64)


class Spectrum:
    """The directions of a matrix's outputs, strongest first, from which any rank is cut at little cost.

    Args:
        matrix: (outputs, inputs).
        gram: the mean of x xᵀ over sample inputs. Without it, all inputs count alike.
        importance: what a squared error costs in each output. Without it, all outputs count alike.
    """

    def __init__(self, matrix: Array, gram: Array | None = None, importance: Array | None = None) -> None:
        self._row_weights = row_weights(importance, len(matrix))
        weights, root = matrix * self._row_weights, input_root(gram)
        seen = weights if root is None else weights @ root
        # The eigenvectors of the smaller product take a fraction of the time of a full SVD.
        tall = seen.shape[0] > seen.shape[1]
        energies, vectors = np.linalg.eigh(seen.T @ seen if tall else seen @ seen.T)
        energies, vectors = np.maximum(energies[::-1], 0), vectors[:, ::-1]
        self.values = np.sqrt(energies)
        used = self.values > 1e-7 * self.values[0]
        self._directions = seen @ vectors / np.where(used, self.values, np.inf) if tall else vectors * used
        self._weights = weights

    def truncated(self, rank: int) -> LinearMap:
        """The best two factors. They share each singular value evenly, so both round well and train alike."""
        directions, values = self._directions[:, :rank], self.values[:rank]
        share = np.sqrt(np.where(values > 0, values, 1))
        first, second = directions.T @ self._weights / share[:, None], directions * share / self._row_weights
        return LinearMap((Dense(first.astype(np.float32)), Dense(second.astype(np.float32))))
