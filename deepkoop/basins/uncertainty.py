"""The errors of an attractor's rates: the variance of the flow map, and its bias."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from deepkoop.basins import limit_sets
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.limit_sets import LimitSet
from deepkoop.basins.tails import TrajectoryTails
from deepkoop.estimation.discrepancy import FlowMapSamples
from deepkoop.numerics.newton import compute_jacobian
from deepkoop.numerics.tensors import Array

POSTERIOR_SAMPLE_COUNT = 16
# A 5-fold jackknife gives Student's t with 4 degrees of freedom. This is its standard deviation.
JACKKNIFE_TAIL_FACTOR = 2**0.5


def estimate_uncertainty(limit_set: LimitSet, tails: TrajectoryTails) -> tuple[Array, float]:
    """Return the rates' RMS errors per step, and the set's median displacement over the ensemble.

    A rate's error is the larger of its RMS deviations over the jackknife ensemble and over the
    posterior of an independent refit. The second includes the bias, and has no heavy tails.
    """
    dynamics = tails.dynamics
    is_fitted = bool(dynamics.ensemble) or dynamics.model.step_error > 0
    if limit_set.kind == "other" or not is_fitted:
        return np.full(len(limit_set.rates), np.nan), 0.0
    members = map(dynamics.replace_flow_map, dynamics.ensemble)
    replicates = [limit_sets.continue_limit_set(member, limit_set) for member in members]
    displacements = [
        float(dynamics.compute_distances(x.states, limit_set.states).median()) if x else np.inf
        for x in replicates
    ]
    errors, refits = _compute_rate_deviations(limit_set, replicates), []
    if tails.discrepancy:
        samples = tails.discrepancy.sample_flow_maps(limit_set.states, POSTERIOR_SAMPLE_COUNT)
        refits = _continue_to_samples(limit_set, samples, dynamics)
    refit_errors = _compute_rate_deviations(limit_set, refits)
    refit_errors = np.where(np.isnan(refit_errors), JACKKNIFE_TAIL_FACTOR * errors, refit_errors)
    return np.fmax(errors, refit_errors), float(np.median(displacements or [0.0]))


def _compute_rate_deviations(limit_set: LimitSet, replicates: Sequence[LimitSet | None]) -> Array:
    """Return the RMS deviation of each rate over the replicates that have it; NaN without any."""
    rates = [x.rates for x in replicates if x and len(x.rates) == len(limit_set.rates)]
    if not rates:
        return np.full(len(limit_set.rates), np.nan)
    # With a concave cost, an undetermined rate does not displace the others from their partners.
    distances = np.abs(limit_set.rates[:, None] - np.array(rates)[:, None])
    paired = [matrix[linear_sum_assignment(np.sqrt(matrix))] for matrix in distances]
    deviations: Array = np.sqrt(np.mean(np.square(paired), axis=0))
    return deviations


def _continue_to_samples(
    limit_set: LimitSet, samples: FlowMapSamples, dynamics: ScaledDynamics
) -> list[LimitSet | None]:
    """Continue a point or a cycle to all the samples in one batch; None where it vanishes."""
    count, constrain = len(samples.weights), dynamics.embedding.constrain_flow_map
    members = [dynamics.replace_flow_map(constrain(samples.select_sample(i))) for i in range(count)]
    states = limit_set.states[:1].expand(count, 1, -1)
    if limit_set.period is not None:
        orbits = limit_sets.simulate_near_cycle(constrain(samples), states, limit_set)[:, 0]
        return list(map(limit_sets.find_cycle, members, orbits))
    # One Newton step suffices, since the samples' fixed points are near the model's.
    scale = dynamics.scale
    jacobian = compute_jacobian(dynamics.flow_map, states[0], scale)[0] * scale / scale[:, None]
    inverse = np.linalg.pinv(np.eye(len(scale)) - jacobian.nan_to_num().numpy())
    steps = (constrain(samples)(states) - states) / scale @ torch.as_tensor(inverse.T)
    return list(map(limit_sets.build_fixed_point, members, states + steps * scale))
