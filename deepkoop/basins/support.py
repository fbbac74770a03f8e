"""The region in which states can be classified, and the order of the sets within it."""

import numpy as np
import torch

from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.limit_sets import LimitSet
from deepkoop.data.support import DataSupport
from deepkoop.data.trajectories import Trajectories
from deepkoop.numerics.tensors import as_tensor, space_geometrically

# The trajectories, and the samples of each, from which the support's radius is estimated.
MAX_SUPPORT_TRAJECTORIES, SUPPORT_SAMPLE_COUNT = 300, 40


def estimate_support(data: Trajectories, dynamics: ScaledDynamics) -> DataSupport:
    """Return the states that are about as near to the data as their own initial conditions are."""
    embedding, options, delays = dynamics.embedding, dynamics.options, dynamics.embedding.delays
    samples = []
    for trajectory in [x for x in data.runs if len(x) > delays][:MAX_SUPPORT_TRAJECTORIES]:
        # Spaced geometrically, since trajectories are most dispersed at their beginning.
        times = space_geometrically(len(trajectory) - delays, SUPPORT_SAMPLE_COUNT) - 1
        windows = as_tensor(trajectory[times[:, None] + np.arange(delays + 1)])
        samples.append(embedding.encode_windows(windows) / dynamics.scale)
    states = torch.stack(samples)
    distances = torch.cdist(states[:, 0], states.flatten(0, 1)).unflatten(1, (len(states), -1))
    max_distance = distances.amin(dim=2).fill_diagonal_(torch.inf).amin(dim=1).max()
    radius = options.support_radius_factor * float(max_distance.nan_to_num(posinf=0))
    max_radius = options.max_radius_per_dimension * len(dynamics.scale)
    radius = min(max(radius, options.min_support_radius), max_radius)
    return DataSupport(dynamics.support.points, radius, options.support_margin)


def compute_sort_key(limit_set: LimitSet, dynamics: ScaledDynamics) -> list[float]:
    """Return a key that sorts sets by location. The next channel breaks near ties."""
    decode = dynamics.embedding.decode_states
    low, high = decode(dynamics.support.points).aminmax(dim=0)
    location = ((decode(limit_set.states).mean(dim=0) - low) / (high - low)).nan_to_num()
    # An odd number of bins keeps a symmetric system's center off the bin edges.
    return [*(location * 21).floor().tolist(), len(limit_set.states)]
