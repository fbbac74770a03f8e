"""Making a flow map's rollouts stay bounded, over far more steps than validation can score.

Data on a manifold leave the flow map undetermined across it, where it is often unstable. Noise
injection makes those directions contract: a perturbed state is fitted to the unperturbed successor.
"""

from dataclasses import replace

import torch

from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.data.support import DataSupport
from deepkoop.estimation.candidates import Candidate, fit_candidate
from deepkoop.estimation.cross_validation import ValidationWindows, compute_score
from deepkoop.estimation.options import SearchOptions
from deepkoop.models.expansion import simulate_steps
from deepkoop.models.model import DIVERGENCE_MARGIN
from deepkoop.numerics.tensors import draw_normal

# Rollouts are tested from this many training states, for this many rounds of the data's time scale.
ROLLOUT_COUNT, ROUND_COUNT = 32, 40
MIN_ROUND_STEPS, MAX_ROUND_STEPS = 25, 75
# The standard deviations of the injected noise, as fractions of the states'.
NOISE_LEVELS = (0.0005, 0.003, 0.02, 0.1)
# In its last quarter, a bounded trajectory exceeds the earlier bounds by at most this fraction of
# the distance that it moves, and by at most this fraction of their range.
MAX_OUTWARD_FRACTION, MAX_GROWTH = 0.25, 0.1


def are_data_bounded(buffer: SampleBuffer) -> bool:
    """Whether the trajectories have stopped leaving the bounds that they visited before."""
    late_counts = buffer.past_counts - 3 * (buffer.past_counts + buffer.future_counts) // 4
    indices = (late_counts > 0).nonzero()[:, 0]
    late, (low, high) = buffer.values[indices], buffer.values[late_counts <= 0].aminmax(dim=0)
    ranges = torch.maximum(high - low, buffer.scale)
    distance = ((late - buffer.values[indices - late_counts[indices]]) / ranges).abs().max()
    growth = (torch.maximum(low - late, late - high) / ranges).max()
    return bool(growth <= (MAX_OUTWARD_FRACTION * distance).clamp(max=MAX_GROWTH))


def stabilize_candidate(
    candidate: Candidate,
    folds: TrajectoryKFold,
    windows: ValidationWindows,
    ridge: float | None,
    options: SearchOptions,
) -> Candidate:
    """Refit a diverging flow map with the least injected noise that bounds it, if any does."""
    steps = min(max(folds.time_scale, MIN_ROUND_STEPS), MAX_ROUND_STEPS)
    if _has_bounded_rollouts(candidate, steps):
        return candidate
    pairs, persistence = candidate.pairs, float(compute_score(windows.evaluate_persistence()))
    score = float(compute_score(candidate.compute_squared_errors(windows)))
    max_score = max(options.max_correction_cost * score, options.min_unexplained * persistence)
    noise = draw_normal(*pairs.states.shape, seed=folds.seed).to(pairs.scale) * pairs.scale
    for level in NOISE_LEVELS:
        perturbed = replace(pairs, states=pairs.states + level * noise)
        refitted = fit_candidate(candidate.flow_map.dictionary, perturbed, windows, ridge)
        if refitted.score > max_score:
            break
        if _has_bounded_rollouts(refitted := replace(refitted, pairs=pairs), steps):
            return refitted
    return candidate


def _has_bounded_rollouts(candidate: Candidate, round_steps: int) -> bool:
    support = DataSupport(candidate.pairs.states)
    states = support.points[torch.linspace(0, len(support.points) - 1, ROLLOUT_COUNT).long()]
    # On the manifold itself, a slow instability would take too long to grow from the fit's error.
    states = states + NOISE_LEVELS[1] * support.scale * draw_normal(*states.shape).to(states)
    for _ in range(ROUND_COUNT):
        states = simulate_steps(candidate.flow_map, states, round_steps)
        if not support.is_within_bounds(states, DIVERGENCE_MARGIN).all():
            return False
    return True
