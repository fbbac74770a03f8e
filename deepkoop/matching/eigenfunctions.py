"""Principal eigenfunctions: one for each eigenvalue of an attractor, in a dictionary's span.

Without resonance each is unique up to scale, so conjugate systems have the same ones. A product of
eigenfunctions that has a principal eigenvalue too is a resonant monomial of that mode: any multiple
of it may be added to the mode, and may also drive it, as in a Jordan block.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from deepkoop.data.pairs import SnapshotPairs
from deepkoop.estimation.regression import compute_finite_features
from deepkoop.matching.polynomial_fits import iterate_polynomials, select_best_fit
from deepkoop.matching.rates import RatePair
from deepkoop.models.dictionaries import Dictionary
from deepkoop.numerics.least_squares import compress_rows, factorize_least_squares
from deepkoop.numerics.newton import compute_jacobian
from deepkoop.numerics.tensors import as_tensor, compute_rms, draw_normal, multiply_complex

# Products of more eigenfunctions than this are negligible within the data.
MAX_MONOMIAL_DEGREE = 6
INVERSE_ITERATION_COUNT = 30
# A function of unit RMS with a smaller gradient at the attractor owes its small residual to large
# values at a few outlying samples. A ridge the size of that residual removes them.
MIN_GRADIENT_NORM = 0.2


@dataclass(frozen=True)
class PrincipalMode:
    """A principal eigenvalue that two systems share. A conjugate pair is one mode.

    Attributes:
        rates: Each system's estimate.
        is_real: Whether the eigenfunction is real.
        resonant_monomials: The factors of each, as indices into the modes, then their conjugates.
    """

    rates: RatePair
    is_real: bool
    resonant_monomials: tuple[tuple[int, ...], ...]


def find_principal_modes(pairs: Sequence[RatePair]) -> list[PrincipalMode]:
    """Return an attractor's modes, slowest first, so that a product follows its factors."""
    upper = sorted((x for x in pairs if x.mean.imag > -x.tolerance), key=lambda x: -x.mean.real)
    count, is_real = len(upper), [pair.mean.imag < pair.tolerance for pair in upper]
    rates = dict(enumerate(pair.mean for pair in upper))
    rates |= {count + i: rate.conjugate() for i, rate in rates.items() if not is_real[i]}
    # A cycle's phase eigenfunction does not decay, and its product with its conjugate is 1.
    phase = {0, count} if upper[0].mean.real == 0 else None
    modes = []
    for index, pair in enumerate(upper):
        equal = {i for i, rate in rates.items() if abs(rate - pair.mean) < pair.tolerance} - {index}
        factors = [i for i in rates if i % count < index or i in equal]
        # The slowest decaying factor bounds the degree of a resonant monomial.
        slowest = max((rates[i].real for i in factors if rates[i].real < 0), default=0.0)
        limit = MAX_MONOMIAL_DEGREE if phase else round(pair.mean.real / slowest) if slowest else 1
        monomials = tuple(
            monomial
            for degree in range(1, min(limit, MAX_MONOMIAL_DEGREE) + 1)
            for monomial in combinations_with_replacement(factors, degree)
            if abs(sum(rates[i] for i in monomial) - pair.mean) < pair.tolerance
            and not (phase and phase <= set(monomial))
        )
        modes.append(PrincipalMode(pair, is_real[index], monomials))
    return modes


def list_driving_monomials(modes: Sequence[PrincipalMode]) -> list[list[tuple[int, ...]]]:
    """Return each mode's resonant monomials in the modes that precede it."""
    return [
        [x for x in mode.resonant_monomials if max(i % len(modes) for i in x) < index]
        for index, mode in enumerate(modes)
    ]


def evaluate_monomials(values: Tensor, monomials: Sequence[Sequence[int]]) -> Tensor:
    """Map (point, mode) eigenfunction values to their (point, monomial) products."""
    factors = torch.cat([values, values.conj()], dim=1)
    columns = [factors[:, list(monomial)].prod(dim=1, keepdim=True) for monomial in monomials]
    return torch.cat([values[:, :0], *columns], dim=1)


@dataclass(frozen=True)
class Eigenfunctions:
    """Maps (point, state) to complex (point, mode) values, each mode of unit RMS over the data.

    Attributes:
        dictionary: The basis functions.
        weights: (feature, mode).
        residual: The validation RMS of ``phi(x_next) - multiplier * phi(x)``, as a fraction of the
            change of ``phi`` in one step.
        couplings: For each mode, the RMS of the resonant monomials that drive it in one step.
        neighbors: The fits of neighboring degrees, if the degree was selected.
    """

    dictionary: Dictionary
    weights: Tensor
    residual: float
    couplings: tuple[float, ...] = ()
    neighbors: tuple["Eigenfunctions", ...] = ()

    def __call__(self, points: Tensor) -> Tensor:
        features = compute_finite_features(self.dictionary, points)
        return multiply_complex(features, self.weights.resolve_conj())


