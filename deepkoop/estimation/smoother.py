"""Fitting a flow map jointly with the true states behind noisy samples.

Each iteration smooths the trajectories with the current flow map, and then refits the map about
the smoothed states by generalized least squares, weighted with the covariance of its residuals.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.estimation.candidates import Candidate, EmbeddedPairs, solve_folds
from deepkoop.estimation.cross_validation import ValidationWindows
from deepkoop.estimation.regression import compute_finite_features, get_ridge_grid
from deepkoop.models.dictionaries import Dictionary
from deepkoop.models.embedding import StateEmbedding
from deepkoop.models.expansion import FlowMap, simulate_steps
from deepkoop.numerics.newton import compute_jacobian
from deepkoop.numerics.smoothing import ResidualCovariance
from deepkoop.numerics.tensors import RowFunction, build_identity, compute_rms

# All states' weights are solved for together, so the cost grows as rows times unknowns squared.
ROW_BUDGET = 24_000
MAX_UNKNOWNS = 1_100
RIDGES = np.logspace(0, -16, 33)
VARIANCE_ITERATIONS = 6
# As a fraction of the noise. An estimate about a biased flow map would be large, and confirm the
# bias: heavy damping plus disturbances explains noisy pairs nearly as well.
INITIAL_DISTURBANCE = 0.2
# A forecast with an RMS error of this many standard deviations has diverged, and has not merely
# entered the wrong basin. It costs as much as this many filtered windows.
DIVERGENCE_ERROR, DIVERGENCE_COST = 4.0, 3.0
# Heavy noise is partly estimated as disturbance: up to these fractions of it, and of the motion.
NOISE_LEAKAGE, MAX_MOTION_LEAKAGE = 0.15, 0.25
# A log-likelihood ratio that white noise exceeds with a probability of about 0.2%.
MIN_CORRELATION_EVIDENCE = 4.0
# Oversampled data are averaged in blocks, down to this many samples per time scale.
MIN_SAMPLES_PER_TIME_SCALE = 10


@dataclass(frozen=True)
class Smoother:
    """Noisy pairs, and the current estimate of their true states.

    Attributes:
        measured: Sequences of consecutive pairs, each ``stride`` steps apart.
        stride: The number of samples that were averaged into each of theirs.
        scale: (state,) the unit of the residuals.
        covariance: Of the residuals.
        states: (pair, state) the smoothed first state of each pair.
        midpoints: (pair, state) the flow map's state halfway through the pair.
        residuals: (pair, state) the flow map's error, linearized about ``states``.
        flow_map: The map that all these belong to.
    """

    measured: EmbeddedPairs
    stride: int
    scale: Tensor
    covariance: ResidualCovariance
    states: Tensor
    midpoints: Tensor
    residuals: Tensor
    flow_map: RowFunction

    @classmethod
    def from_flow_map(
        cls,
        flow_map: RowFunction,
        embedding: StateEmbedding,
        scale: Tensor,
        folds: TrajectoryKFold,
        *,
        is_averaged: bool = True,
    ) -> "Smoother":
        """Start from the measured states. ``is_averaged`` allows block means of dense samples."""
        budget, stride = ROW_BUDGET // embedding.dimension, 1
        if is_averaged:
            stride = len(folds.informative_indices) // budget
            stride = max(1, min(stride, folds.time_scale // MIN_SAMPLES_PER_TIME_SCALE))
        buffer, block_starts = folds.buffer.average_blocks(stride)
        chunk = min(max(20, 2 * folds.time_scale // stride), budget // 20)
        indices = buffer.subsample_indices(
            budget, before=embedding.delays, chunk=chunk, seed=folds.seed
        )
        states, next_states = (embedding.encode_samples(buffer, indices + k) for k in (0, 1))
        pair_folds = folds.sample_folds[block_starts[indices]]
        pairs = EmbeddedPairs(states, next_states, pair_folds, embedding)
        midpoints, jacobians, residuals = _linearize_pairs(flow_map, pairs, states, stride, scale)
        variance = residuals.square().mean(dim=0).clamp(min=torch.finfo(torch.float64).eps ** 2) / 3
        is_linked, disturbance = indices.diff() == 1, INITIAL_DISTURBANCE**2 * variance
        covariance = ResidualCovariance(
            jacobians, is_linked.to(scale.device), variance, disturbance
        )
        return cls(pairs, stride, scale, covariance, states, midpoints, residuals, flow_map)

    @property
    def noise(self) -> Tensor:
        """(state,) the standard deviation of one sample's measurement error."""
        lags = np.abs(np.arange(self.stride) - np.arange(self.stride)[:, None]) / self.stride
        averaging_gain = float(np.mean(self.covariance.correlation**lags))
        return (self.covariance.noise / averaging_gain).sqrt() * self.scale

    @property
    def unexplained_fraction(self) -> float:
        """The fraction of the motion that neither the flow map nor white noise explains.

        Correlated noise is not subtracted, since it may be a hidden state that delays would reveal.
        """
        if self.covariance.correlation:
            white = _fit_variances(replace(self.covariance, correlation=0.0), self.residuals, 2)
            return replace(self, covariance=white).unexplained_fraction
        states, next_states = self.estimate_states()
        motion = compute_rms((next_states - states) / self.scale)
        noise = compute_rms(self.covariance.noise.sqrt())
        leakage = min(NOISE_LEAKAGE * noise, MAX_MOTION_LEAKAGE * motion)
        return max(compute_rms(self.covariance.disturbance.sqrt()) - leakage, 0.0) / motion

    def select_pairs(self, indices: Tensor) -> "Smoother":
        """Return the smoother of the pairs at some increasing indices."""
        return replace(
            self,
            measured=self.measured.select_pairs(indices),
            covariance=self.covariance.select_pairs(indices),
            states=self.states[indices],
            midpoints=self.midpoints[indices],
            residuals=self.residuals[indices],
        )

    def estimate_states(self) -> tuple[Tensor, Tensor]:
        """Return both smoothed states of every pair."""
        errors, next_errors = self.covariance.estimate_errors(self.residuals)
        pairs, scale = self.measured, self.scale
        return pairs.states - errors * scale, pairs.next_states - next_errors * scale

    def build_smoothed_pairs(self) -> EmbeddedPairs:
        """Return smoothed pairs one step apart, which keep what the flow map fails to explain."""
        states, next_states = self.estimate_states()
        residuals = (next_states - simulate_steps(self.flow_map, states, self.stride)) / self.stride
        return replace(self.measured, states=states, next_states=self.flow_map(states) + residuals)

    def update_states(self, flow_map: RowFunction) -> "Smoother":
        """Return the smoother with the states and the noise model of another flow map."""
        smoother, states = self, self.states
        pairs, stride, scale = self.measured, self.stride, self.scale
        for iteration in range(2):
            midpoints, jacobians, errors = _linearize_pairs(flow_map, pairs, states, stride, scale)
            covariance = _fit_variances(replace(smoother.covariance, jacobians=jacobians), errors)
            if iteration:
                covariance = _select_correlation(covariance, errors)
            smoother = Smoother(
                pairs, stride, scale, covariance, states, midpoints, errors, flow_map
            )
            states = smoother.estimate_states()[0]
        return smoother

    def whiten_regression(self, features: Tensor, target: Tensor) -> Tensor:
        """Return the (pair * state, feature * state + 1) rows of generalized least squares."""
        identity = build_identity(len(self.scale), features)
        design = (features.T[:, None, :, None] * identity[:, None, :]).flatten(0, 1)
        return self.covariance.whiten_residuals(torch.cat([design, target[None]])).flatten(1).T

    def fit_candidate(
        self, dictionary: Dictionary, windows: ValidationWindows, ridge: float | None
    ) -> Candidate:
        """Fit a dictionary's flow map, scored by its whitened residuals on the validation folds."""
        dimension, fold_count, covariance = len(self.scale), windows.fold_count, self.covariance
        # The regression target is the state one step after each midpoint.
        target = self.residuals / self.stride + self.flow_map(self.midpoints) / self.scale
        unit = float((covariance.noise + covariance.disturbance).mean().sqrt())
        matrix = unit * self.whiten_regression(
            compute_finite_features(dictionary, self.midpoints), target
        )
        folds = self.measured.folds.repeat_interleave(dimension)
        ridges = get_ridge_grid(dictionary, dimension, ridge, RIDGES)
        weights = solve_folds(matrix, folds, fold_count, dictionary, dimension, ridges, dimension)
        losses = matrix.new_zeros(len(ridges))
        for fold in range(fold_count):
            rows = matrix[folds == fold]
            losses += (rows[:, :-1] @ weights[fold, ..., 0].T - rows[:, -1:]).square().sum(dim=0)
        weights = weights[..., 0].unflatten(2, (-1, dimension)) * self.scale
        # A filter is corrected by every sample, so its loss does not show diverging rollouts.
        checked = set()
        while (best := int(losses.argmin())) not in checked:
            checked.add(best)
            flow_maps = FlowMap(dictionary, weights[:-1, best : best + 1])
            errors = windows.evaluate_flow_maps(flow_maps, self.measured.embedding)
            losses[best] *= 1 + DIVERGENCE_COST * (errors > DIVERGENCE_ERROR**2).double().mean()
        score = float(losses[best]) * (self.stride / unit) ** 2
        return Candidate.from_weights(
            self.measured, dictionary, weights[:, best], float(ridges[best]), score
        )


