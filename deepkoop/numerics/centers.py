"""Assigning points to the nearest of a few centers, for which a tree would be slower."""

import torch
from torch import Tensor


def find_nearest_centers(points: Tensor, centers: Tensor) -> Tensor:
    """Return the index of the nearest (center, coordinate) center to each point, on the CPU."""
    scores = torch.addmm(centers.square().sum(dim=1), points.flatten(0, -2), centers.T, alpha=-2)
    # NumPy's argmin is several times faster than torch's on short rows.
    return torch.as_tensor(scores.numpy(force=True).argmin(axis=1)).reshape(points.shape[:-1])


def refine_centers(points: Tensor, centers: Tensor, iteration_count: int) -> Tensor:
    """Move centers by Lloyd's k-means iterations. One that is nearest to no point stays."""
    for _ in range(iteration_count):
        labels = find_nearest_centers(points, centers).to(points.device)
        counts = labels.bincount(minlength=len(centers))[:, None]
        centers = centers.index_add(0, labels, points) / (1 + counts)
    return centers
