"""Selecting a dictionary by the variational approach for Markov processes (Wu and Noé, 2020).

The conditional mean of a stochastic state is nearly linear, so forecast errors hardly separate
dictionaries. The singular values of the Koopman operator do: a projection can only lower them.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepkoop.data.pairs import SnapshotPairs
from deepkoop.estimation.instruments import compute_whitening
from deepkoop.models.dictionaries import RBF, Dictionary, Identity
from deepkoop.numerics.centers import refine_centers
from deepkoop.numerics.sampling import select_farthest_points
from deepkoop.numerics.tensors import replace_zeros

CENTER_COUNTS = (8, 16, 32, 64, 128, 256)
MIN_PAIRS_PER_CENTER = 50
# In median distances between neighboring centers.
WIDTH_FACTOR = 2.0
KMEANS_ITERATIONS = 4
# The number of singular values in the score, besides the constant's.
SCORED_MODE_COUNT = 4
# A larger dictionary must lower their rates by this fraction, on average.
MIN_GAIN = 0.002


def build_gaussians(points: Tensor, count: int, unit: Tensor) -> RBF:
    """Return up to ``count`` overlapping Gaussians at k-means centers, in the (state,) ``unit``."""
    scaled = (points - (mean := points.mean(dim=0))) / unit
    centers = scaled[select_farthest_points(scaled, count)]
    # Farthest points are outliers, whose own Gaussians would fit single excursions.
    centers = refine_centers(scaled, centers, KMEANS_ITERATIONS)
    spacing = torch.cdist(centers, centers).fill_diagonal_(torch.inf).amin(dim=1).median()
    return RBF(mean + centers * unit, WIDTH_FACTOR * replace_zeros(spacing.nan_to_num(1, 1)) * unit)


def compute_vamp_score(dictionary: Dictionary, pairs: SnapshotPairs) -> float:
    """Return the cross-validated score of a dictionary with a constant; higher is better.

    The leading singular functions of each training set give canonical correlations ``s`` on its
    validation set. The VAMP-2 score sums ``s^2``. This one averages ``-log(1 - s^2)``, so that a
    relative error of the slowest rate counts as much as that of a fast one.
    """
    grams = []
    for fold in pairs.folds.unique():
        part = pairs.select_pairs(pairs.folds == fold)
        rows = torch.cat([dictionary(part.states).T, dictionary(part.next_states).T])
        grams.append(rows @ rows.T)
    total = torch.stack(grams).sum(dim=0)
    squares = total.new_zeros(SCORED_MODE_COUNT + 1)
    for gram in grams:
        functions = _compute_singular_functions(total - gram, len(squares))[0]
        values = _compute_singular_functions(functions.T @ gram @ functions, len(squares))[1]
        squares[: len(values)] += values.square() / len(grams)
    return -float((1 - squares[1:]).clamp(min=1 / len(pairs.states)).log().mean())


@dataclass(frozen=True)
class VampSearch:
    """Selects the size and the metric of a dictionary of Gaussians.

    Attributes:
        pairs: At the lag at which dictionaries are scored, each in a fold.
        points: (point, state) where to position the centers.
        units: The candidate (state,) units of distance.
        max_features: The size of the largest dictionary.
    """

    pairs: SnapshotPairs
    points: Tensor
    units: list[Tensor]
    max_features: int

    def select_dictionary(self) -> Dictionary:
        """Double the number of Gaussians while the score improves."""
        capacity = self.max_features - self.points.shape[1] - 1
        capacity = min(capacity, len(self.pairs.states) // MIN_PAIRS_PER_CENTER)
        best: Dictionary = Identity()
        best_score, units = compute_vamp_score(best, self.pairs), self.units
        for count in (count for count in CENTER_COUNTS if count <= capacity):
            candidates = [build_gaussians(self.points, count, unit) for unit in units]
            scores = [compute_vamp_score(candidate, self.pairs) for candidate in candidates]
            index = scores.index(max(scores))
            if scores[index] > best_score + MIN_GAIN:
                best, best_score = candidates[index], scores[index]
            elif count > CENTER_COUNTS[1]:
                break
            if count > CENTER_COUNTS[1]:
                units = [units[index]]
        return best


def _compute_singular_functions(gram: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the leading left and right singular functions, block-diagonally, and their values.

    ``gram`` is that of the features beside the next features.
    """
    size = len(gram) // 2
    left, right = compute_whitening(gram[:size, :size]), compute_whitening(gram[size:, size:])
    u, values, v = torch.linalg.svd(left.T @ gram[:size, size:] @ right, full_matrices=False)
    return torch.block_diag(left @ u[:, :count], right @ v[:count].T), values[:count]
