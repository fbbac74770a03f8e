"""An independent Bayesian refit of a flow map near a set of states, which reveals the map's bias.

Resampling shows only a fit's variance. The refit is an affine function plus Gaussians with a normal
prior on their weights (model discrepancy; Kennedy and O'Hagan, 2001). It is solved by generalized
least squares with the smoother's noise model, on ever smaller neighborhoods of the states.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.noise import MAX_SMOOTHED_DIMENSION, NEGLIGIBLE_RESIDUAL, is_noise_like
from deepkoop.estimation.smoother import Smoother
from deepkoop.models.dictionaries import RBF, Dictionary
from deepkoop.models.embedding import StateEmbedding
from deepkoop.numerics.least_squares import compress_rows
from deepkoop.numerics.neighbors import NearestNeighbors
from deepkoop.numerics.newton import compute_jacobian
from deepkoop.numerics.smoothing import MIN_VARIANCE_RATIO
from deepkoop.numerics.tensors import RowFunction, as_tensor, compute_rms, compute_std, draw_normal

# The Gaussians' width is this many standard deviations of a neighborhood, times sqrt(dimension).
CENTER_COUNT, WIDTH = 40, 1.0
# The pair counts of the neighborhoods. Noise is averaged best over many pairs, and the smooth error
# of a fit to noise-free data is resolved best on few.
NOISY_PAIR_COUNTS, NOISE_FREE_PAIR_COUNTS = (12_000, 2_000, 300), (900, 300, 100)
# Candidate prior standard deviations of the weights, in units of the best-determined one's error.
PRIOR_SCALES = np.logspace(-4, 10, 57)
# The prior is the widest whose log marginal likelihood is within this of the maximum.
LIKELIHOOD_MARGIN = 1.0
MAX_EVALUATION_POINTS = 20


@dataclass(frozen=True)
class FlowMapSamples:
    """The maps ``dictionary(x) @ weights + baseline(x)``, for (sample, feature, state) weights."""

    dictionary: Dictionary
    weights: Tensor
    baseline: RowFunction | None

    def __call__(self, states: Tensor) -> Tensor:
        """Advance (sample, point, state) states, each with its own sample."""
        values = self.dictionary.compute_expansion(states, self.weights)
        return values + self.baseline(states) if self.baseline else values

    def select_sample(self, index: int) -> RowFunction:
        """Return one sample as a flow map of (..., state) states."""
        samples = replace(self, weights=self.weights[index])
        return lambda states: samples(states.reshape(-1, states.shape[-1])).reshape(states.shape)


@dataclass(frozen=True)
class DiscrepancyModel:
    """A flow map's residuals on the data, with their covariance.

    Attributes:
        smoother: The pairs, their smoothed states and the residuals.
        is_noisy: Whether the residuals are random. The flow map has then absorbed part of them, so
            the refit replaces it. Otherwise they are its error, and the refit corrects it.
    """

    smoother: Smoother
    is_noisy: bool

    @classmethod
    def from_trajectories(
        cls,
        data: Trajectories,
        flow_map: RowFunction,
        embedding: StateEmbedding,
        scale: Tensor,
        has_noise: bool,
    ) -> "DiscrepancyModel | None":
        """Compute the residuals; None if the state is too large or the pairs are too few."""
        pair_count = (data.lengths - 1 - embedding.delays).clip(0).sum()
        if embedding.dimension > MAX_SMOOTHED_DIMENSION or pair_count < CENTER_COUNT:
            return None
        folds = TrajectoryKFold(SampleBuffer.from_trajectories(data), seed=0)
        smoother = Smoother.from_flow_map(flow_map, embedding, scale, folds, is_averaged=has_noise)
        residuals, covariance = smoother.residuals, smoother.covariance
        if len(residuals) < CENTER_COUNT or not residuals.isfinite().all():
            return None
        is_random = is_noise_like(smoother.states[1:], residuals[:-1], residuals[1:])
        if not has_noise and (not is_random or compute_rms(residuals) < NEGLIGIBLE_RESIDUAL):
            variance = covariance.noise.clamp(min=MIN_VARIANCE_RATIO * covariance.noise.max())
            covariance = replace(covariance, noise=0 * variance, disturbance=variance)
            return cls(replace(smoother, covariance=covariance), False)
        smoother = smoother.update_states(flow_map)
        if smoother.covariance.correlation:
            smoother = smoother.update_states(flow_map)
        return cls(smoother, True)

    def sample_flow_maps(self, states: Tensor, sample_count: int) -> FlowMapSamples:
        """Draw flow maps from the posterior that is most informative at (point, state) states."""
        smoother, states = self.smoother, states[:: 1 + len(states) // MAX_EVALUATION_POINTS]
        distances = NearestNeighbors(states, smoother.scale).compute_distances(smoother.midpoints)
        counts = NOISY_PAIR_COUNTS if self.is_noisy else NOISE_FREE_PAIR_COUNTS
        candidates = [
            self._draw_samples(distances.argsort()[:count].sort().values, sample_count)
            for count in sorted({min(count, len(distances)) for count in counts})
        ]
        return min(candidates, key=lambda samples: self._score_samples(samples, states))

    def _score_samples(self, samples: FlowMapSamples, states: Tensor) -> float:
        """Return the Jacobians' variance, minus the squared error that a correction resolves."""
        scale = self.smoother.scale
        gradients = compute_jacobian(samples.dictionary, states, scale) * scale
        jacobians = torch.einsum("pfi,sfo->spoi", gradients, samples.weights / scale)
        resolved = 0 if self.is_noisy else jacobians.mean(dim=0).square().sum()
        return float((jacobians.var(dim=0).sum() - resolved).nan_to_num(torch.inf))

    def _draw_samples(self, indices: Tensor, sample_count: int) -> FlowMapSamples:
        smoother = self.smoother.select_pairs(indices)
        states, scale, dimension = smoother.midpoints, smoother.scale, len(smoother.scale)
        width = WIDTH * dimension**0.5 * compute_std(states)
        dictionary = RBF(CENTER_COUNT, width).adapt(states)
        target = smoother.residuals / smoother.stride
        target = target + self.is_noisy * smoother.flow_map(states) / scale
        rows = smoother.whiten_regression(dictionary(states), target)
        # A unit prior on the standardized Jacobian bounds it along directions that the data lack.
        inverse_stds = torch.cat([scale.new_zeros(1), scale]).repeat_interleave(dimension)
        weights = _sample_posterior(rows, inverse_stds, sample_count)
        weights = weights.unflatten(1, (-1, dimension)) * scale
        return FlowMapSamples(dictionary, weights, None if self.is_noisy else smoother.flow_map)


