"""The covariance of one-step residuals along sequences of noisy samples.

With measurement errors ``e`` and disturbances ``q``, the residual of pair ``k`` is
``e[k + 1] - jacobian[k] @ e[k] + q[k]``. For white ``e`` the covariance is block tridiagonal, and
one banded Cholesky factor does the work of a Kalman filter and smoother. For autoregressive ``e``,
the factor is the Kalman filter of ``e`` itself, written as a banded triangular system.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.linalg import cholesky_banded, solveh_banded
from scipy.linalg.lapack import dtbtrs
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor

from deepkoop.numerics.tensors import Array, build_identity, draw_normal

# Random numbers in each stochastic trace estimate, which makes it accurate to about 1%.
PROBE_VALUES = 40_000
# Relative to the largest variance. Keeps the covariance invertible.
MIN_VARIANCE_RATIO = 1e-8
# Noise that is more strongly correlated is a drift, which no filter separates from the state.
MAX_CORRELATION = 0.95
# The residual values from which a correlation is estimated, and the likelihood evaluations.
CORRELATION_VALUES, MAX_EVALUATIONS = 4_000, 30


@dataclass(frozen=True)
class ResidualCovariance:
    """The covariance of a sequence of residuals.

    Attributes:
        jacobians: (pair, output, input) the flow map's Jacobian at each pair.
        is_linked: (pair - 1,) whether the next pair starts where this one ends.
        noise: (state,) the variance of the measurement errors.
        disturbance: (state,) the variance of what the flow map fails to explain.
        correlation: The AR(1) coefficient of the measurement errors; 0 for white noise.
    """

    jacobians: Tensor
    is_linked: Tensor
    noise: Tensor
    disturbance: Tensor
    correlation: float = 0.0

    @cached_property
    def _factor(self) -> Array:
        if self.correlation:
            return self._build_kalman_filter()
        propagated = self.jacobians * self.noise
        diagonal = propagated @ self.jacobians.mT + (self.noise + self.disturbance).diag()
        bands = self._pack_bands(diagonal, -propagated[1:])
        factor: Array = cholesky_banded(bands, lower=True)
        return factor

    def select_pairs(self, indices: Tensor) -> "ResidualCovariance":
        """Return the covariance of the pairs at some increasing indices."""
        is_linked = self.is_linked[indices[:-1]] & (indices.diff() == 1)
        return replace(self, jacobians=self.jacobians[indices], is_linked=is_linked)

    def whiten_residuals(self, series: Tensor) -> Tensor:
        """Decorrelate (series, pair, state) residuals, to unit variance."""
        return self._solve_triangular(series, "N")

    def estimate_errors(self, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the most likely (pair, state) measurement errors of each pair's two samples."""
        weighted = self._solve_triangular(self.whiten_residuals(residuals[None]), "T")
        errors = self._apply_correlation(self._compute_gradients(weighted))[0] * self.noise
        return errors[self._sample_indices], errors[self._sample_indices + 1]

    def update_variances(self, residuals: Tensor) -> "ResidualCovariance":
        """Take one fixed-point step towards the maximum-likelihood variances.

        Each is scaled by its squared gradient for the residuals, over that for simulated ones.
        """
        probes = draw_normal(1 + PROBE_VALUES // residuals.numel(), *residuals.shape).to(residuals)
        series = torch.cat([self.whiten_residuals(residuals[None]), probes])
        weighted = self._solve_triangular(series, "T")
        gradients = self._compute_gradients(weighted)
        noise_sums = (gradients * self._apply_correlation(gradients)).sum(dim=1)
        sums = torch.stack([noise_sums, weighted.square().sum(dim=1)])
        variances = torch.stack([self.noise, self.disturbance]) * sums[:, 0] / sums[:, 1:].mean(1)
        noise, disturbance = variances.clamp(min=MIN_VARIANCE_RATIO * float(variances.max()))
        return replace(self, noise=noise, disturbance=disturbance)

    def fit_correlation(self, residuals: Tensor) -> tuple["ResidualCovariance", float]:
        """Return the most likely covariance with AR(1) noise, and the evidence for its correlation.

        The evidence is the log-likelihood ratio against the most likely mix of white noise and
        disturbances.
        """
        count = CORRELATION_VALUES // residuals.shape[1]
        subset = self.select_pairs(torch.arange(len(residuals), device=residuals.device)[:count])
        variance = 2 * (1 - self.correlation) * self.noise + self.disturbance
        variance = variance.clamp(min=MIN_VARIANCE_RATIO**0.5 * float(variance.max()))

        def build_covariance(correlation: float, log_ratio: float) -> ResidualCovariance:
            noise, disturbance = variance / (2 - 2 * correlation), variance * 10**log_ratio
            return replace(subset, noise=noise, disturbance=disturbance, correlation=correlation)

        def compute_loss(*parameters: float) -> float:
            return -build_covariance(*parameters)._compute_likelihood(residuals[:count])[0]

        result = minimize(
            lambda x: compute_loss(*x.tolist()),
            x0=[0.7, -2],
            method="Nelder-Mead",
            bounds=[(0, MAX_CORRELATION), (-4, 1)],
            options={
                "initial_simplex": [[0.7, -2.5], [0.3, -2], [0.85, -1]],
                "maxfev": MAX_EVALUATIONS,
            },
        )
        best = build_covariance(*result.x.tolist())
        likelihood, factor = best._compute_likelihood(residuals[:count])
        white = minimize_scalar(
            lambda x: compute_loss(0.0, float(x)), bounds=(-4, 4), options={"xatol": 0.1}
        )
        current = replace(subset, correlation=0)._compute_likelihood(residuals[:count])[0]
        noise, disturbance = factor * best.noise, factor * best.disturbance
        fitted = replace(self, noise=noise, disturbance=disturbance, correlation=best.correlation)
        return fitted, likelihood - max(-white.fun, current)

    def _compute_likelihood(self, residuals: Tensor) -> tuple[float, float]:
        """Return the log-likelihood, maximized over a factor on both variances, and that factor."""
        factor = float(self.whiten_residuals(residuals[None]).square().mean())
        return -residuals.numel() * np.log(factor) / 2 - np.log(self._factor[0]).sum(), factor

    @cached_property
    def _sample_indices(self) -> Tensor:
        """(pair,) the index of each pair's first sample, among the samples of all sequences."""
        return torch.nn.functional.pad((2 - self.is_linked.long()).cumsum(0), (1, 0))

    def _compute_gradients(self, weighted: Tensor) -> Tensor:
        """Map (series, pair, state) weighted residuals to (series, sample, state) gradients."""
        indices = self._sample_indices
        gradients = weighted.new_zeros(len(weighted), int(indices[-1]) + 2, weighted.shape[2])
        gradients[:, indices] = -torch.einsum("poi,spo->spi", self.jacobians, weighted)
        gradients[:, indices + 1] += weighted
        return gradients

    def _apply_correlation(self, series: Tensor) -> Tensor:
        """Multiply (series, sample, state) by the correlation matrix, whose inverse is banded."""
        if not self.correlation:
            return series
        indices, gain = self._sample_indices.numpy(force=True), 1 / (1 - self.correlation**2)
        bands = np.stack([np.ones(series.shape[1]), np.zeros(series.shape[1])])
        bands[0, indices] += gain - 1
        bands[0, indices + 1] += gain - 1
        bands[1, indices] = -gain * self.correlation
        columns = series.transpose(0, 1)
        solution = solveh_banded(bands, columns.flatten(1).numpy(force=True), lower=True)
        return torch.as_tensor(solution).to(series).reshape(columns.shape).transpose(0, 1)

    def _build_kalman_filter(self) -> Array:
        """Return the bands that give each pair's predicted error and its whitened residual."""
        correlation, jacobians = self.correlation, self.jacobians
        identity, innovation = build_identity(len(self.noise), jacobians), self.noise
        innovation = innovation * (1 - correlation**2)
        covariances = self._compute_error_covariances(innovation)
        output = correlation * identity - jacobians
        floor = (innovation + self.disturbance).diag()
        root, failures = torch.linalg.cholesky_ex(output @ covariances @ output.mT + floor)
        if (is_failed := failures > 0).any():
            # Under a huge Jacobian the Riccati step cancels, so the filter restarts there.
            covariances[is_failed] = self.noise.diag()
            root = torch.linalg.cholesky(output @ covariances @ output.mT + floor)
        cross = correlation * output @ covariances + innovation.diag()
        gain = torch.linalg.solve_triangular(root, cross, upper=False).mT
        identity, zeros = identity.expand_as(root), torch.zeros_like(root)
        diagonal = torch.cat([torch.cat([identity, zeros], 2), torch.cat([output, root], 2)], 1)
        update = torch.cat([correlation * identity, gain], 2)
        return self._pack_bands(diagonal, -torch.cat([update, 0 * update], 1)[:-1])

    def _compute_error_covariances(self, innovation: Tensor) -> Tensor:
        """Return the covariance of each pair's first error, given the residuals before it.

        The Cholesky factorization of the errors' precision matrix solves the Riccati recursion.
        """
        size, correlation = len(innovation), self.correlation
        weighted = self.jacobians / self.disturbance[:, None]
        is_continued = torch.nn.functional.pad(self.is_linked, (1, 0))[:, None]
        prior = torch.where(is_continued, 1 / self.disturbance + 1 / innovation, 1 / self.noise)
        own = self.jacobians.mT @ weighted + (correlation**2 / innovation).diag()
        coupling = -weighted[:-1] - (correlation / innovation).diag()
        bands = cholesky_banded(self._pack_bands(prior.diag_embed() + own, coupling), lower=True)
        root = torch.zeros_like(own)
        for offset, band in enumerate(torch.as_tensor(bands[:size]).to(own)):
            root.diagonal(-offset, 1, 2).copy_(band.view(-1, size)[:, : size - offset])
        covariances: Tensor = torch.linalg.inv(root @ root.mT - own)
        return covariances

    def _pack_bands(self, diagonal: Tensor, subdiagonal: Tensor) -> Array:
        """Return the lower bands of a block matrix, without the blocks between unlinked pairs."""
        count, size, _ = diagonal.shape
        column = diagonal.new_zeros(count, 3 * size, size)
        column[:, :size] = diagonal
        column[:-1, size : 2 * size] = subdiagonal * self.is_linked[:, None, None]
        bands = [column.diagonal(-offset, 1, 2).flatten() for offset in range(2 * size)]
        return torch.stack(bands).numpy(force=True)

    def _solve_triangular(self, series: Tensor, transpose: str) -> Tensor:
        size = series.shape[2]
        if self.correlation:
            series = torch.nn.functional.pad(series, (size, 0))
        columns = series.flatten(1).numpy(force=True).T
        solution, _ = dtbtrs(self._factor, columns, uplo="L", trans=transpose)
        return torch.as_tensor(solution.T, device=series.device).reshape(series.shape)[..., -size:]
