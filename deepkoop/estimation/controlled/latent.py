"""A learned latent state, for hidden dynamics that a few delays do not recover.

The state is ``[hidden, outputs]``. A subspace estimate gives a linear model, whose hidden states a
linear encoder then reads from histories. Polynomial terms are added under a prior, and all weights
are fitted to the free-run error from the encoded states.
"""

from dataclasses import replace

import torch
from torch import Tensor

from deepkoop.estimation.controlled.candidates import ControlledCandidate, Structure
from deepkoop.estimation.controlled.free_runs import FreeRuns
from deepkoop.estimation.controlled.recursion import WeightRecursion, build_problem
from deepkoop.estimation.controlled.refinement import (
    OVERLAP,
    TOLERANCE,
    build_forecast_problem,
    weaken_prior,
)
from deepkoop.estimation.controlled.samples import Layout
from deepkoop.models.control_maps import ControlledFlowMap, InputWindow
from deepkoop.models.dictionaries import Monomials
from deepkoop.models.expansion import FlowMap
from deepkoop.numerics.least_squares import factorize_least_squares
from deepkoop.numerics.shooting import minimize_residuals
from deepkoop.numerics.tensors import build_identity, compute_std

# The prior precisions of nonlinear weights, in units of a typical step, from the strongest on.
PRECISIONS = (2_000.0, 500.0, 100.0, 20.0, 2.0)
# The linear weights' precision, as a fraction of that.
LINEAR_PRECISION_RATIO = 0.5
# On standardized histories: the ridge of the subspace estimate, and of the encoder.
SUBSPACE_RIDGE, ENCODER_RIDGE = 1e-4, 1e-3
# The subspace estimate's eigenvalues are scaled to at most this modulus.
MAX_INITIAL_RADIUS = 0.98
MAX_WINDOW_STEPS, MAX_PARAMETERS = 100, 300
LINEAR_RESIDUAL_BUDGET, MAX_LINEAR_ITERATIONS = 8_000, 20


