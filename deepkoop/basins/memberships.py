"""The number of metastable sets, and their membership functions (PCCA+; Deuflhard and Weber, 2005).

The slow eigenfunctions of a system with n metastable sets are nearly constant on each, so the data
cluster at the vertices of a simplex. The memberships are the barycentric coordinates.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from deepkoop.basins.options import BasinOptions
from deepkoop.estimation.slow_modes import SLOW_MODE_COUNT, sort_eigenvalues
from deepkoop.models.stochastic import SlowSubspace
from deepkoop.numerics.centers import find_nearest_centers, refine_centers
from deepkoop.numerics.subspaces import compute_dominant_subspace
from deepkoop.numerics.tensors import Array

MAX_CLUSTERED_SAMPLES, RESTART_COUNT, ITERATION_COUNT = 20_000, 4, 10
# The data must spend this many relaxation times in a set, since one excursion is a slow mode too.
MIN_RELAXATION_TIMES = 10.0
# Stands for a relaxation within one step.
INSTANT_MULTIPLIER = 0.05


@dataclass(frozen=True)
class Partition:
    """Memberships, and their one-step transition matrix.

    Attributes:
        weights: (feature, set) the memberships are the features times these, before clipping.
        matrices: (1 + replicate, from, to) the estimate, and others one standard error from it.
        gap: The ratio of the slowest decay within the sets to the fastest one between them. For
            one set, the largest gap whose sets were not distinct, or NaN.
    """

    weights: Tensor
    matrices: Array
    gap: float

    def reorder_sets(self, order: list[int]) -> "Partition":
        """Return the partition with its sets in another order."""
        return Partition(self.weights[:, order], self.matrices[:, order][..., order], self.gap)


def find_partition(
    subspace: SlowSubspace, values: Tensor, sample_count: int, options: BasinOptions, seed: int
) -> Partition:
    """Return the finest partition that has a spectral gap and distinct sets, or else one set.

    Args:
        subspace: The slow operator.
        values: (sample, function) its functions, at samples that follow the data's density.
        sample_count: The number of samples in all the data.
        options: The thresholds.
        seed: Fixes the clustering.
    """
    multipliers = sort_eigenvalues(np.linalg.eigvals(subspace.matrix.numpy()))
    if len(multipliers) < SLOW_MODE_COUNT:
        # These are all the modes. Discrete levels have one each, and nothing relaxes within them.
        multipliers = np.append(multipliers, INSTANT_MULTIPLIER)
    rates, rng = np.log(multipliers + 1e-300), np.random.default_rng(seed)
    constant, rejected_gap = subspace.weights @ values.mean(dim=0), np.nan
    values = values[:: 1 + len(values) // MAX_CLUSTERED_SAMPLES]
    for count in range(len(rates) - 1, 1, -1):
        relaxation = -rates[count].real
        if (gap := relaxation / max(np.abs(rates[:count]).max(), 1e-12)) < options.min_spectral_gap:
            continue
        right, left = compute_dominant_subspace(subspace.matrix, count)
        vertices, fractions, explained = _cluster_points(values @ right, count, rng)
        is_visited = fractions.min() * sample_count * relaxation > MIN_RELAXATION_TIMES
        if is_visited and explained > options.min_crispness_fraction:
            mixing = right @ torch.linalg.inv(vertices)
            operators = torch.cat([subspace.matrix[None], subspace.replicates])
            matrices = vertices @ left.T @ operators @ mixing
            return Partition(subspace.weights @ mixing, matrices.numpy(), float(gap))
        if count < len(subspace.matrix):
            rejected_gap = np.fmax(rejected_gap, gap)
    return Partition(constant[:, None], np.ones((2, 1, 1)), float(rejected_gap))


def _cluster_points(points: Tensor, count: int, rng: Generator) -> tuple[Tensor, Tensor, float]:
    """Cluster (sample, function) values by k-means.

    Returns:
        The center of each cluster's denser half, the clusters' fractions of the samples, and the
        smallest fraction of any function's variance that they explain.
    """
    trials = [_run_kmeans(points, count, rng) for _ in range(RESTART_COUNT)]
    centers, labels = min(trials, key=lambda trial: float((points - trial[0][trial[1]]).norm()))
    residuals, fractions = points - centers[labels], labels.bincount(minlength=count) / len(points)
    distances = residuals.norm(dim=1)
    for index in labels.unique().tolist():
        is_member = labels == index
        centers[index] = points[is_member & (distances <= distances[is_member].median())].mean(
            dim=0
        )
    # The functions are orthonormal over the data, and the constant has no residual.
    return centers, fractions, 1 - float(torch.linalg.eigvalsh(residuals.T.cov())[-1])


def _run_kmeans(points: Tensor, count: int, rng: Generator) -> tuple[Tensor, Tensor]:
    """Return centers and labels, from a k-means++ initialization."""
    centers = points[[int(rng.integers(len(points)))]]
    while len(centers) < count:
        squares = torch.cdist(points, centers).amin(dim=1).square().numpy() + 1e-300
        centers = torch.cat(
            [centers, points[[int(rng.choice(len(points), p=squares / squares.sum()))]]]
        )
    centers = refine_centers(points, centers, ITERATION_COUNT)
    return centers, find_nearest_centers(points, centers)
