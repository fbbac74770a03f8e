"""Unstable equilibria, and which of them separate two basins."""

import numpy as np
import torch
from torch import Tensor

from deepkoop.basins.attractor import Saddle
from deepkoop.basins.classifier import BasinClassifier
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.limit_sets import LimitSet, build_fixed_point
from deepkoop.data.support import DataSupport
from deepkoop.numerics.sampling import select_farthest_points

# Newton's method starts from this many support points, and as many from their slower half.
GUESS_COUNT = 60


def find_unstable_points(
    dynamics: ScaledDynamics, support: DataSupport, steady_states: Tensor
) -> list[LimitSet]:
    """Return the unstable equilibria in ``support``. ``steady_states`` are further guesses."""
    speeds = dynamics.compute_speeds(points := dynamics.support.points)
    pools = [x for x in (points[speeds <= speeds.median()], points, steady_states) if len(x)]
    guesses = [pool[select_farthest_points(pool / dynamics.scale, GUESS_COUNT)] for pool in pools]
    roots = dynamics.find_fixed_points(torch.cat(guesses))
    roots, fixed_points = roots[support.contains_points(roots)], []
    while len(roots):
        fixed_points.append(build_fixed_point(dynamics, roots[:1].clone()))
        roots = roots[dynamics.compute_norms(roots - roots[0]) > dynamics.options.merge_distance]
    return [point for point in fixed_points if point.rates[0].real > 0]


def select_boundary_saddles(
    points: list[LimitSet], dynamics: ScaledDynamics, classifier: BasinClassifier
) -> tuple[Saddle, ...]:
    """Return the points with one unstable direction, whose two sides are in different basins."""
    if len(classifier.radii) < 2:
        return ()
    saddles = []
    for point in (point for point in points if (point.rates.real > 0).sum() == 1):
        multipliers, vectors = np.linalg.eig(dynamics.compute_jacobians(point.states)[0])
        offset = point.width * torch.as_tensor(vectors[:, np.abs(multipliers).argmax()].real)
        offset = dynamics.compute_tangent_bases(point.states)[0] @ offset
        sides = point.states + torch.stack([offset, -offset]) * dynamics.scale
        first, second = sorted(classifier.classify_states(sides, dynamics).tolist())
        if 0 <= first < second:
            location, dt = dynamics.decode_states(point.states[0]), dynamics.model.dt
            location = dynamics.embedding.shape_observations(location)
            saddles.append(Saddle(location, point.rates / dt, (first, second), point))
    return tuple(sorted(saddles, key=lambda saddle: saddle.between))
