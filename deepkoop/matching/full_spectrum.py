"""The matching paper's Theorem 3: pair every eigenfunction of two EDMD operators.

With eigenvectors as columns, ``h(x) = lift(x) @ V1 @ D @ inverse(V2) @ B``. The point
correspondences give the diagonal ``D``, and ``B`` is the target's output matrix.
"""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from deepkoop.data.pairs import SnapshotPairs
from deepkoop.estimation.regression import compute_finite_features
from deepkoop.exceptions import ArgumentError
from deepkoop.matching.fitted_system import FittedSystem
from deepkoop.matching.pins import Pins, build_vanishing_error
from deepkoop.matching.rates import format_rate
from deepkoop.models.dictionaries import Dictionary, DictionaryPair
from deepkoop.models.expansion import BasisExpansion
from deepkoop.numerics.least_squares import factorize_least_squares

# A mode that contributes less to the target's state is dropped, since its scale could be 0/0.
MIN_MODE_AMPLITUDE = 1e-7
# Discrete-time eigenvalues that are closer than this have no separate eigenvectors.
MIN_EIGENVALUE_GAP = 1e-7


def fit_full_spectrum_map(
    dictionaries: DictionaryPair,
    source: FittedSystem,
    target: FittedSystem,
    pins: Pins,
    ratio: float,
) -> BasisExpansion:
    """Return the map of Theorem 3 for the time ``ratio``, fitting ``pins`` by least squares."""
    source_values, source_vectors, _ = _decompose_operator(dictionaries.source, source.pairs)
    target_values, target_vectors, modes = _decompose_operator(dictionaries.target, target.pairs)
    amplitudes = (modes / target.pairs.scale).norm(dim=1)
    used = (~(amplitudes < MIN_MODE_AMPLITUDE)).nonzero()[:, 0]
    multipliers, weights = target_values[used], amplitudes[used].clamp(max=1)
    rates = multipliers.log() / (target.model.dt / ratio)
    counts = ((multipliers[:, None] - target_values).abs() < MIN_EIGENVALUE_GAP).sum(dim=1)
    if counts.max() > 1:
        raise ArgumentError(
            f"Theorem 3 needs distinct eigenvalues; {format_rate(rates[counts.argmax()].item())}"
            ' is repeated. Use a smaller `dictionary`, or method="principal" with more `pins`.'
        )
    # The weights give the modes that make up the state priority over spurious ones.
    gaps = ((rates * source.model.dt).exp()[:, None] - source_values).abs()
    rows, columns = linear_sum_assignment((gaps * weights[:, None]).sqrt().numpy(force=True))
    vectors, used = source_vectors[:, columns], used[rows]
    values = compute_finite_features(dictionaries.source, pins.source).to(torch.cdouble) @ vectors
    features = compute_finite_features(dictionaries.target, pins.target).to(torch.cdouble)
    magnitudes = values.norm(dim=0)
    if (is_zero := magnitudes < source.options.min_pin_magnitude * weights[rows]).any():
        raise build_vanishing_error(complex(rates[rows][is_zero][0]))
    scales = (values.conj() * (features @ target_vectors[:, used])).sum(dim=0) / magnitudes**2
    return BasisExpansion(dictionaries.source, ((vectors * scales) @ modes[used]).real.contiguous())


def _decompose_operator(dictionary: Dictionary, pairs: SnapshotPairs) -> tuple[Tensor, ...]:
    """Return EDMD's eigenvalues, (feature, mode) eigenvectors and (mode, state) Koopman modes."""
    states = pairs.training.states
    problem = factorize_least_squares(compute_finite_features(dictionary, states))
    next_features = compute_finite_features(dictionary, pairs.training.next_states) @ problem.basis
    multipliers, vectors = torch.linalg.eig(problem.orthonormal_rows.T @ next_features)
    vectors = vectors * len(states) ** 0.5  # Unit RMS over the data.
    outputs = (problem.orthonormal_rows.T @ states).to(torch.cdouble)
    modes = torch.linalg.solve_ex(vectors, outputs).result
    return multipliers, problem.basis.to(torch.cdouble) @ vectors, modes
