"""Selecting the linear operator that accompanies a selected flow map."""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepkoop.estimation.candidates import Candidate
from deepkoop.estimation.cross_validation import ValidationWindows, compute_score
from deepkoop.estimation.edmd import solve_operator
from deepkoop.estimation.options import SearchOptions
from deepkoop.estimation.regression import compress_training_folds, get_ridge_grid
from deepkoop.estimation.residual_dmd import compute_spectrum
from deepkoop.estimation.statistics import SufficientStatistics, lift_pairs
from deepkoop.estimation.verification import ValidationEvidence
from deepkoop.models.operators import LeastSquaresOperator
from deepkoop.models.spectrum import Spectrum


@dataclass(frozen=True)
class SelectedOperator:
    """An operator, its spectrum, and the (window,) squared errors of its linear forecasts."""

    operator: LeastSquaresOperator
    spectrum: Spectrum
    squared_errors: Tensor


def select_operator(
    candidate: Candidate,
    evidence: ValidationEvidence,
    windows: ValidationWindows,
    ridge: float | None,
    *,
    dt: float,
    max_length: int,
    options: SearchOptions,
) -> SelectedOperator:
    """Return the operator with the best linear forecasts that does not grow within ``max_length``.

    Linear forecasts need a larger ridge than the flow map, so the operator gets its own. If it
    lacks an eigenvalue of ``evidence.linearization``, it is constrained to have them all.
    """
    pairs, dictionary = candidate.pairs, candidate.flow_map.dictionary
    embedding, dimension = pairs.embedding, pairs.embedding.dimension
    matrix = lift_pairs(dictionary, pairs.states, pairs.next_states)
    *fold_rows, all_rows = compress_training_folds(matrix, pairs.folds, windows.fold_count)
    statistics = SufficientStatistics(all_rows * len(matrix) ** 0.5, len(matrix))
    unregularized = solve_operator(dictionary, statistics, dimension)
    fold_operators = [
        solve_operator(dictionary, SufficientStatistics(rows, 1), dimension) for rows in fold_rows
    ]
    features = dictionary(windows.encode_histories(embedding)[:, 0])

    def evaluate_operators(operators: list[LeastSquaresOperator], ridges: Tensor) -> Tensor:
        forecasts = [
            operator.forecast_states(initial, windows.horizon, ridges)
            for operator, initial in zip(operators, features, strict=True)
        ]
        return windows.compute_squared_errors(torch.stack(forecasts), embedding)

    ridges = get_ridge_grid(dictionary, dimension, ridge)
    errors, trials = evaluate_operators(fold_operators, ridges), []
    for index in compute_score(errors).argsort(stable=True).tolist():
        value = float(ridges[index])
        constraints = _get_constraints(unregularized.apply_ridge(value), evidence, options)
        operator = unregularized.apply_ridge(value, constraints)
        spectrum = compute_spectrum(
            operator, dictionary, statistics, embedding, dt, options, ridge=value, evidence=evidence
        )
        if constraints is not None:
            constrained = [member.apply_ridge(value, constraints) for member in fold_operators]
            errors[index] = evaluate_operators(constrained, torch.zeros(1))[0]
        trials.append(SelectedOperator(operator, spectrum, errors[index]))
        if not spectrum.has_spurious_growth(max_length):
            break
    return min(trials, key=lambda trial: trial.spectrum.spurious_growth)


def _get_constraints(
    operator: LeastSquaresOperator, evidence: ValidationEvidence, options: SearchOptions
) -> tuple[Tensor, Tensor] | None:
    """Return the linearization's constraints, unless the operator already has its eigenvalues."""
    linearization = evidence.linearization
    if linearization is None:
        return None
    multipliers = torch.linalg.eigvals(operator.reduced_matrix)
    if linearization.match_eigenvalues(multipliers, options)[1].all():
        return None
    return linearization.build_constraints()