def select_eigenfunctions(
    dictionary: Dictionary | None,
    pairs: SnapshotPairs,
    attractor: Tensor,
    modes: Sequence[PrincipalMode],
    multipliers: Sequence[complex],
) -> Eigenfunctions:
    """Call ``fit_eigenfunctions``; without a ``dictionary``, select a degree by validation."""
    candidates = [dictionary] if dictionary else iterate_polynomials(pairs)
    fits = (fit_eigenfunctions(x, pairs, attractor, modes, multipliers) for x in candidates)
    best, _, neighbors = select_best_fit(fits, lambda fit: fit.residual)
    return replace(best, neighbors=neighbors)


def fit_eigenfunctions(
    dictionary: Dictionary,
    pairs: SnapshotPairs,
    attractor: Tensor,
    modes: Sequence[PrincipalMode],
    multipliers: Sequence[complex],
) -> Eigenfunctions:
    """Minimize ``|phi(x_next) - multiplier * phi(x)|`` for a given gradient at the attractor.

    Only principal eigenfunctions have a nonzero gradient there. Fixing the norm over the data
    instead would admit functions localized at the data's edge, which exist for any eigenvalue.

    Args:
        dictionary: The basis functions.
        pairs: Snapshot pairs from one basin.
        attractor: (point, state) on its attractor.
        modes: Its principal modes.
        multipliers: Their discrete-time eigenvalues, for the time step of ``pairs``.
    """
    training, count = pairs.training, len(modes)
    problem = factorize_least_squares(compute_finite_features(dictionary, training.states))
    norm = len(training.states) ** 0.5  # Of a function of unit RMS.
    next_features = compute_finite_features(dictionary, training.next_states) @ problem.basis
    operator = problem.orthonormal_rows.T @ next_features
    projection_error = compress_rows(next_features - problem.orthonormal_rows @ operator)
    # Maps a unit vector to the standardized gradient of a function of unit RMS, of norm about 1.
    jacobian = (compute_jacobian(dictionary, attractor, pairs.scale) * pairs.scale).mT.flatten(0, 1)
    jacobian = jacobian @ problem.basis * (norm / len(attractor) ** 0.5) + 0j
    basis, identity = problem.orthonormal_rows + 0j, torch.eye(len(operator), dtype=torch.cdouble)
    next_state_weights = basis.T @ (training.next_states / (pairs.scale * norm) + 0j)
    monomials = list_driving_monomials(modes)
    vectors = identity.new_zeros(len(operator), count)
    for index, (mode, multiplier) in enumerate(zip(modes, multipliers, strict=True)):
        products = evaluate_monomials(norm * basis @ vectors, monomials[index])
        resonant, shifted = torch.linalg.qr(basis.T @ products).Q, operator - multiplier * identity
        # Resonant monomials may drive the mode at no cost, but it must be orthogonal to them.
        shifted = shifted - resonant @ (resonant.mH @ shifted)
        rows, constraint = torch.cat([shifted, projection_error, resonant.mH]), jacobian
        if len(attractor) == 1 and not mode.resonant_monomials:
            # Fix the gradient's direction too, or a better resolved mode nearby could be selected.
            values, directions = torch.linalg.eig((jacobian @ next_state_weights).T)
            direction = directions[:, (values - multiplier).abs().argmin()]
            constraint = (direction.real + 0j if mode.is_real else direction)[None] @ jacobian
        vector = _minimize_rayleigh_quotient(rows, constraint)
        if (gradient_norm := (jacobian @ vector).norm()) < MIN_GRADIENT_NORM:
            ridge = (rows @ vector).norm() / gradient_norm
            vector = _minimize_rayleigh_quotient(torch.cat([rows, ridge * identity]), constraint)
        vectors[:, index] = vector.real / vector.real.norm() if mode.is_real else vector
    result = Eigenfunctions(dictionary, norm * multiply_complex(problem.basis, vectors), 0.0)
    values, next_values = result(pairs.validation.states), result(pairs.validation.next_states)
    errors, couplings = [], []
    for index, multiplier in enumerate(multipliers):
        residuals = next_values[:, index] - multiplier * values[:, index]
        resonant = torch.linalg.qr(evaluate_monomials(values, monomials[index])).Q
        driven = resonant @ (resonant.mH @ residuals)
        errors.append(compute_rms((residuals - driven).abs()) / abs(1 - multiplier))
        couplings.append(compute_rms(driven.abs()) / abs(multiplier))
    return replace(result, residual=compute_rms(as_tensor(errors)), couplings=tuple(couplings))


def _minimize_rayleigh_quotient(rows: Tensor, constraint: Tensor) -> Tensor:
    """Return the unit ``v`` that minimizes ``|rows @ v| / |constraint @ v|``; real if both are."""
    factor = compress_rows(rows)
    # An exact eigenfunction makes the factor singular.
    factor.diagonal()[factor.diagonal().abs() < 1e-16] = 1e-16
    vector = draw_normal(len(factor), 1) + 0j
    for _ in range(INVERSE_ITERATION_COUNT):
        vector = torch.cholesky_solve(constraint.mH @ (constraint @ vector), factor, upper=True)
        vector = vector / vector.norm()
    return vector[:, 0]
