"""Jacobians and inverses of row-wise functions."""

import torch
from torch import Tensor

from deepkoop.numerics.tensors import RowFunction, apply_blockwise

# In units of the scale. Balances truncation error against the rounding error of a fitted function.
DIFFERENCE_STEP = 1e-4
MAX_ITERATIONS = 60
# In units of the scale. Newton's error is far below its last step, so only rounding error remains.
STEP_TOLERANCE = 1e-7


@torch.no_grad()
def compute_jacobian(function: RowFunction, points: Tensor, scale: Tensor) -> Tensor:
    """Return (point, output, input) central differences, which need no differentiable code."""
    steps = DIFFERENCE_STEP * scale
    offsets = torch.diag(steps)
    forward, backward = apply_blockwise(
        function, points[:, None] + torch.stack([offsets, -offsets])[:, None]
    )
    jacobians: Tensor = (forward - backward).mT / (2 * steps)
    return jacobians


def invert_function(
    function: RowFunction,
    values: Tensor,
    guesses: Tensor,
    scale: Tensor,
    *,
    derivative: RowFunction | None = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Tensor:
    """Solve ``function(points) = values`` by damped Newton steps; NaN rows where that fails.

    With more equations than unknowns, the solution is in the least-squares sense. The result is
    differentiable in ``values``. ``derivative`` gives exact Jacobians, instead of differences.
    """
    points = guesses.detach().clone()
    jacobians = torch.eye(values.shape[1], points.shape[1]).to(points).repeat(len(points), 1, 1)
    is_solved = points.new_zeros(len(points), dtype=torch.bool)
    with torch.no_grad():
        damping = points.new_ones(len(points), 1)
        residuals = values - function(points)
        active = residuals.isfinite().all(dim=1).nonzero()[:, 0]
        for _ in range(max_iterations):
            if not len(active):
                break
            iterate = points[active]
            jacobian = (
                derivative(iterate) if derivative else compute_jacobian(function, iterate, scale)
            )
            step = _solve_linear(jacobian, residuals[active])
            length = (step / scale).norm(dim=1)
            trial = iterate + damping[active] * step
            trial_residuals = values[active] - function(trial)
            # Comparing step lengths instead of residuals makes the test independent of units.
            better = (_solve_linear(jacobian, trial_residuals) / scale).norm(dim=1) < length
            accepted = active[better]
            points[accepted], residuals[accepted] = trial[better], trial_residuals[better]
            damping[active] = (damping[active] * torch.where(better, 2, 0.25)[:, None]).clamp(max=1)
            converged = length < STEP_TOLERANCE
            is_solved[active[converged]], jacobians[active[converged]] = True, jacobian[converged]
            active = active[~converged & length.isfinite()]
    if values.requires_grad:
        points = points + _solve_linear(jacobians, values - values.detach())
    return torch.where(is_solved[:, None], points, torch.nan)


def _solve_linear(matrices: Tensor, vectors: Tensor) -> Tensor:
    if matrices.shape[-2] > matrices.shape[-1]:
        matrices, vectors = matrices.mT @ matrices, (matrices.mT @ vectors[..., None])[..., 0]
    solutions: Tensor = torch.linalg.solve_ex(matrices, vectors[..., None]).result
    return solutions[..., 0]
