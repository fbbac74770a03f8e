"""Removing the bias of white measurement noise, by the output-error method.

A one-step regression takes noisy outputs as regressors, which looks like damping. Here the weights
and each window's initial state are fitted to the whole window, which is maximum likelihood.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from deepkoop.estimation.controlled.candidates import ControlledCandidate
from deepkoop.estimation.controlled.free_runs import FreeRuns
from deepkoop.estimation.controlled.recursion import WeightRecursion, build_problem
from deepkoop.numerics.shooting import minimize_residuals, solve_step
from deepkoop.numerics.tensors import build_identity

RESIDUAL_BUDGET, MAX_PARAMETERS = 40_000, 400
MAX_ITERATIONS, TOLERANCE = 6, 3e-4
# Residuals with a shorter autocorrelation time, in steps, are white.
MAX_CORRELATION_TIME = 1.25
# A weight is kept if its square exceeds this many times its variance.
RELEVANCE_THRESHOLD = 4.0
RELEVANCE_ITERATIONS, MIN_PRECISION, MAX_PRECISION = 30, 1e-2, 1e12


@dataclass(frozen=True)
class OutputErrorFit:
    """The result of ``fit_output_error``.

    Attributes:
        candidate: The flow maps and their free-run errors.
        noise: (channel,) the standard deviation of the residuals.
        loss: Their cross-validated sum of squares, in standard deviations of the channels.
        variance: The mean of those squares.
        correlation_time: The number of consecutive residuals that count as one independent one.
    """

    candidate: ControlledCandidate
    noise: Tensor
    loss: float
    variance: float
    correlation_time: float

    @property
    def is_white(self) -> bool:
        """Whether the residuals are white, so that the model explains all else."""
        return self.correlation_time < MAX_CORRELATION_TIME


def fit_output_error(
    candidate: ControlledCandidate, runs: FreeRuns, indices: Tensor, steps: int
) -> OutputErrorFit:
    """Refit a candidate on windows of ``steps``, with its weights scaled on the pairs ``indices``.

    Each nonlinear weight gets its own prior, which removes the terms that the data do not support.
    The fits without each fold are one Gauss-Newton step from the fit on all folds.
    """
    samples, layout, flow_map = runs.samples, candidate.structure.layout, candidate.flow_map
    recursion, is_nonlinear = WeightRecursion.from_linear_part(flow_map, layout, samples, indices)
    problem = build_problem(samples, layout, steps, steps, RESIDUAL_BUDGET)[0]
    precisions = MIN_PRECISION * is_nonlinear.to(recursion.gain)
    deviations = (flow_map.weights - recursion.flow_map.weights) / recursion.gain
    units = recursion.basis.square().sum(dim=0)[:, None]  # The nonlinear columns are orthogonal.
    parameters = (recursion.basis.T @ deviations / units).flatten()
    count = int((problem.weights > 0).sum())
    for is_last in (False, True):
        parameters, problem, blocks = minimize_residuals(
            problem, recursion, parameters, precisions, MAX_ITERATIONS, TOLERANCE
        )
        residuals = problem.compute_residuals(blocks)
        grams = problem.build_normal_equations(recursion, parameters, blocks).eliminate_states()[0]
        variance, correlation_time = (
            residuals.square().sum() / count,
            _measure_correlation(residuals),
        )
        if is_last or correlation_time > MAX_CORRELATION_TIME:
            break
        gram = grams.sum(dim=0) / (RELEVANCE_THRESHOLD * variance)
        precisions = RELEVANCE_THRESHOLD * _estimate_relevance(gram, parameters, precisions)
    shifts = solve_step(grams.sum(dim=0) - grams, parameters, variance * precisions)
    rows = torch.nn.functional.pad(shifts, (0, 1), value=1.0)
    loss = float((rows[:, None] @ grams @ rows[..., None]).sum())
    # The terms were selected on all the folds, which lowered the loss by about this much.
    is_kept = is_nonlinear & (variance * precisions < grams.sum(dim=0).diagonal()[:-1])
    loss += RELEVANCE_THRESHOLD * float(variance * is_kept.sum())
    weights = recursion.compute_weights(torch.cat([parameters + shifts, parameters[None]]))
    refitted = ControlledCandidate.from_weights(
        candidate.structure,
        flow_map.dictionary,
        weights[:, None],
        weights.new_tensor([candidate.ridge]),
        runs,
    )
    free_count = max(1, count - problem.initial.numel()) / samples.channel_count
    noise = (residuals.square().sum(dim=(0, 1)) / free_count).sqrt() * samples.scale
    return OutputErrorFit(refitted, noise, loss, float(variance), correlation_time)


def _measure_correlation(residuals: Tensor) -> float:
    """Return how many consecutive (window, step, channel) residuals count as one independent one.

    It is the sum of the squared autocorrelations, which also covers oscillating residuals.
    """
    length = residuals.shape[1]
    power = torch.fft.rfft(residuals, 2 * length, dim=1).abs().square().sum(dim=(0, 2))
    autocovariance = torch.fft.irfft(power)[:length]
    bias = length / int((residuals != 0).sum().clamp(min=1))  # That of a finite white sample.
    return 2 * float((autocovariance / autocovariance[0]).square().sum().nan_to_num(1.0)) - 1 - bias


def _estimate_relevance(gram: Tensor, parameters: Tensor, precisions: Tensor) -> Tensor:
    """Re-estimate the positive prior precisions by automatic relevance determination.

    This is MacKay's (1992) fixed-point iteration on the quadratic model ``gram`` of the residuals.
    """
    curvature, is_free = gram[:-1, :-1], precisions == 0
    moments = curvature @ parameters - gram[:-1, -1]
    jitter = 1e-12 * curvature.diagonal().median() * build_identity(len(parameters), gram)
    for _ in range(RELEVANCE_ITERATIONS):
        covariance = torch.linalg.inv_ex(curvature + jitter + torch.diag(precisions)).inverse
        determined = (1 - precisions * covariance.diagonal()).clamp(min=1e-12)
        estimates = (determined / (covariance @ moments).square()).nan_to_num(MAX_PRECISION)
        precisions = estimates.clamp(MIN_PRECISION, MAX_PRECISION).masked_fill(is_free, 0.0)
    return precisions
