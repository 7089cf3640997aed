"""The sites' neighbour graph: smoothness on it, a split along it, and noise that is correlated across it."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import KDTree

from rollhouse.errors import InputError

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
HELD_OUT = 0.03
MAX_CORRELATION = 0.99  # at 1 the precision is singular


def neighbour_graph(coordinates: Array, neighbours: int | Sequence[Sequence[int]]) -> sparse.csr_array:
    """A symmetric 0-1 matrix that joins each site to its nearest `neighbours`, or joins the given pairs of rows."""
    count = len(coordinates)
    if isinstance(neighbours, Integral):
        if not 1 <= int(neighbours) < count:
            raise InputError(f"neighbours must be from 1 to {count - 1}, not {neighbours}")
        nearest = KDTree(coordinates).query(coordinates, int(neighbours) + 1)[1]
        pairs = np.column_stack([np.arange(count).repeat(nearest.shape[1]), nearest.ravel()])
    else:
        try:
            pairs = np.array(neighbours)
        except ValueError:
            pairs = np.array(())
        if pairs.dtype.kind not in "iu" or pairs.shape[1:] != (2,) or pairs.min() < 0 or pairs.max() >= count:
            raise InputError(f"neighbours must be a whole number, or a list of pairs of rows from 0 to {count - 1}")
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    directed = sparse.coo_array((np.ones(len(pairs)), pairs.T), shape=(count, count))
    graph = sparse.csr_array(directed + directed.T > 0, dtype=np.float64)
    if (alone := np.flatnonzero(graph.sum(1) == 0)).size:
        raise InputError(f"every site needs a neighbour, and row {alone[0]} has none")
    return graph


def morans_i(values: Array, graph: sparse.csr_array) -> float:
    """Near 1 for a smooth map, near 0 for noise, and −1 for a checkerboard."""
    centred = values - values.mean()
    return float(len(values) / graph.sum() * (centred @ (graph @ centred)) / (centred @ centred))


def neighbour_correlation(values: Array, graph: sparse.csr_array) -> float:
    """The correlation of each site's value with the mean of its neighbours'."""
    return float(np.corrcoef(values, graph @ values / graph.sum(1))[0, 1])


def spatial_split(graph: sparse.csr_array, generator: np.random.Generator) -> tuple[Mask, Mask]:
    """The sites to train on, and those to validate on: a few with their neighbours. The ring between is in neither."""
    count = graph.shape[0]
    chosen = generator.permutation(count) < max(1, round(HELD_OUT * count))
    validation = chosen | (graph @ chosen > 0)
    training = ~validation & (graph @ validation == 0)
    if training.sum() < max(5, count / 10):
        raise InputError(
            f"on so dense a graph a spatial split leaves {training.sum()} sites to train on; use fewer neighbours"
        )
    return training, validation


def correlated_noise(graph: sparse.csr_array, correlation: float, white: Array) -> Array:
    """N(0, Q⁻¹) for Q = degrees − ρ · graph, from a standard normal number in `white` for each site and each edge."""
    rho, degrees, edges = np.clip(correlation, -MAX_CORRELATION, MAX_CORRELATION), graph.sum(1), sparse.triu(graph)
    # Q is a sum of squares over sites and edges. So this has covariance Q, and a solve needs no Cholesky factor.
    of_sites, of_edges = white[: len(degrees)], np.sqrt(abs(rho)) * white[len(degrees) :]
    drawn = np.sqrt((1 - abs(rho)) * degrees) * of_sites
    np.add.at(drawn, edges.row, of_edges)
    np.add.at(drawn, edges.col, -np.sign(rho) * of_edges)
    return spsolve(sparse.csc_array(sparse.diags_array(degrees) - rho * graph), drawn)
