"""Refining an encoder so that its codes have simple dynamics.

Only the encoder's output weights are unknown. The flow map and the decoder are solved for by least
squares inside the loss (variable projection), so one quasi-Newton solve needs no tuning.
"""

from math import comb

import torch
from torch import Tensor

from deepkoop.estimation.manifold import (
    DECODER_WIDTH,
    build_encoder_dictionary,
    compute_whitening,
    fit_decoder,
    select_centers,
    whiten_encoder,
)
from deepkoop.models.dictionaries import RBF, Monomials
from deepkoop.models.expansion import BasisExpansion
from deepkoop.numerics.progress import track_progress
from deepkoop.numerics.tensors import build_identity

MAX_ITERATIONS = 120
# The loss scores the reconstruction of a window's first sample, and a forecast of these steps.
FORECAST_STEPS = 2
MAX_FRAME_COUNT = 3
# Another frame shows a hidden state if it divides the forecast error by this factor, and that
# error is at least this fraction of the motion. A smaller one is the regression's own.
MIN_FRAME_GAIN, MIN_HIDDEN_FRACTION = 2.0, 0.15
# A flexible flow map would fit in any coordinates. A low degree selects smooth ones.
MAX_FLOW_DEGREE, MAX_FLOW_FEATURES = 5, 126
# For one coordinate, and for more.
DECODER_CENTER_COUNTS = (60, 180)
# Relative to features of magnitude one. Weaker directions of the encoder's features are dropped.
RIDGE = 1e-9


def select_frame_count(codes: Tensor, is_validation: Tensor) -> int:
    """Return how many consecutive codes determine a later sample.

    Args:
        codes: (time, window, dimension) the codes of windows of samples.
        is_validation: (window,) the windows on which the errors are compared.
    """
    max_count = min(MAX_FRAME_COUNT, len(codes) - 1)
    targets, errors = codes[min(max_count + FORECAST_STEPS, len(codes)) - 1], []
    for count in range(1, max_count + 1):
        states = _stack_frames(codes[max_count - count : max_count])
        mean, matrix = compute_whitening(states)
        errors.append(fit_decoder((states - mean) @ matrix, targets, is_validation, 150)[2])
    motion = float((targets - codes[max_count - 1])[is_validation].norm(dim=1).mean())
    limit = max(MIN_FRAME_GAIN * min(errors), MIN_HIDDEN_FRACTION * motion)
    return 1 + next(k for k, error in enumerate(errors) if error <= limit)


def refine_encoder(encoder: BasisExpansion, points: Tensor, frame_count: int) -> BasisExpansion:
    """Minimize the error of decoded forecasts and of reconstructions.

    Args:
        encoder: The initial, unfolded coordinates.
        points: (time, window, component) windows whose first samples are in farthest-point order.
        frame_count: The number of consecutive codes that form a state.
    """
    points = points[: frame_count + FORECAST_STEPS]
    dictionary, codes = build_encoder_dictionary(points[0]), encoder(points)
    features = dictionary(points.flatten(0, 1))
    variances, vectors = torch.linalg.eigh(features.T @ features / len(features))
    # In whitened features, the problem is well conditioned.
    basis = vectors[:, variances > RIDGE] / (variances[variances > RIDGE] + RIDGE).sqrt()
    features = features @ basis
    weights = (features.T @ codes.flatten(0, 1) / len(features)).contiguous().requires_grad_()
    loss = _ForecastLoss(codes, points, frame_count)
    solver = torch.optim.LBFGS(
        [weights], max_iter=MAX_ITERATIONS, history_size=30, line_search_fn="strong_wolfe"
    )
    best = torch.inf, weights.detach().clone()

    def evaluate_loss() -> Tensor:
        nonlocal best
        value = loss((features @ weights).unflatten(0, codes.shape[:2]))
        (weights.grad,) = torch.autograd.grad(value, weights)
        if value < best[0]:
            best = float(value.detach()), weights.detach().clone()
        bar.update()
        return value.detach()

    with track_progress(None, "Training the encoder", MAX_ITERATIONS * 5 // 4) as bar:
        solver.step(evaluate_loss)
    return whiten_encoder(BasisExpansion(dictionary, basis @ best[1]), points[0])


class _ForecastLoss:
    """The log mean squared error of decoded codes. The Gaussians' centers move with the codes."""

    def __init__(self, codes: Tensor, points: Tensor, frame_count: int) -> None:
        self.frame_count, self.targets = frame_count, torch.cat([points[0], points[-1]])
        dimension = codes.shape[-1]
        self.decoder_centers = select_centers(codes[0], DECODER_CENTER_COUNTS[dimension > 1])
        size, capacity = frame_count * dimension, min(MAX_FLOW_FEATURES, codes.shape[1] // 8)
        degrees = (n for n in range(MAX_FLOW_DEGREE, 1, -1) if comb(size + n, n) <= capacity)
        self.monomials = Monomials(next(degrees, 1))

    def __call__(self, codes: Tensor) -> Tensor:
        mean, matrix = compute_whitening(codes[0])
        codes = (codes - mean) @ matrix
        states = _stack_frames(codes[: self.frame_count])
        mean, matrix = compute_whitening(states)
        matrix = matrix / 2  # Powers of states within two standard deviations stay below one.
        features = self.monomials((states - mean) @ matrix)
        flow_weights = _solve_ridge(features, codes[self.frame_count])
        forecasts = features @ flow_weights
        for _ in range(len(codes) - self.frame_count - 1):
            states = torch.cat([states[:, codes.shape[-1] :], forecasts], dim=1)
            forecasts = self.monomials((states - mean) @ matrix) @ flow_weights
        indices, spacing = self.decoder_centers
        dictionary = RBF(codes[0, indices], DECODER_WIDTH * spacing)
        features = dictionary(torch.cat([codes[0], forecasts]))
        # At their optimum, the loss has no derivative with respect to the decoder's weights.
        weights = _solve_ridge(features.detach(), self.targets)
        error: Tensor = (features @ weights - self.targets).square().sum() / len(features)
        return (error + RIDGE * weights.square().sum()).log()


def _stack_frames(codes: Tensor) -> Tensor:
    return codes.transpose(0, 1).flatten(1)


def _solve_ridge(features: Tensor, targets: Tensor) -> Tensor:
    gram = features.T @ features + RIDGE * len(features) * build_identity(len(features.T), features)
    return torch.cholesky_solve(features.T @ targets, torch.linalg.cholesky_ex(gram).L)
