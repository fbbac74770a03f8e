"""Scoring labels against the ground truth of a system whose equations are known."""

from typing import NamedTuple

import numpy as np

from deepkoop.basins.result import Basins
from deepkoop.numerics.tensors import Array
from deepkoop.systems import Conjugate, System, simulate

# The true system is simulated for this many e-foldings of the slowest attractor.
SETTLING_E_FOLDINGS = 20.0


class LabelScore(NamedTuple):
    """The fractions of points with the correct label, a wrong one, and -1. They are metric keys."""

    accuracy: float
    wrong: float
    withheld: float


def score_labels(labels: Array, expected: Array) -> LabelScore:
    """Compare labels with the true ones."""
    is_labeled, is_equal = labels >= 0, labels == expected
    masks = is_labeled & is_equal, is_labeled & ~is_equal, ~is_labeled
    return LabelScore(*(mask.mean() for mask in masks))


def simulate_true_labels(system: System | Conjugate, starts: Array, basins: Basins) -> Array:
    """Return the attractor that the true system reaches from each initial condition, or -1."""
    rates = [-x.rates[0].real for x in basins.attractors if x.kind != "other" and len(x.rates)]
    min_rate = np.nanmin([*rates, 1 / (basins.dynamics.time_scale * basins.model.dt)])
    data = simulate(system, starts, dt=SETTLING_E_FOLDINGS / min_rate / 10, steps=10)
    return find_nearest_attractors(np.array([trajectory[-1] for trajectory in data.runs]), basins)


def find_nearest_attractors(points: Array, basins: Basins) -> Array:
    """Return the attractor on which each of the (point, channel) points lies, or -1."""
    compute_distances = basins.dynamics.compute_channel_distances
    distances = np.array([compute_distances(points, x.points) for x in basins.attractors])
    is_near = distances.min(axis=0) < basins.options.capture_fraction * len(basins.names) ** 0.5
    return np.where(is_near, distances.argmin(axis=0), -1)
