"""Fitting a recursion to windows of measurements, by multiple shooting with Levenberg-Marquardt.

The recursion appends one block of values per step. Its state is the last few blocks, and the last
columns of each block are measured. Output delays have many blocks, and a latent state has one.
Each window's initial state is an unknown too, so that its measurement noise causes no bias.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from deepkoop.numerics.gauss_newton import MAX_ATTEMPTS
from deepkoop.numerics.tensors import build_identity

# In standard deviations. Larger residuals are clipped, so that a diverging window cannot dominate.
MAX_RESIDUAL = 3.0
# The Jacobian is formed for so many windows at once that it has about this many values.
JACOBIAN_BLOCK_VALUES = 2_000_000
INITIAL_DAMPING, MIN_DAMPING = 1e-4, 1e-12


class Recursion(Protocol):
    """A parametric step. Its regressors are ``[state, inputs]``."""

    def bind_parameters(self, parameters: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the map from (row, state) states and (row, input) inputs to the next states."""

    def compute_jacobians(self, parameters: Tensor, regressors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (row, block, state) and the (row, block, parameter) derivatives."""


class NormalEquations(NamedTuple):
    """The Gram matrices of the rows ``[Jacobian, residual]``.

    Attributes:
        initial: (window, state, state + parameter + 1) the rows of the initial states.
        shared: (fold, parameter + 1, parameter + 1) the other rows, summed over each fold.
        folds: (window,) the fold of each window.
    """

    initial: Tensor
    shared: Tensor
    folds: Tensor

    def eliminate_states(self, damping: float = MIN_DAMPING) -> tuple[Tensor, Tensor]:
        """Return each fold's Schur complement, and the initial states' response to a step."""
        own, coupling = self.initial.tensor_split([self.initial.shape[1]], dim=2)
        diagonal = own.diagonal(dim1=1, dim2=2)
        diagonal = damping * diagonal.maximum(1e-3 * diagonal.mean(dim=0)) + 1e-300
        response = torch.linalg.solve_ex(own + torch.diag_embed(diagonal), coupling).result
        masks = (self.folds == fold for fold in range(len(self.shared)))
        explained = [
            coupling[mask].flatten(0, 1).T @ response[mask].flatten(0, 1) for mask in masks
        ]
        return self.shared - torch.stack(explained), response


@dataclass(frozen=True)
class ShootingProblem:
    """Windows of measurements, with the current estimates of their initial states.

    Attributes:
        initial: (window, lag, block) the initial states.
        inputs: (window, step, input).
        targets: (window, lag + step, channel) the measurements.
        weights: Their reciprocal standard deviations; zero past the end of a trajectory.
        folds: (window,) the fold of each window, from zero.
        is_initial_known: Whether the initial states are given, instead of being unknowns.
    """

    initial: Tensor
    inputs: Tensor
    targets: Tensor
    weights: Tensor
    folds: Tensor
    is_initial_known: bool = False

    def select_windows(self, index: Tensor) -> "ShootingProblem":
        """Return the windows at some indices, or under a boolean mask."""
        parts = self.initial, self.inputs, self.targets, self.weights, self.folds
        initial, inputs, targets, weights, folds = (values[index] for values in parts)
        return ShootingProblem(initial, inputs, targets, weights, folds, self.is_initial_known)

    def simulate_blocks(self, recursion: Recursion, parameters: Tensor) -> Tensor:
        """Return the (window, lag + step, block) values, from the initial states on."""
        states, blocks = self.initial.flatten(1), list(self.initial.unbind(dim=1))
        step, size = recursion.bind_parameters(parameters), self.initial.shape[2]
        for inputs in self.inputs.unbind(dim=1):
            states = step(states, inputs)
            blocks.append(states[:, -size:])
        return torch.stack(blocks, dim=1)

    def compute_residuals(self, blocks: Tensor) -> Tensor:
        """Return the weighted and clipped (window, lag + step, channel) residuals."""
        residuals = (blocks[..., -self.targets.shape[2] :] - self.targets) * self.weights
        residuals = residuals.nan_to_num_(MAX_RESIDUAL).clamp_(-MAX_RESIDUAL, MAX_RESIDUAL)
        return residuals.masked_fill_(self.weights == 0, 0.0)

    def build_normal_equations(
        self, recursion: Recursion, parameters: Tensor, blocks: Tensor
    ) -> NormalEquations:
        """Linearize the residuals at ``blocks``, which ``simulate_blocks`` returned."""
        state_count, size = self.initial[0].numel(), len(parameters) + 1
        count = max(1, JACOBIAN_BLOCK_VALUES // (blocks[0].numel() * (state_count + size)))
        initial, shared = [], blocks.new_zeros(int(self.folds.max()) + 1, size, size)
        for index in torch.arange(len(blocks)).split(count):
            part = self.select_windows(index)
            rows = part._compute_rows(recursion, parameters, blocks[index])
            initial.append(rows[..., :state_count].mT @ rows)
            for fold in part.folds.unique().tolist():
                selected = rows[part.folds == fold, :, state_count:].flatten(0, 1)
                shared[fold] += selected.T @ selected
        return NormalEquations(torch.cat(initial), shared, self.folds)

    def _compute_rows(self, recursion: Recursion, parameters: Tensor, blocks: Tensor) -> Tensor:
        """Return (window, residual, state + parameter + 1) rows, by forward sensitivities."""
        (count, step_count, _), size = self.inputs.shape, blocks.shape[2]
        state_count, channel_count = self.initial[0].numel(), self.targets.shape[2]
        states = blocks.flatten(1).unfold(1, state_count, size)[:, :-1]
        regressors = torch.cat([states, self.inputs], dim=2).flatten(0, 1)
        by_state, by_parameter = recursion.compute_jacobians(parameters, regressors)
        by_state = by_state.unflatten(0, (count, step_count))
        rows = blocks.new_zeros(count, blocks[0].numel(), state_count + len(parameters) + 1)
        if not self.is_initial_known:
            rows[:, :state_count, :state_count] = build_identity(state_count, rows)
        rows[:, state_count:, state_count:-1] = by_parameter.reshape(count, -1, len(parameters))
        for step, jacobian in enumerate(by_state.unbind(dim=1)):
            end = step * size + state_count
            rows[:, end : end + size].add_(torch.bmm(jacobian, rows[:, step * size : end]))
        residuals = self.compute_residuals(blocks)
        rows = rows.unflatten(1, (-1, size))[:, :, -channel_count:] * self.weights[..., None]
        # From its first clipped residual on, a window says nothing about the parameters.
        is_clipped = (residuals.abs() >= MAX_RESIDUAL).any(dim=2).cumsum(dim=1) > 0
        rows[is_clipped | (self.weights[..., 0] == 0)] = 0.0
        rows[..., -1] = residuals
        return torch.flatten(rows, 1, 2)


class Solution(NamedTuple):
    """The result of ``minimize_residuals``.

    Attributes:
        parameters: (parameter,) the last iterate.
        problem: The windows, with the estimated initial states.
        blocks: (window, lag + step, block) their simulation.
    """

    parameters: Tensor
    problem: ShootingProblem
    blocks: Tensor


def minimize_residuals(
    problem: ShootingProblem,
    recursion: Recursion,
    parameters: Tensor,
    precisions: Tensor,
    max_iterations: int,
    tolerance: float,
) -> Solution:
    """Minimize ``count * log(|residuals|^2) + precisions @ parameters^2``.

    That is the posterior density under white noise of unknown variance, and a normal prior.

    Args:
        problem: The windows.
        recursion: The model.
        parameters: (parameter,) the first iterate.
        precisions: (parameter,) the prior's reciprocal variances.
        max_iterations: The maximum number of steps.
        tolerance: Stop after a step that gains less than this fraction of the squared residuals.
    """
    count, damping = int((problem.weights > 0).sum()), INITIAL_DAMPING

    def evaluate_iterate(
        values: Tensor, windows: ShootingProblem
    ) -> tuple[Solution, Tensor, Tensor]:
        blocks = windows.simulate_blocks(recursion, values)
        variance = windows.compute_residuals(blocks).square().sum() / count
        loss = variance.log() + precisions @ values.square() / count
        return Solution(values, windows, blocks), variance, loss

    best, variance, loss = evaluate_iterate(parameters, problem)
    for _ in range(max_iterations):
        parameters, problem, blocks = best
        equations = problem.build_normal_equations(recursion, parameters, blocks)
        for _ in range(MAX_ATTEMPTS):
            grams, response = equations.eliminate_states(damping)
            step = solve_step(grams.sum(dim=0), parameters, variance * precisions, damping)
            shifts = (response[..., :-1] @ step + response[..., -1]).view_as(problem.initial)
            trial = replace(problem, initial=problem.initial - shifts)
            iterate, new_variance, new_loss = evaluate_iterate(parameters + step, trial)
            if new_loss < loss:
                break
            damping *= 8
        else:
            break
        gain, damping = loss - new_loss, max(damping / 5, MIN_DAMPING)
        best, variance, loss = iterate, new_variance, new_loss
        if gain < tolerance:
            break
    return best


def solve_step(
    gram: Tensor, parameters: Tensor, penalty: Tensor, damping: float = MIN_DAMPING
) -> Tensor:
    """Return the (..., parameter) steps for (..., parameter + 1, parameter + 1) Gram matrices."""
    curvature, gradient = gram[..., :-1, :-1], gram[..., :-1, -1] + penalty * parameters
    level = curvature.diagonal(dim1=-2, dim2=-1).median(dim=-1).values[..., None]
    matrix = curvature + torch.diag_embed(penalty + damping * level)
    steps: Tensor = torch.linalg.solve_ex(matrix, -gradient[..., None]).result[..., 0]
    return steps
