"""Deciding which eigenvalues of a fitted operator are eigenvalues of the system.

A small residual shows only that a value is in the pseudospectrum, which for transient data fills a
region of the plane. To first order, an eigenvalue's error is at most its residual times its
condition number. An eigenvalue is trusted if that bound is small, and in addition

- it is negligible, or smaller dictionaries reproduce the eigenvalue; or
- the residual does not accumulate over many steps, as it does for a wrong eigenvalue.

It is also trusted if it is a verified eigenvalue of the flow map's Jacobian at a stable point.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.estimation.candidates import Candidate
from deepkoop.estimation.linearization import Linearization
from deepkoop.estimation.options import SearchOptions
from deepkoop.models.operators import LeastSquaresOperator
from deepkoop.models.spectrum import ROUNDING_TOLERANCE, compute_step_change
from deepkoop.numerics.tensors import multiply_complex

# The sizes of the smaller dictionaries that must reproduce an eigenvalue, as fractions of the rank.
TRUNCATION_FRACTIONS = (2 / 3, 5 / 6)
# The number of states at which the folds are compared, and of pairs at each lag.
SAMPLE_COUNT = 300
# Lags are counted from the end of a delay window, so that the two states share no noise.
LAGS = (4, 16, 64, 256)
# Each lag needs this many pairs.
MIN_LAGGED_PAIRS = 50
# A residual accumulates if, per step, it exceeds this fraction of the one-step residual.
MAX_ACCUMULATION = 0.25
# A linear delay model with fewer modes has no spare components: truncation would break true ones.
MAX_UNTESTED_MODES = 25


@dataclass(frozen=True)
class ValidationEvidence:
    """What model selection knows about a spectrum, beyond the operator's own statistics.

    Attributes:
        features: (sample, feature) the features of some of the data's states.
        deviations: (row, feature) mean-scaled jackknife deviations of the next features.
        lagged_features: For increasing lags, (2, pair, feature) features of measured states that
            are that many steps apart.
        linearization: The flow map's verified Jacobian eigenvalues.
    """

    features: Tensor
    deviations: Tensor
    lagged_features: dict[int, Tensor]
    linearization: Linearization | None

    @classmethod
    def from_candidate(
        cls, candidate: Candidate, folds: TrajectoryKFold, linearization: Linearization | None
    ) -> "ValidationEvidence":
        """Lift the states that the tests need."""
        flow_map, embedding, buffer = candidate.flow_map, candidate.pairs.embedding, folds.buffer
        states, members = _subsample_rows(candidate.pairs.states), (flow_map, *candidate.ensemble)
        lifted = flow_map.dictionary(torch.stack([member(states) for member in members]))
        deviations = (lifted[1:] - lifted[0]).flatten(0, 1)
        indices, lagged_features = folds.informative_indices, {}
        indices = indices[buffer.past_counts[indices] >= embedding.delays]
        for lag in (embedding.delays + lag for lag in LAGS):
            first = _subsample_rows(indices[buffer.future_counts[indices] >= lag])
            if len(first) >= MIN_LAGGED_PAIRS:
                ends = [embedding.encode_samples(buffer, first + k) for k in (0, lag)]
                lagged_features[lag] = flow_map.dictionary(torch.stack(ends))
        return cls(lifted[0], deviations / len(deviations) ** 0.5, lagged_features, linearization)


@dataclass(frozen=True)
class Eigenpairs:
    """An operator's eigendecomposition.

    Attributes:
        operator: The fitted operator.
        ridge: Its regularization; None for a linear model, which has no smaller dictionary.
        multipliers: (mode,) the eigenvalues.
        vectors: (rank, mode) unit eigenvectors in the operator's orthonormal basis.
        residuals: (mode,) their one-step residuals.
    """

    operator: LeastSquaresOperator
    ridge: float | None
    multipliers: Tensor
    vectors: Tensor
    residuals: Tensor

    def evaluate_eigenfunctions(self, features: Tensor) -> Tensor:
        """Map (..., feature) features to (..., mode) values."""
        return multiply_complex(features @ self.operator.basis, self.vectors)

    def compute_truncation_shifts(self) -> Tensor:
        """Return each eigenvalue's largest distance from the spectra of smaller dictionaries.

        The basis is orthonormal and sorted by singular value, so the leading blocks of the matrix
        are the operators on the dictionary's leading principal components.
        """
        if self.ridge is None:
            return torch.zeros_like(self.residuals)
        rank = int((self.operator.squared_singular_values > self.ridge).sum())
        return self.compute_block_shifts(self.operator.reduced_matrix, rank)

    def compute_block_shifts(self, matrix: Tensor, rank: int) -> Tensor:
        """Return each eigenvalue's largest distance from the spectra of leading blocks."""
        sizes = [max(1, int(fraction * rank)) for fraction in TRUNCATION_FRACTIONS]
        spectra = [torch.linalg.eigvals(matrix[:size, :size]) for size in sizes]
        shifts = [(self.multipliers[:, None] - others).abs().amin(dim=1) for others in spectra]
        return torch.stack(shifts).amax(dim=0)

    def compute_lagged_residuals(self, evidence: ValidationEvidence, max_residual: float) -> Tensor:
        """Return each mode's smallest residual per step, over the lags before a large residual."""
        best = torch.full_like(self.residuals, torch.inf)
        is_coherent = torch.ones_like(best, dtype=torch.bool)
        for lag, features in evidence.lagged_features.items():
            first, last = self.evaluate_eigenfunctions(features)
            predicted = self.multipliers**lag * first
            residuals = (last - predicted).norm(dim=0) / predicted.norm(dim=0)
            is_coherent &= residuals <= max_residual
            per_step = residuals * self.multipliers.abs() / lag
            best = torch.where(is_coherent, best.minimum(per_step), best)
        return best


