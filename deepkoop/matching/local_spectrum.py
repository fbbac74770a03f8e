"""The slowest eigenvalues at a fixed point, from a local model of all the channels.

A global model of a few principal components truncates a field or a network, so its Jacobian only
approximates theirs. Near the point, a quadratic model of clean data needs no such truncation.
"""

import numpy as np
import torch
from torch import Tensor

from deepkoop.basins.result import Basins
from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.trajectories import Trajectories
from deepkoop.estimation.dictionary_search import MIN_PAIRS_PER_FEATURE
from deepkoop.matching.invariants import is_harmonic
from deepkoop.matching.options import MatchOptions
from deepkoop.matching.rates import AttractorSpectrum, Spectra
from deepkoop.models.embedding import LatentEmbedding
from deepkoop.models.model import KoopmanModel
from deepkoop.numerics.least_squares import factorize_least_squares
from deepkoop.numerics.tensors import as_tensor, build_identity

# Each fit takes this fraction of a basin's moving samples, the slowest, and has quadratic terms in
# this many directions. Their differences are the errors.
FITS = ((0.3, 12), (0.45, 12), (0.3, 6))
MAX_PAIRS, MIN_PAIRS, MAX_RATE_COUNT, MAX_RELATIVE_ERROR = 3_000, 50, 4, 0.03
# In standard deviations. Single precision resolves neither shorter steps nor weaker directions.
MIN_STEP, MIN_AMPLITUDE = 1e-4, 1e-5
MIN_SINGULAR_VALUE_RATIO = 1e-4
CENTER_ITERATIONS = 3
# A network's decay rates cluster. Of two similar ones, the lower frequency counts as slower.
FREQUENCY_WEIGHT = 0.05


def is_truncated(model: object) -> bool:
    """Whether a model has principal components of single, noise-free samples as its state."""
    if not isinstance(model, KoopmanModel) or model.noise is not None or model.delays:
        return False
    return isinstance(model.embedding, LatentEmbedding) and model.embedding.is_linear


def compute_local_spectra(data: Trajectories, basins: Basins, options: MatchOptions) -> Spectra:
    """Return the slowest eigenvalues on which several fits agree; nothing unless all are points."""
    if any(attractor.kind != "point" for attractor in basins.attractors):
        return []
    buffer, spectra = SampleBuffer.from_trajectories(data), []
    values, labels = buffer.values / buffer.scale, torch.as_tensor(basins.labels)
    steps = values.diff(dim=0).square().mean(dim=1).sqrt()
    is_moving = (buffer.future_counts[:-1] > 0) & (steps > MIN_STEP)
    for label, attractor in enumerate(basins.attractors):
        center = as_tensor(attractor.points).flatten() / buffer.scale
        indices = (is_moving & (labels[buffer.trajectory_indices[:-1]] == label)).nonzero()[:, 0]
        indices, estimates = indices[(values[indices] - center).norm(dim=1).argsort()], []
        for fraction, quadratic_count in FITS:
            near = indices[: int(fraction * len(indices))]
            near = near[:: 1 + len(near) // MAX_PAIRS]
            if len(near) < MIN_PAIRS:
                return []
            multipliers = _fit_multipliers(values[near], values[near + 1], center, quadratic_count)
            estimates.append(multipliers.log() / data.dt)
        rates, errors = _select_resolved_rates(estimates, options)
        states = attractor.limit_set.states
        spectra.append(AttractorSpectrum("point", states, rates, errors, is_partial=True))
    return spectra


def _fit_multipliers(states: Tensor, next_states: Tensor, center: Tensor, count: int) -> Tensor:
    """Return the Jacobian's eigenvalues at the fixed point of a weighted quadratic regression."""
    capacity = len(states) // MIN_PAIRS_PER_FEATURE
    for _ in range(CENTER_ITERATIONS):
        radii = (states - center).norm(dim=1, keepdim=True)
        weights = 1 / (radii + radii.quantile(0.2))
        mean = (weights**2 * states).sum(dim=0) / weights.square().sum()
        _, values, directions = torch.linalg.svd((states - mean) * weights, full_matrices=False)
        floor = max(MIN_SINGULAR_VALUE_RATIO * values[0], MIN_AMPLITUDE * weights.norm())
        basis = directions[: min(max(1, int((values > floor).sum())), capacity // 2)].T
        inputs, targets, rank = (
            (states - center) @ basis,
            (next_states - center) @ basis,
            len(basis.T),
        )
        rows, columns = np.triu_indices(min(count, rank, int(capacity**0.5) - 1))
        features = torch.cat([weights**0, inputs, inputs[:, rows] * inputs[:, columns]], dim=1)
        solution = factorize_least_squares(features * weights).solve_weights(targets * weights)
        jacobian = solution[1 : 1 + rank].T
        step = torch.linalg.solve_ex(build_identity(rank, jacobian) - jacobian, solution[0]).result
        center = mean + basis @ (basis.T @ (center - mean) + step.nan_to_num(0.0, 0.0, 0.0))
    multipliers: Tensor = torch.linalg.eigvals(jacobian)
    return multipliers


def _select_resolved_rates(estimates: list[Tensor], options: MatchOptions) -> tuple[Tensor, Tensor]:
    """Return the first estimate's slowest rates and errors, up to the first that is unresolved."""
    rates, *others = estimates
    errors = torch.stack([(rates[:, None] - x).abs().amin(dim=1) for x in others]).amax(dim=0)
    decay = 2 * errors + FREQUENCY_WEIGHT * rates.imag.abs() - rates.real
    order = np.lexsort([-rates.imag.numpy(), decay.round(decimals=9).numpy()])
    rates, errors = rates[order], errors[order]
    is_resolved = (errors <= MAX_RELATIVE_ERROR * rates.abs()) & (rates.real < 0)
    kept: list[int] = []
    for index in range(int(is_resolved.cumprod(dim=0).sum())):
        rate, error = complex(rates[index]), float(errors[index])
        is_conjugate = rate.imag < 0 and index - 1 in kept
        is_new = rate.imag >= 0 and len(kept) < MAX_RATE_COUNT
        if is_conjugate or (is_new and not is_harmonic(rate, error, rates[kept].tolist(), options)):
            kept.append(index)
    return rates[kept], errors[kept]
