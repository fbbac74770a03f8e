"""Instrumental-variable corrections of a least-squares fit.

Earlier samples are correlated with the current state, but not with its measurement noise or with
the fast variables that the features omit. The residuals must be orthogonal to them.
"""

import torch
from torch import Tensor

from deepkoop.models.dictionaries import Dictionary
from deepkoop.models.expansion import FlowMap
from deepkoop.numerics.tensors import replace_zeros

# Directions in which an instrument has a smaller correlation keep their least-squares solution.
MIN_INSTRUMENT_CORRELATION = 0.2
# Directions with less than this fraction of the largest variance are not resolved by a Gram matrix.
VARIANCE_TOLERANCE = 1e-10
# Weaker directions make a flow map oscillate at the edge of the data.
SMOOTH_TOLERANCE = 1e-7


def invert_instrument_correlation(correlation: Tensor) -> Tensor:
    """Return the pseudoinverse of an (instrument, feature) correlation, on its strong directions.

    The cutoff is smooth, so that rounding errors cannot change the result.
    """
    left, values, right = torch.linalg.svd(correlation, full_matrices=False)
    weights = values**15 / (values**16 + MIN_INSTRUMENT_CORRELATION**16)
    inverse: Tensor = right.T * weights @ left.T
    return inverse


def fit_instrumented_flow_map(dictionary: Dictionary, triples: Tensor) -> FlowMap:
    """Regress the last of (row, 3, state) states on the second, with the first as instrument."""
    instruments, features = dictionary(triples[:, 0]), dictionary(triples[:, 1])
    whitening = compute_whitening(features.T @ features, SMOOTH_TOLERANCE)
    features = features @ whitening
    instruments = instruments @ compute_whitening(instruments.T @ instruments)
    weights = features.T @ triples[:, 2]
    moments = instruments.T @ (triples[:, 2] - features @ weights)
    weights += invert_instrument_correlation(instruments.T @ features) @ moments
    return FlowMap(dictionary, whitening @ weights)


def compute_whitening(gram: Tensor, tolerance: float = VARIANCE_TOLERANCE) -> Tensor:
    """Return the (column, rank) matrix that makes columns with this Gram matrix orthonormal."""
    norms = replace_zeros(gram.diagonal().clamp(min=0).sqrt())
    values, vectors = torch.linalg.eigh(gram / norms / norms[:, None])
    is_kept = values > tolerance * values[-1]
    whitening: Tensor = vectors[:, is_kept] / values[is_kept].sqrt() / norms[:, None]
    return whitening
