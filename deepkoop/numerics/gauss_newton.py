"""Damped Gauss-Newton (Levenberg-Marquardt) steps for nonlinear least squares."""

from collections.abc import Callable

import torch
from torch import Tensor

from deepkoop.numerics.tensors import build_identity

# After this many rejected steps the damping has grown by a factor of 1e6, and no step helps.
MAX_ATTEMPTS = 10


def take_gauss_newton_step(
    residuals: Callable[[Tensor], Tensor], jacobian: Tensor, parameters: Tensor, damping: float
) -> tuple[Tensor, float]:
    """Lower the sum of squared residuals, if any step can.

    Args:
        residuals: Maps (parameter,) to (residual,).
        jacobian: (residual, parameter) its derivative at ``parameters``.
        parameters: The current iterate.
        damping: Relative to the mean curvature.

    Returns:
        The new parameters, and the initial damping of the next step.
    """
    current = residuals(parameters)
    curvature, gradient = jacobian.T @ jacobian, jacobian.T @ current
    penalty = curvature.diagonal().mean() * build_identity(len(parameters), curvature)
    for attempt in range(MAX_ATTEMPTS):
        step_damping = damping * 4**attempt
        step = torch.linalg.solve_ex(curvature + step_damping * penalty, gradient).result
        if residuals(parameters - step).square().sum() < current.square().sum():
            return parameters - step, step_damping / 5
    return parameters, damping
