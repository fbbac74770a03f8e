"""Row-wise operations on NumPy arrays, in which a NaN row marks a point outside a domain."""

import numpy as np
import torch

from deepkoop.numerics.tensors import Array, as_tensor, compute_std

# Far above the error of any inverse here, and far below the gap between two branches.
ROUND_TRIP_TOLERANCE = 1e-6


def find_finite_rows(values: Array) -> Array:
    """Return the (row,) mask of the rows that hold only finite numbers."""
    return np.asarray(np.isfinite(values).all(axis=tuple(range(1, values.ndim))))


def drop_nan_rows(values: Array) -> Array:
    """Return the rows without a NaN or infinite entry."""
    return values[find_finite_rows(values)]


def mask_rows(values: Array, is_kept: Array) -> Array:
    """Return ``values`` with NaN in the rows where ``is_kept`` is false."""
    return np.where(is_kept.reshape(-1, *[1] * (values.ndim - 1)), values, np.nan)


def get_scale(points: Array) -> Array:
    """Return the (state,) standard deviations of (point, state) points."""
    return compute_std(as_tensor(points)).numpy()


def is_close(first: Array, second: Array, scale: Array) -> Array:
    """Return which rows agree to ``ROUND_TRIP_TOLERANCE``."""
    tolerance = ROUND_TRIP_TOLERANCE * (np.abs(first) + scale)
    return np.asarray((np.abs(first - second) <= tolerance).all(axis=1))


def invert_matrices(matrices: Array) -> Array:
    """Invert (point, n, n) matrices. The inverse of a singular one is not finite."""
    return np.asarray(torch.linalg.inv_ex(as_tensor(matrices)).inverse.numpy())
