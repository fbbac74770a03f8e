"""The manifold on which redundant coordinates lie: its intrinsic dimension and its tangent space.

A model with more coordinates than the system has states has eigenvalues for the directions that
leave that manifold. They are harmonics or arbitrary, and depend on the sensors.
"""

from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor

from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.encoding import build_state_names, requires_encoding
from deepkoop.data.pairs import SnapshotPairs
from deepkoop.matching.options import MatchOptions
from deepkoop.matching.polynomial_fits import (
    MAX_REDUNDANCY_FEATURES,
    fit_expansion,
    iterate_polynomials,
)
from deepkoop.models.angle_embedding import AngleEmbedding
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.newton import compute_jacobian
from deepkoop.numerics.tensors import as_tensor, compute_std, draw_normal

# Points that are no graph over a plane are bisected this many times, since a manifold may fold.
MAX_BISECTION_DEPTH = 3
MIN_PATCH_SIZE = 40
# A residual up to this multiple of the propagated measurement noise is explained by that noise.
NOISE_FACTOR = 2.0
PERTURBATION_COUNT = 500


@dataclass(frozen=True)
class Patch:
    """Points, in coordinates in which all standardized observations have the same weight.

    Attributes:
        points: (point, coordinate).
        folds: (point,) the fold of each point's trajectory.
        noise: (sample, coordinate) draws of the measurement noise.
        tolerance: The relative error to which some coordinates must predict the others.
    """

    points: Tensor
    folds: Tensor
    noise: Tensor
    tolerance: float

    def select_points(self, index: Tensor) -> "Patch":
        return replace(self, points=self.points[index], folds=self.folds[index])

    def compute_axes(self) -> Tensor:
        """Return the (coordinate, axis) principal axes of the directions from the median."""
        # Distant points would dominate the offsets themselves, and show curvature, not tangents.
        directions = torch.nn.functional.normalize(self.points - self.points.median(dim=0).values)
        axes: Tensor = torch.linalg.eigh(directions.T @ directions).eigenvectors.flip(1)
        return axes

    def is_manifold(self, dimension: int, depth: int = MAX_BISECTION_DEPTH) -> bool:
        """Whether the patch, or each of its parts, is a graph over ``dimension`` coordinates."""
        if len(self.points) < MIN_PATCH_SIZE:
            return False
        if self.fit_tangent_space(dimension, self.points[:1]) is not None:
            return True
        halves = (self.points @ self.compute_axes()[:, 0]).argsort().chunk(2)
        patches = map(self.select_points, halves)
        return depth > 0 and all(patch.is_manifold(dimension, depth - 1) for patch in patches)

    def fit_tangent_space(self, dimension: int, origin: Tensor) -> Tensor | None:
        """Return (coordinate, dimension) tangents at ``origin``; None if the patch is no graph."""
        axes, is_validation = self.compute_axes(), self.folds == self.folds.max()
        if is_validation.all():
            is_validation = torch.arange(len(self.folds)) >= len(self.folds) * 3 // 4
        # The curvature of a thin patch can have more variance than its last tangent direction.
        for columns in map(list, combinations(range(dimension + 1), dimension)):
            chart, normals = axes[:, columns], axes[:, [*{*range(len(axes))} - {*columns}]]
            inputs, outputs = self.points @ chart, self.points @ normals
            pairs = SnapshotPairs(inputs, inputs, is_validation.long() - 1)
            noise = (self.noise @ normals).std(dim=0)
            limits = self.tolerance * outputs.std(dim=0) + NOISE_FACTOR * noise
            *_, largest = dictionaries = list(iterate_polynomials(pairs, MAX_REDUNDANCY_FEATURES))
            # Low degrees extrapolate best to the validation trajectories. None has a lower training
            # error than the highest, which is therefore tested first.
            for index, dictionary in enumerate([largest, *dictionaries]):
                graph = fit_expansion(dictionary, inputs[~is_validation], outputs[~is_validation])
                errors = (graph(inputs) - outputs).abs()
                # A fast mode shows in few samples, and overfitting only in other trajectories.
                is_fitted = (errors[~is_validation].square().mean(dim=0).sqrt() < limits).all()
                if not index and not is_fitted:
                    break
                if index and is_fitted and (errors[is_validation].quantile(0.75, 0) < limits).all():
                    return chart + normals @ compute_jacobian(graph, origin @ chart, pairs.scale)[0]
        return None


def estimate_tangent_space(
    pairs: SnapshotPairs, origin: Tensor, dynamics: ScaledDynamics, options: MatchOptions
) -> Tensor | None:
    """Return the tangent space of the data, if they have fewer dimensions than columns.

    Args:
        pairs: Snapshot pairs, in the model's states.
        origin: (1, state) a point of an attractor.
        dynamics: The model.
        options: The thresholds.

    Returns:
        (state, intrinsic dimension) tangents at ``origin``; None if no coordinate is redundant.
    """
    model, embedding = dynamics.model, dynamics.embedding
    base = embedding.base if isinstance(embedding, AngleEmbedding) else embedding
    if requires_encoding(embedding):  # The states stand in for the observations.
        base = StateEmbedding(build_state_names(embedding.dimension))
    observations = base.decode_states(dynamics.support.points)
    perturbations = _encode_noise(base, observations.mean(dim=0), compute_std(observations))
    metric = torch.linalg.cholesky(perturbations.T @ perturbations / len(perturbations)).inverse().T
    noise = perturbations * model.noise_radius / base.dimension**0.5
    if isinstance(model, KoopmanModel) and model.noise is not None and base is embedding:
        noise = _encode_noise(base, observations.mean(dim=0), as_tensor(model.noise))
    patch = Patch(pairs.states @ metric, pairs.folds, noise @ metric, options.redundancy_tolerance)
    order = (patch.points - origin @ metric).norm(dim=1).argsort()
    for dimension in range(1, len(metric)):
        if patch.is_manifold(dimension):
            for depth in range(MAX_BISECTION_DEPTH + 1):
                near = patch.select_points(order[: len(order) >> depth].sort().values)
                if (tangents := near.fit_tangent_space(dimension, origin @ metric)) is not None:
                    return torch.inverse(metric).T @ tangents
    return None


def _encode_noise(embedding: StateEmbedding, center: Tensor, std: Tensor) -> Tensor:
    """Return the (sample, state) effects of white noise with (channel,) standard deviations."""
    noise = std * draw_normal(PERTURBATION_COUNT, embedding.delays + 1, embedding.channel_count)
    states = embedding.encode_windows(center + noise)
    return states - states.mean(dim=0)
