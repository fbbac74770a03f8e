"""Refining a flow map on its multi-step error.

A one-step regression gives no weight to the errors that accumulate in a free run.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from deepkoop.estimation.controlled.candidates import RIDGE_MARGIN, ControlledCandidate, Structure
from deepkoop.estimation.controlled.free_runs import FreeRuns, compute_error_growth
from deepkoop.estimation.controlled.recursion import WeightRecursion, build_problem
from deepkoop.estimation.regression import factorize_regression
from deepkoop.numerics.least_squares import compress_rows
from deepkoop.numerics.shooting import ShootingProblem, minimize_residuals
from deepkoop.numerics.tensors import compute_std

# A window ends before the validation error reaches this many standard deviations.
MAX_WINDOW_ERROR, MIN_WINDOW_STEPS, MAX_WINDOW_STEPS = 0.5, 8, 250
# Each sample is in up to so many windows. Their Jacobian has at most so many rows, and values.
OVERLAP, MAX_RESIDUALS, MAX_JACOBIAN_VALUES = 4, 24_000, 2_500_000
MAX_PARAMETERS = 500
# A fit takes as many steps as form this many Jacobian values, within these numbers.
JACOBIAN_VALUE_BUDGET, MIN_ITERATIONS, MAX_ITERATIONS = 8_000_000, 3, 20
TOLERANCE = 1e-3
# The weight of the one-step log-likelihood, relative to the multi-step one.
ONE_STEP_WEIGHTS = (0.3, 0.03, 0.003)
# A weaker prior is tried only after the last one lowered the error by this fraction.
MIN_GAIN = 0.02


def select_window_steps(candidate: ControlledCandidate) -> int:
    """Return the longest horizon over which the candidate's forecasts are of use."""
    growth = compute_error_growth(candidate.errors)[:MAX_WINDOW_STEPS]
    return min(max(int((growth < MAX_WINDOW_ERROR).sum()), MIN_WINDOW_STEPS), len(growth))


def refine_candidate(
    candidate: ControlledCandidate, runs: FreeRuns, indices: Tensor
) -> ControlledCandidate:
    """Trade one-step error on the pairs ``indices`` for multi-step error, while that validates."""
    samples, layout, flow_map = runs.samples, candidate.structure.layout, candidate.flow_map
    if flow_map.weights.numel() > MAX_PARAMETERS:
        return candidate
    regressors = samples.gather_regressors(layout, indices)
    features = flow_map.dictionary(regressors)
    rows = compress_rows(features) / len(indices) ** 0.5
    solver = factorize_regression(rows, flow_map.dictionary, regressors.shape[1])
    # In these units, the squared parameters are the relative rise of the regression's objective.
    basis = solver.basis * (1 + candidate.ridge / solver.squared_singular_values).rsqrt()
    targets = samples.buffer.values[indices + 1, : samples.channel_count]
    gain = (features @ flow_map.weights - targets).square().mean(dim=0).sqrt()
    scale = compute_std(samples.gather_states(layout, indices))
    centers = [*map(flow_map.replace_weights, candidate.fold_weights), flow_map]
    recursions = [WeightRecursion(center, basis, gain, scale) for center in centers]
    size = basis.shape[1] * len(gain)
    problem = build_forecast_problem(
        runs, candidate.structure, select_window_steps(candidate), size
    )
    count = int((problem.weights > 0).sum()) / samples.channel_count
    priors = (gain.new_full((size,), weight * count) for weight in ONE_STEP_WEIGHTS)
    refined = weaken_prior(candidate.structure, recursions, problem, priors, runs, candidate)
    return refined if refined.score < (1 - RIDGE_MARGIN) * candidate.score else candidate


def build_forecast_problem(
    runs: FreeRuns, structure: Structure, steps: int, parameter_count: int
) -> ShootingProblem:
    """Return overlapping windows that start from measured histories, as forecasts do."""
    budget = min(MAX_RESIDUALS, MAX_JACOBIAN_VALUES // parameter_count)
    stride = max(1, steps // OVERLAP)
    problem = build_problem(runs.samples, structure.layout, steps, stride, budget)[0]
    return replace(problem, is_initial_known=True)


def weaken_prior(
    structure: Structure,
    recursions: Sequence[WeightRecursion],
    problem: ShootingProblem,
    priors: Iterable[Tensor],
    runs: FreeRuns,
    best: ControlledCandidate | None = None,
) -> ControlledCandidate:
    """Fit under ever weaker priors while the validation error falls, and return the best fit.

    Args:
        structure: That of the recursions.
        recursions: One for the fit without each fold, and last one for the fit on all folds.
        problem: The windows.
        priors: The (parameter,) precisions.
        runs: The validation windows.
        best: The candidate at zero parameters, if it is to compete.
    """
    first = recursions[0]
    parameters = [first.gain.new_zeros(first.basis.shape[1] * len(first.gain))] * len(recursions)
    value_count = problem.inputs.shape[:2].numel() * len(first.gain) * len(parameters[0])
    limit = min(max(JACOBIAN_VALUE_BUDGET // value_count, MIN_ITERATIONS), MAX_ITERATIONS)
    ridges = first.gain.new_tensor([best.ridge if best else 0.0])
    for precisions in priors:
        # No fit starts from one that saw its validation data.
        for fold, recursion in enumerate(recursions):
            training = problem.select_windows(problem.folds != fold)
            parameters[fold] = minimize_residuals(
                training, recursion, parameters[fold], precisions, limit, TOLERANCE
            ).parameters
        weights = [x.compute_weights(y) for x, y in zip(recursions, parameters, strict=True)]
        candidate = ControlledCandidate.from_weights(
            structure, first.flow_map.dictionary, torch.stack(weights)[:, None], ridges, runs
        )
        if best and candidate.score > (1 - MIN_GAIN) * best.score:
            return min(best, candidate, key=lambda x: x.score)
        best = candidate
    assert best is not None
    return best
