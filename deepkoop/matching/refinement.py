"""Gauss-Newton refinement of a map on its conjugacy residual, ``h(x_next) - F_target(h(x))``.

One polynomial ``h`` is fitted over all basins. It stays smooth where eigenfunctions do not: along
a basin's boundary, and around the repeller inside a cycle.
"""

from collections.abc import Callable, Iterator
from itertools import islice, takewhile, tee
from typing import NamedTuple

import torch
from torch import Tensor

from deepkoop.matching.charts import ConjugacyResidual
from deepkoop.matching.fitted_system import FittedSystem
from deepkoop.matching.pins import Pins
from deepkoop.matching.polynomial_fits import (
    Selection,
    fit_expansion,
    iterate_polynomials,
    select_best_fit,
)
from deepkoop.models.expansion import BasisExpansion
from deepkoop.numerics.gauss_newton import take_gauss_newton_step
from deepkoop.numerics.least_squares import compress_rows, factorize_least_squares
from deepkoop.numerics.newton import compute_jacobian
from deepkoop.numerics.sampling import subsample_by_grid_cell
from deepkoop.numerics.tensors import build_identity, compute_rms, draw_normal

# All states' weights are solved for together, at a cost of rows times unknowns squared.
MAX_UNKNOWNS, MAX_ROWS, MAX_BOUNDARY_POINTS = 900, 8_000, 4_000
# Iteration also ends once a step removes less than this fraction of the residual.
MAX_ITERATIONS, MIN_IMPROVEMENT = 6, 0.1
# A lower bound on the pins' relative weight, so that rounding errors cannot outweigh them.
MIN_PIN_WEIGHT = 1e-4
# Relative to that weight: small enough not to hinder the pins.
DAMPING = 1e-5
# A residual above this multiple of the median comes from extrapolation, and is downweighted.
OUTLIER_RATIO = 10.0
# The penalty on changing the map at the boundary of its support. Without it, a high degree would
# gain little within the data at the cost of large oscillations just outside.
BOUNDARY_PENALTY = 1e-3
# Below this residual, an overstated error estimate does not restrict the map's domain.
RESOLVED_RESIDUAL = 1e-4


class LinearizedProblem(NamedTuple):
    """The least-squares problem of one step. Its first rows are the pairs', by ``row_weights``."""

    compute_residuals: Callable[[Tensor], Tensor]
    jacobian: Tensor
    damping: float
    row_weights: Tensor