def _sample_posterior(rows: Tensor, inverse_stds: Tensor, sample_count: int) -> Tensor:
    """Return (sample, column) weights that regress the last column of ``rows`` on the others.

    The first weights have weak priors, with the given inverse standard deviations. The others'
    prior variance and the variance of the rows are estimated by restricted maximum likelihood.
    """
    size, free_count = rows.shape[1], len(inverse_stds)
    freedom = len(rows) - free_count
    factor = compress_rows(torch.cat([rows, rows.new_zeros(size, size)]))
    left, values, _ = torch.linalg.svd(factor[free_count:-1, free_count:-1])
    scales = as_tensor(PRIOR_SCALES) / values[0]
    gains = 1 + (scales[:, None] * values).square()
    squares = ((left.T @ factor[free_count:-1, -1]).square() / gains).sum(dim=1)
    variances = ((squares + factor[-1, -1] ** 2) / freedom).clamp(min=torch.finfo(rows.dtype).tiny)
    likelihoods = -(freedom * variances.log() + gains.log().sum(dim=1)) / 2
    index = (likelihoods >= likelihoods.max() - LIKELIHOOD_MARGIN).nonzero().max()
    std, others = variances[index].sqrt(), (1 / scales[index]).expand(size - free_count)
    factor = compress_rows(torch.cat([factor, torch.cat([std * inverse_stds, others]).diag()[:-1]]))
    targets = factor[:-1, -1:] + std * draw_normal(size - 1, sample_count)
    weights: Tensor = torch.linalg.solve_triangular(factor[:-1, :-1], targets, upper=True)
    return weights.T
