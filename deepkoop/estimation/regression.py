"""Ridge regression on a dictionary's features."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deepkoop.exceptions import DataError
from deepkoop.models.dictionaries import Dictionary
from deepkoop.numerics.least_squares import (
    LeastSquaresSolver,
    compress_rows,
    factorize_least_squares,
)
from deepkoop.numerics.tensors import Array, as_tensor, replace_zeros

# In decreasing order, so that a tie selects the smoother model.
RIDGES = np.logspace(-2, -22, 11)


def get_ridge_grid(
    dictionary: Dictionary, dimension: int, ridge: float | None, grid: Array = RIDGES
) -> Tensor:
    """Return the ridges to try: ``grid``, unless one is given or the model is linear."""
    is_searched = ridge is None and dictionary.count_features(dimension)
    return as_tensor(grid if is_searched else [ridge or 0.0])


def factorize_regression(
    rows: Tensor, dictionary: Dictionary, dimension: int, *, copies: int = 1
) -> LeastSquaresSolver:
    """Factorize a regression on a dictionary.

    The constant is not penalized, nor is the state unless there are no other features. A large
    ridge thus leaves the best linear model, for any origin and units of the data.

    Args:
        rows: (row, feature * copies), scaled so that their Gram matrix is a mean over the data.
        dictionary: The source of the features.
        dimension: The number of states.
        copies: The number of adjacent columns of each feature.
    """
    linear_count = dictionary.count_linear_features(dimension)
    nonlinear_count = rows.shape[1] // copies - linear_count
    free_count = copies * (linear_count if nonlinear_count else dictionary.constant)
    scale = None
    if nonlinear_count and dictionary.bounded:
        scale = rows.new_ones(copies * nonlinear_count)
    elif free_count and not nonlinear_count:
        constant = factorize_least_squares(rows[:, :free_count]).orthonormal_rows
        stds = (rows - constant @ (constant.T @ rows)).norm(dim=0)
        # A state far from zero is resolved only to a fraction of its offset.
        scale = replace_zeros(torch.maximum(stds, 1e-3 * rows.norm(dim=0))[free_count:])
    return factorize_least_squares(rows, unpenalized_count=free_count, scale=scale)


def compress_training_folds(matrix: Tensor, folds: Tensor, fold_count: int) -> list[Tensor]:
    """Return mean-scaled least-squares rows without each fold in turn, and last with all folds."""
    parts = [compress_rows(matrix[folds == fold]) for fold in (*range(fold_count), -1)]
    subsets = [parts[:fold] + parts[fold + 1 :] for fold in range(fold_count)] + [parts]
    sizes = [int((folds != fold).sum()) for fold in range(fold_count)] + [len(folds)]
    return [
        compress_rows(torch.cat(rows)) / max(size, 1) ** 0.5
        for rows, size in zip(subsets, sizes, strict=True)
    ]


def find_first_near_best(scores: Sequence[float], margin: float = 0.01) -> int:
    """Return the index of the first score within a fraction ``margin`` of the minimum."""
    return next(index for index, score in enumerate(scores) if score <= (1 + margin) * min(scores))


@torch.no_grad()
def compute_finite_features(dictionary: Dictionary, states: Tensor) -> Tensor:
    """Lift training states, and raise a ``DataError`` for values that no fit could use."""
    features: Tensor = dictionary(states)
    if not features.sum().square().isfinite():
        state = states[features.abs().sum(dim=1).nan_to_num(torch.inf).argmax()]
        raise DataError(
            f"{dictionary} gives NaN or overflows at the state {state.tolist()}. Rescale the data "
            "or choose features that are finite on all of it."
        )
    return features
