"""Choosing the centers of radial basis functions."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor

from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.sampling import select_farthest_points
from deepkoop.systems.simulation import grid_starts


def _select_farthest_centers(points: Tensor, count: int, seed: int) -> Tensor:
    return points[select_farthest_points(points, count)]


def _compute_kmeans_centers(points: Tensor, count: int, seed: int) -> Tensor:
    distinct = points.unique(dim=0).numpy(force=True)
    with warnings.catch_warnings(action="ignore"):  # An empty cluster just keeps its center.
        centers, _ = kmeans2(
            distinct, min(count, len(distinct)), minit="points", rng=np.random.default_rng(seed)
        )
    return torch.as_tensor(centers)


def _build_grid_centers(points: Tensor, count: int, seed: int) -> Tensor:
    dimension = points.shape[1]
    per_axis = round(count ** (1 / dimension))
    if per_axis**dimension != count:
        raise ArgumentError(
            f"`centers`={count} does not fill a grid in {dimension} dimensions. Give "
            f"{max(per_axis, 2) ** dimension}, or choose another `placement`."
        )
    return torch.as_tensor(grid_starts(torch.stack(points.aminmax(dim=0), dim=1), per_axis))


# Each maps (point, state) samples, a count and a seed to (center, state).
PLACEMENTS: dict[str, Callable[[Tensor, int, int], Tensor]] = {
    "farthest": _select_farthest_centers,
    "kmeans": _compute_kmeans_centers,
    "grid": _build_grid_centers,
}
