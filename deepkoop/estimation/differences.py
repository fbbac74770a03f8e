"""A model-free upper bound on measurement noise, from high-order differences in time.

Differences of a smooth signal shrink with their order, and those of noise do not. Residuals far
above this bound are the model's error, however random they look.
"""

import math

import torch
from torch import Tensor

from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.numerics.tensors import RowFunction

DIFFERENCE_ORDER = 8
WINDOW_COUNT = 1_000
# The median magnitude of a standard normal variable.
NORMAL_MEDIAN = 0.6745
# Noise with a lag-1 autocorrelation of 0.98 has a bound of this fraction of its standard deviation.
MIN_BOUND_RATIO = 0.1


def is_above_noise_bound(
    magnitudes: Tensor, folds: TrajectoryKFold, encode: RowFunction = torch.clone
) -> bool:
    """Whether every (column,) magnitude is too large for the noise in ``encode(samples)``."""
    buffer, indices = folds.buffer, folds.informative_indices
    order = min(DIFFERENCE_ORDER, int(buffer.future_counts[indices].max()))
    indices = indices[buffer.future_counts[indices] >= order]
    windows = buffer.gather_windows(indices[:: 1 + len(indices) // WINDOW_COUNT], after=order)
    differences = encode(windows).diff(order, dim=1)[:, 0].abs()
    # Quantized samples at rest have no differences, which says nothing about their error.
    medians = differences.masked_fill(differences == 0, torch.nan).nanmedian(dim=0).values
    bounds = medians.nan_to_num() / NORMAL_MEDIAN / math.comb(2 * order, order) ** 0.5
    return bool((bounds <= MIN_BOUND_RATIO * magnitudes).all())
