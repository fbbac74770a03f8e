"""The region of state space that data cover."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from deepkoop.numerics.neighbors import NearestNeighbors
from deepkoop.numerics.tensors import compute_std


@dataclass(frozen=True)
class DataSupport:
    """The states near some points. Distances are in standard deviations of those points.

    Attributes:
        points: (point, state).
        radius: The maximum distance from the nearest point.
        margin: The maximum distance beyond the points' bounds, as a fraction of their range.
    """

    points: Tensor
    radius: float = math.inf
    margin: float = math.inf

    @cached_property
    def scale(self) -> Tensor:
        """(state,) the unit of distance."""
        return compute_std(self.points)

    @cached_property
    def _neighbors(self) -> NearestNeighbors:
        return NearestNeighbors(self.points, self.scale)

    def compute_distances(self, states: Tensor) -> Tensor:
        """Return the distance from each (..., state) state to the nearest point."""
        return self._neighbors.compute_distances(states)

    def find_nearest_indices(self, states: Tensor, rank: int) -> Tensor:
        """Return the index of each state's nearest point, or second nearest, and so on."""
        return self._neighbors.find_nearest(states, rank=rank)[1]

    def is_within_bounds(self, states: Tensor, margin: float) -> Tensor:
        """Return which states are at most ``margin`` ranges beyond the points' bounds."""
        low, high = self.points.aminmax(dim=0)
        padding = margin * torch.maximum(high - low, self.scale)
        return ((states >= low - padding) & (states <= high + padding)).all(dim=-1)

    def contains_points(self, states: Tensor) -> Tensor:
        """Return which (..., state) states lie in the support."""
        is_near = self.compute_distances(states) <= self.radius
        return is_near & self.is_within_bounds(states, self.margin)
