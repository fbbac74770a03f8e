"""Nearest-neighbor search, which runs on the CPU."""

import torch
from scipy.spatial import KDTree
from torch import Tensor

from deepkoop.numerics.tensors import Array

# Replaces NaN and infinity, which KDTree rejects. Its square does not overflow.
MAX_COORDINATE = 1e100
# Smaller queries finish before threads could start.
MIN_THREADED_VALUES = 10_000


class NearestNeighbors:
    """Searches (point, coordinate) ``points``, with distances in units of ``scale``."""

    def __init__(self, points: Tensor, scale: Tensor) -> None:
        self._scale = scale.cpu()
        self._tree = KDTree(self._scale_points(points))

    def find_nearest(
        self, queries: Tensor, *, rank: int = 1, max_distance: float = torch.inf
    ) -> tuple[Tensor, Tensor]:
        """Return the distance and the index of each query's nearest point.

        Args:
            queries: (..., coordinate).
            rank: 2 for the second nearest, and so on.
            max_distance: Beyond this, the distance is infinite and the index is one past the last.
        """
        distances, indices = self._tree.query(
            self._scale_points(queries),
            k=[min(rank, self._tree.n)],
            distance_upper_bound=max_distance,
            workers=torch.get_num_threads() if queries.numel() > MIN_THREADED_VALUES else 1,
        )
        return torch.as_tensor(distances[..., 0]), torch.as_tensor(indices[..., 0])

    def compute_distances(self, queries: Tensor) -> Tensor:
        """Return the distance from each (..., coordinate) query to its nearest point."""
        return self.find_nearest(queries)[0]

    def _scale_points(self, points: Tensor) -> Array:
        scaled = (points.detach().cpu() / self._scale).nan_to_num_(MAX_COORDINATE)
        return scaled.clamp_(-MAX_COORDINATE, MAX_COORDINATE).numpy()
