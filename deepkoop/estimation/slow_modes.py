"""The slow eigenvalues of a stochastic system: their lag, standard errors and trust.

Measurement noise and variables that the features omit make every mode look too fast at a lag of
one step. The one-step residuals of the slow functions are therefore made orthogonal to the same
functions some steps earlier, which removes that bias and keeps the operator a one-step one. The
lag is the shortest one whose rates the longer lags confirm (a Hausman test).

Residuals are uncorrelated in time, so the contributions of blocks of samples are independent, even
if a block is shorter than the slowest timescale. Their spread gives the standard errors.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.linalg import hadamard
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from deepkoop.estimation.instruments import invert_instrument_correlation
from deepkoop.models.residuals import MIN_Z_SCORE
from deepkoop.models.spectrum import compute_step_change
from deepkoop.numerics.tensors import Array, build_identity

# The number of replicates is a power of two, and exceeds that of the blocks.
REPLICATE_COUNT, MIN_BLOCK_LENGTH = 128, 20
# The slowest modes get a lag and standard errors.
SLOW_MODE_COUNT, MAX_LAG_COUNT = 16, 12
# A lag says nothing about a mode that decays below this factor between instrument and state.
MIN_PERSISTENCE = 0.3
# A lag must leave this fraction of the pairs.
MIN_PAIR_FRACTION = 0.4
# The number of slowest modes that select the lag.
TESTED_MODE_COUNT = 3
# Their bias is negligible below this fraction of the rate, or of its standard error.
NEGLIGIBLE_BIAS, BIAS_PER_ERROR = 0.005, 0.5


@dataclass(frozen=True)
class SlowSeries:
    """The slow functions along the data.

    Attributes:
        values: (sample, function) orthonormal functions that span an invariant subspace.
        duals: (sample, function) the adjoint's functions, which are biorthogonal to them.
        past_counts: (sample,) how many states precede each sample in its trajectory.
        future_counts: (sample,) how many follow it.
    """

    values: Tensor
    duals: Tensor
    past_counts: Tensor
    future_counts: Tensor

    def sum_products(self, offset: int, horizon: int) -> tuple[Tensor, Tensor]:
        """Return (block, dual, function) sums of earlier duals times current and later values.

        The duals are ``offset`` steps before the current sample, and the later values ``horizon``
        steps after it. The sums are divided by the number of terms in all blocks.
        """
        is_valid = (self.past_counts >= offset) & (self.future_counts >= horizon)
        duals = self.duals.roll(offset, 0) * is_valid.to(self.duals)[:, None]
        block_count = max(2, min(REPLICATE_COUNT - 1, len(duals) // MIN_BLOCK_LENGTH))
        sums = []
        for values in self.values, self.values.roll(-horizon, 0):
            blocks = zip(*(x.tensor_split(block_count) for x in (duals, values)), strict=True)
            sums.append(torch.stack([a.T @ b for a, b in blocks]).cpu() / int(is_valid.sum()))
        return sums[0], sums[1]

    def has_enough_pairs(self, offset: int, horizon: int) -> bool:
        """Whether ``sum_products`` would use a large part of the data."""
        count = ((self.past_counts >= offset) & (self.future_counts >= horizon)).sum()
        return bool(count >= MIN_PAIR_FRACTION * (self.future_counts > 0).sum())


@dataclass(frozen=True)
class LagEstimate:
    """The slow operator at one lag.

    Attributes:
        offset: The steps between the instruments and the current sample; the lag is one more.
        matrix: (function, function) the one-step operator.
        deviations: (block, function, function) each block's contribution to its error.
        reference: (mode,) the eigenvalues by which the modes are ordered.
    """

    offset: int
    matrix: Tensor
    deviations: Tensor
    reference: Array

    @property
    def replicates(self) -> Tensor:
        """(replicate, function, function) operators one standard error from ``matrix``.

        Each adds all the deviations, with orthogonal signs (balanced repeated replication).
        """
        count = len(self.deviations)
        signs = torch.as_tensor(hadamard(REPLICATE_COUNT)[:, 1 : 1 + count]).to(self.matrix)
        changes: Tensor = torch.tensordot(signs * (count / (count - 1)) ** 0.5, self.deviations, 1)
        return self.matrix + changes

    @cached_property
    def multipliers(self) -> Array:
        """(mode,) the eigenvalues."""
        return align_eigenvalues(np.linalg.eigvals(self.matrix.numpy()), self.reference)

    @cached_property
    def shifts(self) -> Array:
        """(replicate, mode) the eigenvalues' changes in the replicates.

        Derivatives would diverge at a repeated eigenvalue, and these finite changes do not.
        """
        spectra = np.linalg.eigvals(self.replicates.numpy())
        aligned = np.array([align_eigenvalues(row, self.multipliers) for row in spectra])
        shifts: Array = aligned - self.multipliers
        return shifts

    @property
    def errors(self) -> Array:
        """(mode,) the standard errors of ``multipliers``."""
        return _compute_column_rms(self.shifts)

    @property
    def is_resolved(self) -> Array:
        """(mode,) whether the instruments are still correlated with the mode."""
        moduli = np.maximum(np.abs(self.reference), np.abs(self.multipliers))
        # Noise lowers the correlation once, as it does the least-squares eigenvalue.
        correlations = np.abs(self.reference) * moduli ** max(self.offset - 1, 0)
        is_resolved: Array = (correlations >= MIN_PERSISTENCE) | (self.offset == 0)
        return is_resolved

    def estimate_bias(self, longer: list["LagEstimate"]) -> Array:
        """Return the part of each eigenvalue's shift at longer lags that chance does not explain.

        It is infinite for a mode that no longer lag resolves.
        """
        biases = np.full(len(self.reference), np.nan)
        for other in longer:
            shift_errors = _compute_column_rms(other.shifts - self.shifts)
            shifts = np.abs(other.multipliers - self.multipliers)
            excess = (shifts**2 - (MIN_Z_SCORE * shift_errors) ** 2).clip(0) ** 0.5
            # A much noisier lag would add false alarms, and detect only what shorter ones do.
            is_informative = np.isnan(biases) | (shift_errors <= self.errors)
            biases = np.fmax(biases, np.where(other.is_resolved & is_informative, excess, np.nan))
        return np.asarray(np.nan_to_num(biases, nan=np.inf))


def estimate_lags(series: SlowSeries, matrix: Tensor, data_fraction: float) -> list[LagEstimate]:
    """Estimate the slow operator at doubling lags, while any mode but the constant is resolved.

    Args:
        series: The slow functions.
        matrix: (function, function) their least-squares operator, on the CPU.
        data_fraction: The fraction of the pairs behind ``matrix`` that ``series`` holds.
    """
    current, following = series.sum_products(0, 1)
    inverse = torch.linalg.pinv(current.sum(dim=0))
    plain = inverse @ following.sum(dim=0)
    plain_deviations = inverse @ (following - current @ plain)
    reference = sort_eigenvalues(np.linalg.eigvals(matrix.numpy()))
    estimates = [LagEstimate(0, matrix, data_fraction**0.5 * plain_deviations, reference)]
    for offset in (2**power for power in range(MAX_LAG_COUNT)):
        if not series.has_enough_pairs(offset, 1):
            break
        current, following = series.sum_products(offset, 1)
        inverse = invert_instrument_correlation(current.sum(dim=0))
        change = inverse @ (following - current @ plain).sum(dim=0)
        deviations = inverse @ (following - current @ (plain + change))
        # The directions that the instruments do not resolve keep their least-squares error.
        unresolved = build_identity(len(matrix), matrix) - inverse @ current.sum(dim=0)
        deviations += unresolved @ plain_deviations - (1 - data_fraction**0.5) * plain_deviations
        estimate = LagEstimate(offset, matrix + change, deviations, reference)
        if not estimate.is_resolved[1:].any():
            break
        estimates.append(estimate)
    return estimates


def select_lag(estimates: list[LagEstimate]) -> int:
    """Return the index of the first estimate whose slowest modes no longer lag contradicts."""
    tested = slice(1, 1 + TESTED_MODE_COUNT)
    for index, estimate in enumerate(estimates[:-1]):
        biases = estimate.estimate_bias(estimates[index + 1 :])[tested]
        changes = compute_step_change(torch.as_tensor(estimate.multipliers[tested])).numpy()
        limits = np.maximum(NEGLIGIBLE_BIAS * changes, BIAS_PER_ERROR * estimate.errors[tested])
        if (np.isinf(biases) | (biases <= limits)).all():
            return index
    return len(estimates) - 1


def measure_correlations(
    series: SlowSeries, estimate: LagEstimate, horizons: Array
) -> tuple[Array, Array]:
    """Return (horizon, mode) factors by which the eigenfunctions evolve, and their errors."""
    values, vectors = np.linalg.eig(estimate.matrix.numpy())
    vectors = vectors[:, find_eigenvalue_order(values, estimate.multipliers)]
    duals, correlations, errors = np.linalg.pinv(vectors), [], []
    for horizon in horizons.tolist():
        current, later = (
            np.einsum("mi,bim->bm", duals, sums.numpy() @ vectors)
            for sums in series.sum_products(estimate.offset, horizon)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            correlations.append(later.sum(axis=0) / current.sum(axis=0))
            deviations = (later - correlations[-1] * current) / current.sum(axis=0)
        errors.append(np.linalg.norm(deviations, axis=0))
    return np.array(correlations), np.array(errors)


def sort_eigenvalues(values: Array) -> Array:
    """Return the eigenvalue nearest to one first, and the others by decreasing modulus."""
    is_other = np.arange(len(values)) != np.abs(values - 1).argmin()
    ordered: Array = values[np.lexsort([-values.imag, -np.abs(values).round(12), is_other])] + 0j
    return ordered


def find_eigenvalue_order(values: Array, reference: Array) -> Array:
    """Return the index of the value that is paired with each reference value."""
    # With a concave cost, one eigenvalue that moves far does not displace those that it passes.
    indices: Array = linear_sum_assignment(np.abs(reference[:, None] - values) ** 0.9)[1]
    return indices


def align_eigenvalues(values: Array, reference: Array) -> Array:
    """Return the values in the order of the reference values that they are paired with."""
    aligned: Array = values[find_eigenvalue_order(values, reference)] + 0j
    return aligned


def _compute_column_rms(values: Array) -> Array:
    rms: Array = np.sqrt(np.mean(np.abs(values) ** 2, axis=0))
    return rms