class LatentSearch:
    """Fits models with a given number of hidden coordinates.

    Args:
        runs: The validation windows.
        indices: The samples that start a pair, after ``delays`` samples.
        window: The rows of the controls that each step takes.
        delays: The number of samples before the latest one that the encoder takes.
        hidden_count: The number of hidden coordinates.
    """

    def __init__(
        self, runs: FreeRuns, indices: Tensor, window: InputWindow, delays: int, hidden_count: int
    ) -> None:
        self.runs, self.samples, self.indices = runs, runs.samples, indices
        self.steps, self.hidden_count = min(runs.horizon, MAX_WINDOW_STEPS), hidden_count
        layout = self._estimate_subspace(Layout(delays, window), hidden_count)
        self.layout, self.linear_weights = self._refine_linear_model(layout)

    def is_affordable(self, degree: int) -> bool:
        """Whether a polynomial of this degree has few enough weights."""
        count, dimension = self.linear_weights.shape
        return (count + Monomials(degree).count_features(count - 1)) * dimension <= MAX_PARAMETERS

    def fit_polynomial(self, degree: int) -> ControlledCandidate | None:
        """Fit a polynomial of the state and the inputs; None if it has too many weights."""
        if not self.is_affordable(degree):
            return None
        structure = Structure(self.layout, "nonlinear" if degree > 1 else "affine")
        recursion, is_nonlinear = self._build_recursion(self.layout, self.linear_weights, degree)
        ratios = torch.where(is_nonlinear, 1.0, LINEAR_PRECISION_RATIO).to(recursion.gain)
        problem = build_forecast_problem(self.runs, structure, self.steps, len(ratios))
        priors = [precision * ratios for precision in PRECISIONS[: None if degree > 1 else 1]]
        recursions = [recursion] * (self.samples.fold_count + 1)
        return weaken_prior(structure, recursions, problem, priors, self.runs)

    def _estimate_subspace(self, layout: Layout, hidden_count: int) -> Layout:
        """Return the directions of the past that best predict the future, beyond the outputs."""
        samples, count, steps = self.samples, self.samples.channel_count, layout.delays
        indices = self.indices[samples.buffer.future_counts[self.indices] >= steps]
        future = samples.gather_rows(indices, 0, steps)
        targets = (future[:, 1:, :count] / samples.scale).flatten(1)
        controls = future[:, int(layout.window.has_feedthrough) :, count:].flatten(1)
        encoder = self._fit_encoder(layout, indices, targets, SUBSPACE_RIDGE, controls)
        responses = samples.gather_states(replace(layout, encoder=encoder), indices)
        responses, outputs = (responses - responses.mean(dim=0)).tensor_split([-count], dim=1)
        explained = factorize_least_squares(outputs).solve_weights(responses)
        encoder[-1, :count] -= explained
        _, values, directions = torch.linalg.svd(
            responses - outputs @ explained, full_matrices=False
        )
        whitening = (directions.T / values.clamp(min=1e-12 * values[0]))[:, :hidden_count]
        return replace(layout, encoder=encoder @ whitening * len(indices) ** 0.5)

    def _refine_linear_model(self, layout: Layout) -> tuple[Layout, Tensor]:
        """Return the encoder of a refined linear model's states, and its weights."""
        regressors = self.samples.gather_regressors(layout, self.indices)
        next_states = self.samples.gather_states(layout, self.indices + 1)
        weights, dimension = _fit_affine_map(regressors, next_states), next_states.shape[1]
        matrix = weights[1 : 1 + dimension]
        factor = min(1.0, MAX_INITIAL_RADIUS / float(torch.linalg.eigvals(matrix).abs().max()))
        weights[0] += (1 - factor) * regressors[:, :dimension].mean(dim=0) @ matrix
        matrix *= factor
        recursion, is_nonlinear = self._build_recursion(layout, weights, 1)
        stride, zeros = max(1, self.steps // OVERLAP), weights.new_zeros(len(is_nonlinear))
        problem, starts = build_problem(
            self.samples, layout, self.steps, stride, LINEAR_RESIDUAL_BUDGET
        )
        parameters, problem, blocks = minimize_residuals(
            problem, recursion, zeros, zeros + 1, MAX_LINEAR_ITERATIONS, TOLERANCE
        )
        # The hidden states in the second half of a window no longer depend on its initial state.
        is_used = (problem.weights[..., 0] > 0) & (
            torch.arange(self.steps + 1) >= self.steps // 2
        ).to(blocks.device)
        indices = (starts[:, None] + torch.arange(self.steps + 1))[is_used.cpu()]
        hidden = blocks[is_used][:, : -self.samples.channel_count]
        layout = replace(layout, encoder=self._fit_encoder(layout, indices, hidden, ENCODER_RIDGE))
        # The encoder has no constant term, so the weights are moved to its origin.
        offset = self.samples.gather_states(layout, indices).mean(dim=0) - blocks[is_used].mean(
            dim=0
        )
        offset[-self.samples.channel_count :] = 0.0
        weights = recursion.compute_weights(parameters)
        weights[0] += offset @ (build_identity(dimension, offset) - weights[1 : 1 + dimension])
        return layout, weights

    def _fit_encoder(
        self,
        layout: Layout,
        indices: Tensor,
        targets: Tensor,
        ridge: float,
        covariates: Tensor | None = None,
    ) -> Tensor:
        """Return the (lag, column, target) weights of the histories in a ridge regression."""
        histories = self.samples.buffer.gather_windows(indices, before=layout.delays)
        if not layout.window.has_feedthrough:
            histories[:, -1, self.samples.channel_count :] = 0.0
        rows = histories.flatten(1)
        rows = rows if covariates is None else torch.cat([rows, covariates], dim=1)
        weights = _fit_affine_map(rows, targets, ridge)[1 : 1 + histories[0].numel()]
        return weights.reshape(*histories.shape[1:], -1)

    def _build_recursion(
        self, layout: Layout, linear_weights: Tensor, degree: int
    ) -> tuple[WeightRecursion, Tensor]:
        samples, regressors = self.samples, self.samples.gather_regressors(layout, self.indices)
        dictionary = Structure(layout, "nonlinear").build_dictionary(
            Monomials(degree), samples, regressors
        )
        padding = 0, 0, 0, dictionary.count_features(regressors.shape[1])
        weights = torch.nn.functional.pad(linear_weights, padding)
        flow_map = ControlledFlowMap(
            FlowMap(dictionary, weights), samples.get_limits(weights.shape[1])
        )
        return WeightRecursion.from_linear_part(flow_map, layout, samples, self.indices)


def _fit_affine_map(rows: Tensor, targets: Tensor, ridge: float = 1e-10) -> Tensor:
    """Return (1 + column, target) weights, the constant's first. The ridge is scale-free."""
    mean, factor = rows.mean(dim=0), len(rows) ** -0.5
    solver = factorize_least_squares((rows - mean) * factor, scale=compute_std(rows))
    weights = solver.solve_weights((targets - targets.mean(dim=0)) * factor, ridge)
    return torch.cat([(targets.mean(dim=0) - mean @ weights)[None], weights])