def _fit_variances(
    covariance: ResidualCovariance, residuals: Tensor, repeats: int = 1
) -> ResidualCovariance:
    for _ in range(repeats * VARIANCE_ITERATIONS):
        covariance = covariance.update_variances(residuals)
    return covariance


def _select_correlation(covariance: ResidualCovariance, residuals: Tensor) -> ResidualCovariance:
    """Return a covariance with AR(1) noise if a likelihood-ratio test rejects white noise."""
    colored, evidence = covariance.fit_correlation(residuals)
    if covariance.correlation or evidence > MIN_CORRELATION_EVIDENCE:
        return _fit_variances(colored, residuals)
    return covariance


def _linearize_pairs(
    flow_map: RowFunction, measured: EmbeddedPairs, states: Tensor, stride: int, scale: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the midpoints, the Jacobians over a stride, and the residuals about ``states``."""
    midpoints = simulate_steps(flow_map, states, stride // 2)
    jacobians = compute_jacobian(flow_map, midpoints, scale) * scale / scale[:, None]
    jacobians = torch.linalg.matrix_power(jacobians, stride)
    propagated = torch.einsum("poi,pi->po", jacobians, (measured.states - states) / scale)
    predicted = simulate_steps(flow_map, midpoints, stride - stride // 2)
    return midpoints, jacobians, (measured.next_states - predicted) / scale - propagated
