"""The lifted linear model that accompanies a selected flow map with controls."""

from typing import NamedTuple

import torch
from torch import Tensor

from deepkoop.estimation.controlled.candidates import ControlledCandidate
from deepkoop.estimation.controlled.free_runs import FreeRuns, score_errors
from deepkoop.estimation.edmd import solve_operator
from deepkoop.estimation.regression import (
    RIDGES,
    compress_training_folds,
    factorize_regression,
    find_first_near_best,
    get_ridge_grid,
)
from deepkoop.estimation.statistics import SufficientStatistics
from deepkoop.models.control_maps import ControlledOperator
from deepkoop.models.dictionaries import Dictionary
from deepkoop.numerics.least_squares import compress_rows

RIDGE_GRID = RIDGES[:7]


class LinearModel(NamedTuple):
    """The result of ``fit_linear_model``.

    Attributes:
        operator: The operator, fitted on all the folds.
        ridge: Its regularization.
        errors: (window, step, channel) the cross-validated errors of its free runs.
        statistics: Those of the measured pairs, without the inputs' effect.
    """

    operator: ControlledOperator
    ridge: float
    errors: Tensor
    statistics: SufficientStatistics


def fit_linear_model(
    best: ControlledCandidate,
    lifting: Dictionary,
    indices: Tensor,
    runs: FreeRuns,
    ridge: float | None,
    is_least_squares: bool,
) -> LinearModel:
    """Return the operator on ``lifting`` whose ridge gives the best linear forecasts.

    Unless ``is_least_squares``, it is fitted to the flow map's steps from the states at
    ``indices``, which are free of the bias of measurement noise.
    """
    samples, layout = runs.samples, best.structure.layout
    states, inputs = (
        samples.gather_states(layout, indices),
        samples.gather_inputs(layout, indices, 1)[:, 0],
    )
    features, measured = lifting(states), lifting(samples.gather_states(layout, indices + 1))
    targets = measured if is_least_squares else lifting(best.flow_map(states, inputs))
    dimension, size = states.shape[1], features.shape[1]
    # The inputs follow the linear features, since the ridge acts on neither.
    first = lifting.count_linear_features(dimension)
    last = first + inputs.shape[1]

    def insert_inputs(values: Tensor, rows: Tensor) -> Tensor:
        return torch.cat([values[..., :first], rows, values[..., first:]], dim=-1)

    matrix = torch.cat([insert_inputs(features, inputs), targets], dim=1)
    ridges, weights = get_ridge_grid(lifting, dimension, ridge, RIDGE_GRID), []
    for rows in compress_training_folds(matrix, samples.folds[indices], samples.fold_count):
        solver = factorize_regression(rows[:, :-size], lifting, dimension + inputs.shape[1])
        weights.append(solver.solve_weights(rows[:, -size:], ridges))
    initial, future = runs.gather_arguments(layout)
    values, fold_weights, forecasts = (
        lifting(initial).expand(-1, len(ridges), -1, -1),
        torch.stack(weights[:-1]),
        [],
    )
    for step_inputs in future.expand(-1, len(ridges), -1, -1, -1).unbind(dim=-2):
        values = insert_inputs(values, step_inputs) @ fold_weights
        forecasts.append(values[..., first - samples.channel_count : first].clone())
    errors = runs.compute_errors(torch.stack(forecasts, dim=-2))
    index = find_first_near_best(score_errors(errors).tolist())
    input_matrix, value = weights[-1][index, first:last].clone(), float(ridges[index])
    fitted, observed = (
        SufficientStatistics(
            compress_rows(torch.cat([features, x - inputs @ input_matrix], 1)), len(x)
        )
        for x in (targets, measured)
    )
    autonomous = solve_operator(lifting, fitted, dimension).apply_ridge(value)
    return LinearModel(ControlledOperator(autonomous, input_matrix), value, errors[index], observed)