class GaussNewtonRefinement:
    """Minimizes the conjugacy residual and the errors at the pins, at increasing degree."""

    def __init__(self, source: FittedSystem, evaluator: ConjugacyResidual, pins: Pins) -> None:
        self.source, self.pairs, self.evaluator, self.pins = source, source.pairs, evaluator, pins
        training = self.pairs.training
        stride = 1 + training.states.numel() // MAX_ROWS
        self.training = training.select_pairs(torch.arange(0, len(training.states), stride))
        samples = subsample_by_grid_cell(source.support.points, MAX_BOUNDARY_POINTS)
        samples = samples.repeat(MAX_BOUNDARY_POINTS // len(samples), 1)
        directions = torch.nn.functional.normalize(draw_normal(*samples.shape))
        self.boundary_points = samples + source.support.radius * source.support.scale * directions

    def fit_map(self, points: Tensor, images: Tensor) -> Selection[BasisExpansion]:
        """Start from approximate (point, state) images, and select the degree by validation."""
        fits, history = tee(self._iterate_degrees(points, images))
        tolerance = self.evaluator.floor / 2
        best = select_best_fit(fits, self._compute_validation_residual, tolerance)
        if RESOLVED_RESIDUAL < best.error < tolerance:
            # The search stopped early, and the previous degree would overstate a large error.
            return best._replace(neighbors=tuple(islice(fits, 1)) or best.neighbors)
        if tolerance <= best.error < RESOLVED_RESIDUAL:
            # Where no pair constrains it, a map inherits the error of the previous degree.
            previous = list(takewhile(lambda fit: fit is not best.fit, history))
            return best._replace(neighbors=(*best.neighbors, *previous[-2:-1]))
        return best

    def compute_replicates(
        self, h: BasisExpansion, target: FittedSystem, step_count: float
    ) -> list[BasisExpansion]:
        """Return the maps that the errors of both flow maps and of each fold give, to first order.

        Args:
            h: A refined map.
            target: The target system.
            step_count: The number of its time steps in one of the source's.
        """
        basis, blocks, weights = self._whiten_features(h)
        residuals, scale = self._evaluate_weights(weights, blocks), self.evaluator.scale
        problem = self._linearize_problem(weights, blocks, residuals)
        pairs = self.training.select_pairs(residuals.isfinite())
        images, next_images = h(pairs.states), h(pairs.next_states)
        changes = step_count * target.compute_flow_deviations(images)
        if self.source.model.noise_radius:
            deviations = self.source.compute_flow_deviations(pairs.states)
            changes = torch.cat([changes, h(pairs.next_states + deviations) - next_images])
        errors = next_images - self.evaluator.flow_map(images)
        is_in_fold = (pairs.folds == pairs.folds.unique()[:, None])[..., None]
        rows = (torch.cat([changes, is_in_fold * errors]) * problem.row_weights / scale).flatten(1)
        curvature = problem.jacobian.T @ problem.jacobian
        ridge = problem.damping * curvature.diagonal().mean()
        curvature = curvature + ridge * build_identity(len(curvature), curvature)
        steps = torch.linalg.solve(curvature, (rows @ problem.jacobian[: rows.shape[1]]).T).T
        shifts = basis @ steps.reshape(-1, *weights.shape) * scale
        return [BasisExpansion(h.dictionary, h.weights + shift) for shift in shifts]

    def _compute_validation_residual(self, h: BasisExpansion) -> float:
        images = h(self.pairs.validation.states), h(self.pairs.validation.next_states)
        return float(self.evaluator.evaluate_images(*images).nanmean())

    def _iterate_degrees(self, points: Tensor, images: Tensor) -> Iterator[BasisExpansion]:
        """Yield the refined map of each degree, initialized from the previous one."""
        for dictionary in iterate_polynomials(self.pairs, MAX_UNKNOWNS // points.shape[1]):
            yield (h := self._refine_map(fit_expansion(dictionary, points, images)))
            points, images = self.boundary_points, h(self.boundary_points)

    def _refine_map(self, h: BasisExpansion) -> BasisExpansion:
        basis, blocks, weights = self._whiten_features(h)
        previous = torch.inf
        for _ in range(MAX_ITERATIONS):
            residuals = self._evaluate_weights(weights, blocks)
            if not (current := float(residuals.nanmean())) < (1 - MIN_IMPROVEMENT) * previous:
                break
            problem = self._linearize_problem(weights, blocks, residuals)
            vector, _ = take_gauss_newton_step(
                problem.compute_residuals, problem.jacobian, weights.flatten(), problem.damping
            )
            weights, previous = vector.view_as(weights), current
        return BasisExpansion(h.dictionary, basis @ weights * self.evaluator.scale)

    def _whiten_features(self, h: BasisExpansion) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return a basis, its values at the states, next states, pins and boundary, and ``h``."""
        pairs, boundary = self.training, self.boundary_points
        lifted = [h.dictionary(x) for x in (pairs.states, pairs.next_states, self.pins.source)]
        penalty = BOUNDARY_PENALTY * compress_rows(h.dictionary(boundary)) / len(boundary) ** 0.5
        # Whitened features keep the normal equations well conditioned.
        rows = torch.cat([lifted[0] / len(pairs.states) ** 0.5, penalty])
        problem = factorize_least_squares(rows)
        weights = problem.orthonormal_rows.T @ rows @ h.weights / self.evaluator.scale
        return problem.basis, [block @ problem.basis for block in (*lifted, penalty)], weights

    def _evaluate_weights(self, weights: Tensor, blocks: list[Tensor]) -> Tensor:
        images = (block @ weights * self.evaluator.scale for block in blocks[:2])
        return self.evaluator.evaluate_images(*images)

    def _linearize_problem(
        self, weights: Tensor, blocks: list[Tensor], residuals: Tensor
    ) -> LinearizedProblem:
        flow_map, scale, mask = self.evaluator.flow_map, self.evaluator.scale, residuals.isfinite()
        features, next_features, pin_features = blocks[0][mask], blocks[1][mask], blocks[2]
        ratios = (OUTLIER_RATIO * residuals.nanmedian() / residuals[mask]).clamp(max=1)
        row_weights = (ratios.nan_to_num(1.0)[:, None] / len(ratios)).sqrt()
        # The residual leaves only the eigenfunctions' scales free. Pins weighted between it and the
        # step length fix those, and are too weak to distort the map through their own errors.
        relative_weight = max(float(residuals.nanmean()) ** 0.5, MIN_PIN_WEIGHT)
        step_length = compute_rms((next_features - features) @ weights)
        pin_weight = step_length * (relative_weight / len(pin_features)) ** 0.5
        penalty = step_length * blocks[3]

        def compute_residuals(vector: Tensor) -> Tensor:
            trial = vector.view_as(weights)
            errors = next_features @ trial - flow_map(features @ trial * scale) / scale
            pin_errors = pin_weight * (pin_features @ trial - self.pins.target / scale)
            rows = [row_weights * errors, pin_errors, penalty @ (trial - weights)]
            return torch.cat(rows).flatten()

        flow_jacobian = compute_jacobian(flow_map, features @ weights * scale, scale)
        flow_jacobian = flow_jacobian * scale / scale[:, None]
        linear = torch.cat([row_weights * next_features, pin_weight * pin_features, penalty])
        jacobian = torch.einsum("pf,oi->pofi", linear, torch.eye(len(scale), dtype=torch.float64))
        weighted = row_weights * features
        jacobian[: len(features)] -= torch.einsum("pf,poi->pofi", weighted, flow_jacobian)
        matrix, damping = jacobian.reshape(-1, weights.numel()), DAMPING * relative_weight
        return LinearizedProblem(compute_residuals, matrix, damping, row_weights)
