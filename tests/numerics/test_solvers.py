import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from torch.testing import assert_close

from deepkoop.numerics.gauss_newton import take_gauss_newton_step
from deepkoop.numerics.gram import GramAccumulator, WhitenedGramAccumulator
from deepkoop.numerics.least_squares import factorize_least_squares
from deepkoop.numerics.newton import compute_jacobian, invert_function
from deepkoop.numerics.sampling import select_farthest_points, subsample_by_grid_cell
from deepkoop.numerics.smoothing import ResidualCovariance
from deepkoop.numerics.tensors import draw_normal

ONES = torch.ones(2, dtype=torch.float64)


def test_ridge_skips_unpenalized_columns():
    rows, targets = draw_normal(50, 5), draw_normal(50, 2, seed=1)
    penalty = torch.diag(torch.tensor([0, 0, 3, 3, 3.0]))
    solution = factorize_least_squares(
        rows, unpenalized_count=2, scale=torch.ones(3)
    ).solve_weights(targets, 3.0)
    assert_close(solution, torch.linalg.solve(rows.T @ rows + penalty, rows.T @ targets))


def test_dependent_columns_get_equal_weights():
    column = draw_normal(20, 1)
    assert_close(factorize_least_squares(column.repeat(1, 2)).solve_weights(column)[:, 0], ONES / 2)


def test_whitened_gram_resolves_ill_conditioned_columns():
    times = torch.linspace(0, 1, 3001, dtype=torch.float64)
    powers = times[:, None] ** torch.arange(14)
    assert torch.linalg.cond(powers) ** 2 > 1e17
    sums, plain = WhitenedGramAccumulator(powers[:10]), GramAccumulator(powers)
    for first in range(0, 3000, 500):
        for accumulator in (sums, plain):
            accumulator.add_block(powers[first : first + 501], torch.tensor([500]))
    assert not plain.is_well_conditioned
    rows, next_rows = sums.compute_rows().chunk(2, dim=1)
    assert_close(
        powers[:-1] @ factorize_least_squares(rows).solve_weights(next_rows),
        powers[1:],
        atol=1e-10,
        rtol=0,
    )


def test_invert_function_is_differentiable_and_marks_failures():
    values = torch.tensor([[2.0, 50], [-1, 1]], dtype=torch.float64, requires_grad=True)
    solutions = invert_function(torch.exp, values, torch.zeros(2, 2).double(), ONES)
    assert_close(solutions[0], values[0].log())
    assert solutions[1].isnan().all()
    assert_close(torch.autograd.grad(solutions[0].sum(), values)[0][0], 1 / values[0])


def test_jacobian_has_outputs_as_rows():
    matrix = draw_normal(2, 3)
    assert_close(compute_jacobian(lambda x: x @ matrix, draw_normal(1, 2), ONES)[0], matrix.T)


def test_gauss_newton_minimizes_rosenbrock():
    def compute_residuals(point):
        return torch.stack([10 * (point[1] - point[0] ** 2), 1 - point[0]])

    point, damping = torch.tensor([-1.2, 1.0]).double(), 1e-3
    for _ in range(50):
        jacobian = torch.autograd.functional.jacobian(compute_residuals, point)
        point, damping = take_gauss_newton_step(compute_residuals, jacobian, point, damping)
    assert_close(point, ONES)


def test_subsample_limits_dense_cluster():
    points = torch.cat([draw_normal(1000, 2), torch.zeros(100_000, 2)])
    assert (subsample_by_grid_cell(points, 1000) == 0).all(dim=1).sum() < 50


def test_farthest_points_start_at_dense_cluster_without_repeats():
    points = torch.tensor([[0.0], [1], [4], [4], [4], [10]]).double()
    assert points[select_farthest_points(points, 9), 0].tolist() == [4, 10, 0, 1]


def test_residual_covariance_separates_noise_from_disturbance():
    errors, disturbances = 0.3 * draw_normal(5001, 1), 0.1 * draw_normal(5000, 1, seed=1)
    residuals = errors[1:] - 0.9 * errors[:-1] + disturbances
    covariance = ResidualCovariance(
        torch.full((5000, 1, 1), 0.9).double(), torch.ones(4999) > 0, ONES[:1], ONES[:1]
    )
    for _ in range(20):
        covariance = covariance.update_variances(residuals)
    assert np.sqrt([covariance.noise.item(), covariance.disturbance.item()]) == pytest.approx(
        [0.3, 0.1], 0.1
    )
    assert covariance.whiten_residuals(residuals[None]).std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("correlation", [0.0, 0.8])
def test_residual_covariance_matches_dense_matrices(correlation):
    jacobians, residuals = draw_normal(5, 2, 2), draw_normal(5, 2, seed=1)
    noise, disturbance = torch.tensor([[1.0, 2.0], [0.1, 1e-6]]).double()
    is_linked = torch.tensor([True, True, False, True])
    covariance = ResidualCovariance(jacobians, is_linked, noise, disturbance, correlation)
    first_samples, operator = [0, 1, 2, 4, 5], torch.zeros(5, 2, 7, 2).double()
    for pair, sample in enumerate(first_samples):
        operator[pair, :, sample], operator[pair, :, sample + 1] = -jacobians[pair], torch.eye(2)
    operator, lags = operator.reshape(10, 14), (torch.arange(4) - torch.arange(4)[:, None]).abs()
    correlations = correlation ** lags.double()
    prior = torch.kron(torch.block_diag(correlations, correlations[:3, :3]), noise.diag())
    dense = operator @ prior @ operator.T + disturbance.repeat(5).diag()
    whitened = torch.linalg.solve(torch.linalg.cholesky(dense), residuals.flatten())
    errors = (prior @ operator.T @ torch.linalg.solve(dense, residuals.flatten())).view(7, 2)
    assert torch.allclose(covariance.whiten_residuals(residuals[None]).flatten(), whitened)
    first, second = covariance.estimate_errors(residuals)
    assert torch.allclose(first, errors[first_samples])
    assert torch.allclose(second, errors[1:][first_samples])


@pytest.mark.parametrize(
    ("correlation", "disturbance", "is_detected"), [(0.8, 0, True), (0, 0.3, False), (0, 9, False)]
)
def test_fit_correlation_detects_only_colored_noise(correlation, disturbance, is_detected):
    errors = torch.as_tensor(lfilter([1], [1, -correlation], draw_normal(3001, 1).numpy(), axis=0))
    residuals = errors[1:] - 0.95 * errors[:-1] + disturbance * draw_normal(3000, 1, seed=1)
    jacobians = torch.full((3000, 1, 1), 0.95).double()
    white = ResidualCovariance(jacobians, torch.ones(2999) > 0, ONES[:1], ONES[:1])
    colored, evidence = white.fit_correlation(residuals)
    assert (evidence > 4) == is_detected
    if is_detected:
        assert colored.correlation == pytest.approx(correlation, abs=0.05)