@dataclass(frozen=True)
class Verification:
    """The (mode,) results of ``verify_eigenvalues``.

    Attributes:
        errors: The estimated error of each discrete-time eigenvalue.
        relative_errors: That of each rate, as a fraction of it.
        is_trusted: Whether it is an eigenvalue of the system.
        is_invariant: Whether it cannot be distinguished from one.
        is_jacobian: Whether it is an eigenvalue of the linearization.
    """

    errors: Tensor
    relative_errors: Tensor
    is_trusted: Tensor
    is_invariant: Tensor
    is_jacobian: Tensor


def verify_eigenvalues(
    eigenpairs: Eigenpairs,
    evidence: ValidationEvidence | None,
    step_length: float,
    delays: int,
    options: SearchOptions,
) -> Verification:
    """Apply this module's tests.

    Args:
        eigenpairs: What to test.
        evidence: None for a fit without validation, which is tested on its statistics alone.
        step_length: The state's RMS change in one step, in standard deviations.
        delays: The number of delays in the state.
        options: The thresholds.
    """
    multipliers, residuals = eigenpairs.multipliers, eigenpairs.residuals
    condition_numbers = torch.linalg.inv_ex(eigenpairs.vectors).inverse.norm(dim=1)
    perturbations = residuals.clamp(min=ROUNDING_TOLERANCE**2)
    if evidence is not None:
        deviations = eigenpairs.evaluate_eigenfunctions(evidence.deviations)
        perturbations = perturbations.hypot(deviations.norm(dim=0))
    errors = (condition_numbers * perturbations).nan_to_num(torch.inf, torch.inf)

    # An invariant function does not change, so the state's own step length is its reference.
    max_distances = errors.clamp(max=options.max_eigenvalue_shift * step_length)
    is_invariant = (1 - multipliers).abs() <= max_distances + ROUNDING_TOLERANCE
    reference = max(step_length, ROUNDING_TOLERANCE)
    change = torch.where(is_invariant, reference, compute_step_change(multipliers))
    max_errors = options.max_eigenvalue_error * change
    max_shifts = options.max_eigenvalue_shift * change
    max_window_residual = options.max_window_residual / (delays + 1) ** 0.5
    max_residuals = (options.max_residual_ratio * change).clamp(max=max_window_residual)
    is_trusted = (residuals <= max_residuals) & (errors <= max_errors)
    if (is_trusted & (errors > max_shifts)).any():
        # Continuous spectrum is well conditioned, but its approximations move with the dictionary.
        is_trusted &= errors.minimum(eigenpairs.compute_truncation_shifts()) <= max_shifts

    is_jacobian = torch.zeros_like(is_trusted)
    if evidence is not None:
        lagged = eigenpairs.compute_lagged_residuals(evidence, options.max_window_residual)
        is_persistent = lagged <= MAX_ACCUMULATION * residuals
        is_persistent &= condition_numbers * lagged <= max_errors
        if eigenpairs.ridge is not None:
            # Along a transient, nonlinear features can follow any exponential for any time.
            is_persistent &= (1 - multipliers.abs()).abs() <= 2 * max_shifts
        errors = torch.where(is_persistent, condition_numbers * lagged, errors)
        if evidence.linearization is not None:
            indices, is_matched = evidence.linearization.match_eigenvalues(multipliers, options)
            is_jacobian[indices[is_matched]] = True
            errors[indices[is_matched]] = evidence.linearization.errors[is_matched]
        is_trusted |= is_persistent
        if eigenpairs.ridge is None and delays and len(multipliers) > MAX_UNTESTED_MODES:
            # Many exponentials fit a nonlinear transient too, but they move with the rank.
            matrix = eigenpairs.operator.compute_matrix()
            shifts = eigenpairs.compute_block_shifts(matrix, len(matrix))
            is_trusted &= errors.minimum(shifts) <= max_shifts
        is_trusted |= is_jacobian
    return Verification(
        errors, errors / change, is_trusted, is_invariant & ~is_jacobian, is_jacobian
    )


def _subsample_rows(rows: Tensor) -> Tensor:
    return rows[:: max(1, len(rows) // SAMPLE_COUNT)]
