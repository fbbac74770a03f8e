"""Active learning: selecting the initial conditions of the next experiments."""

import torch
from torch import Tensor

from deepkoop.basins.result import Basins
from deepkoop.basins.tails import MAX_STATE_COUNT
from deepkoop.numerics.neighbors import NearestNeighbors
from deepkoop.numerics.tensors import Array
from deepkoop.systems.simulation import random_starts

# A random state is compared with its five nearest neighbors, and differing pairs are bisected.
NEIGHBOR_RANKS, BISECTION_COUNT = range(2, 7), 6
# A boundary state is preferred to another that is up to this many times further from the data.
BOUNDARY_WEIGHT = 4.0


def suggest_states(basins: Basins, starts: Tensor, bounds: Array, count: int, seed: int) -> Tensor:
    """Return initial conditions on basin boundaries and far from the data, the best first.

    A trajectory that starts on a basin boundary follows it, and so locates the rest of it.

    Args:
        basins: The current result, of a model whose states are the channels.
        starts: (trajectory, state) the previous initial conditions.
        bounds: One (low, high) row per state.
        count: The number of initial conditions to return.
        seed: Fixes the candidates.
    """
    states = torch.as_tensor(random_starts(bounds, MAX_STATE_COUNT + count, seed=seed))
    dynamics, boundary = basins.dynamics, _find_boundary_states(basins, states)
    distances = dynamics.support.compute_distances(states)
    # Trajectories leave a boundary quickly, so only a nearby initial condition has located it.
    scores = torch.cat([distances, BOUNDARY_WEIGHT * dynamics.compute_distances(boundary, starts)])
    weights = torch.cat([torch.ones_like(distances), torch.full((len(boundary),), BOUNDARY_WEIGHT)])
    states, indices = torch.cat([states, boundary]), []
    for _ in range(count):
        indices.append(int(scores.argmax()))
        scores = scores.minimum(weights * dynamics.compute_norms(states - states[indices[-1]]))
    return states[indices]


def _find_boundary_states(basins: Basins, states: Tensor) -> Tensor:
    """Return states at which the label changes, by bisection between neighbors in ``states``."""
    dynamics, classifier = basins.dynamics, basins.classifier
    labels = classifier.classify_states(states, dynamics)
    states, labels = states[labels >= 0], labels[labels >= 0]
    if len(labels.unique()) < 2:
        return states[:0]
    tree = NearestNeighbors(states, dynamics.scale)
    neighbors = torch.stack([tree.find_nearest(states, rank=k)[1] for k in NEIGHBOR_RANKS], dim=1)
    rows, columns = (labels[neighbors] > labels[:, None]).nonzero().T
    inner, outer = states[rows], states[neighbors[rows, columns]]
    for _ in range(BISECTION_COUNT):
        middle = (inner + outer) / 2
        is_inner = (classifier.classify_states(middle, dynamics) == labels[rows])[:, None]
        inner, outer = torch.where(is_inner, middle, inner), torch.where(is_inner, outer, middle)
    return (inner + outer) / 2
