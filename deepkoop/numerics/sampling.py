"""Subsampling a point cloud evenly, regardless of its density. Indices are on the CPU."""

import numpy as np
import torch
from torch import Tensor

from deepkoop.numerics.tensors import draw_permutation, replace_zeros

# Fine enough to separate a transient from the attractor that it approaches. A prime, so that
# rounded data do not lie on cell boundaries, where rounding error would decide their cell.
CELLS_PER_AXIS = 37
# So fine that only stationary samples share a cell.
FINE_CELLS_PER_AXIS = 1009


def rank_within_grid_cell(
    points: Tensor, order: Tensor | None = None, cells_per_axis: int = CELLS_PER_AXIS
) -> Tensor:
    """Return how many points precede each point in its grid cell, taken in ``order``."""
    order = torch.arange(len(points)) if order is None else order
    low, high = points.aminmax(dim=0)
    cells = ((points[order] - low) / replace_zeros(high - low) * cells_per_axis).long()
    # A random hash identifies the cells in any dimension; integer overflow is harmless to it.
    multipliers = cells.new_tensor(np.random.default_rng(0).integers(2**62, size=points.shape[1]))
    hashes = (cells.clamp(max=cells_per_axis - 1) * multipliers).sum(dim=1).cpu()
    by_cell = torch.as_tensor(np.argsort(hashes.numpy(), kind="stable"))
    counts = hashes[by_cell].unique_consecutive(return_counts=True)[1]
    offsets = (counts.cumsum(0) - counts).repeat_interleave(counts)
    ranks = torch.empty_like(order)
    ranks[order[by_cell]] = torch.arange(len(points)) - offsets
    return ranks


def subsample_by_grid_cell(points: Tensor, count: int) -> Tensor:
    """Return up to ``count`` of the points, about as many from each occupied cell."""
    order = draw_permutation(len(points))
    ranks = rank_within_grid_cell(points, order)
    selected = order[ranks[order].argsort(stable=True)[:count]]
    return points[selected[ranks[selected] < compute_cell_capacity(ranks)]]


def compute_cell_capacity(ranks: Tensor) -> int:
    """Return the number of samples above which a cell is a dense cluster."""
    cell_counts = torch.bincount(ranks)
    median_occupancy = int((cell_counts > cell_counts[0] / 2).sum())
    return max(32, 16 * median_occupancy)


def select_farthest_points(points: Tensor, count: int) -> Tensor:
    """Return the indices of up to ``count`` distinct points, by farthest-point sampling.

    The first is where the points are densest, so that a steady state is always selected.
    """
    columns = np.ascontiguousarray(points.numpy(force=True).T)
    indices = [int(rank_within_grid_cell(points, cells_per_axis=FINE_CELLS_PER_AXIS).argmax())]
    squares = np.full(len(points), np.inf)
    while len(indices) < count:
        np.minimum(squares, np.square(columns - columns[:, indices[-1:]]).sum(axis=0), out=squares)
        # Distances equal up to rounding are ties, so that a change of units cannot reorder them.
        index = int((squares >= squares.max() * (1 - 1e-9)).argmax())
        if squares[index] == 0:
            break
        indices.append(index)
    return torch.tensor(indices)
