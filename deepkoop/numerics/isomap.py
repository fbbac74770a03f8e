"""Coordinates that preserve distances along a manifold (Tenenbaum, de Silva and Langford, 2000)."""

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree, shortest_path
from torch import Tensor

# Paths are measured from this many points, and the others are triangulated (landmark Isomap).
LANDMARK_COUNT = 200
# A smaller eigenvalue, relative to the first, is rounding error.
MIN_EIGENVALUE_RATIO = 1e-10


def compute_isomap(points: Tensor, count: int, neighbor_count: int) -> Tensor:
    """Return up to ``count`` coordinates of each point, by decreasing variance.

    Args:
        points: (point, coordinate) distinct points on the CPU, in farthest-point order.
        count: The maximum number of coordinates.
        neighbor_count: The number of nearest points to which each point has an edge.
    """
    distances, size = torch.cdist(points, points), len(points)
    lengths, indices = distances.topk(min(neighbor_count + 1, size), largest=False)
    rows = np.arange(size).repeat(indices.shape[1])
    graph = csr_array((lengths.flatten().numpy(), (rows, indices.flatten().numpy())), (size, size))
    if connected_components(graph, directed=False)[0] > 1:
        graph = graph.maximum(minimum_spanning_tree(distances.numpy()))
    landmarks = np.arange(min(LANDMARK_COUNT, size))
    squares = torch.as_tensor(shortest_path(graph, "D", directed=False, indices=landmarks)) ** 2
    squares = squares - squares[:, landmarks].mean(dim=1, keepdim=True)
    products = (squares.mean(dim=0) - squares) / 2
    values, vectors = (x.flip(-1)[..., :count] for x in torch.linalg.eigh(products[:, landmarks]))
    is_kept = values > MIN_EIGENVALUE_RATIO * values[0]
    coordinates: Tensor = products.T @ vectors[:, is_kept] / values[is_kept].sqrt()
    return coordinates
