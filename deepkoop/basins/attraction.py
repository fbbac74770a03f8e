"""Tests of which limit sets are attractors."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from deepkoop.basins import evidence, limit_sets
from deepkoop.basins.limit_sets import LimitSet
from deepkoop.basins.tails import MAX_STATE_COUNT, TrajectoryTails
from deepkoop.basins.uncertainty import estimate_uncertainty
from deepkoop.exceptions import ContinuumError, DeepKoopError
from deepkoop.numerics.sampling import subsample_by_grid_cell
from deepkoop.numerics.tensors import Array

CONTINUUM_MESSAGE = (
    "These data show a continuum of invariant sets, not isolated attractors: {}. The cause may be "
    "a conserved quantity, or damping too weak for the data to show. There are no basins to count. "
    "Use fit for such a system, or give longer trajectories if it does converge."
)


class VerifiedAttractor(NamedTuple):
    """A limit set that attracts, with the standard errors of its rates per step."""

    limit_set: LimitSet
    rate_errors: Array


def find_attractors(tails: TrajectoryTails, seed: int) -> tuple[list[VerifiedAttractor], int]:
    """Return the attractors, and the number of steps in which orbits reached them.

    They are the flow map's limit sets that measurably attract, if the trajectories converge as
    forecast, and the attracting steady states that contradict the flow map.
    """
    dynamics, options = tails.dynamics, tails.dynamics.options
    if not dynamics.is_predictive:
        steady = evidence.find_attracting_steady_states(tails, tails.is_stationary)
        if tails.is_on_sets(*steady).double().mean() > 0.5:
            return _verify_isolation(steady, tails), 0
    starts = subsample_by_grid_cell(tails.final_states, MAX_STATE_COUNT)
    candidates, unconverged_fraction, steps = limit_sets.find_limit_sets(dynamics, starts, seed)
    attractors, neutral_fraction = _verify_attraction(candidates, unconverged_fraction, tails)
    if steady := _find_unmodeled_steady_states(tails, [x.limit_set for x in attractors]):
        # A contradicted flow map is not extrapolated, so only the data can show convergence.
        attractors = [x for x in attractors if evidence.is_reached(tails, x.limit_set)]
        if (fraction := float(tails.is_on_sets(*steady).double().mean())) > 0.5:
            neutral_fraction = min(neutral_fraction, 1 - fraction)
        observed = _verify_isolation(steady, tails)
        if attractors:  # The flow map would take the steady states' basins to these.
            observed = [x._replace(limit_set=_widen_cluster(x.limit_set, tails)) for x in observed]
        attractors += observed
    if neutral_fraction <= options.max_outlier_fraction:
        return attractors, steps
    if not dynamics.is_predictive:
        raise DeepKoopError(
            "No attractor was found: the trajectories reach no isolated steady state, and no model "
            "predicts them. The cause may be process noise or an unmeasured state. Measure more of "
            "the state, sample it faster, or give longer trajectories. If it is process noise, "
            "give model=fit(data, stochastic=True)."
        )
    reason = f"{neutral_fraction:.0%} of the trajectories do not measurably converge to any one set"
    raise ContinuumError(CONTINUUM_MESSAGE.format(reason))


def _verify_attraction(
    candidates: list[tuple[LimitSet, float]], neutral_fraction: float, tails: TrajectoryTails
) -> tuple[list[VerifiedAttractor], float]:
    """Return the sets that measurably attract, and ``neutral_fraction`` plus the others' orbits."""
    dynamics, options = tails.dynamics, tails.dynamics.options
    attractors, torus_fractions, states = [], [], [x.states for x, _ in candidates]
    observed = tails.estimate_contraction(torch.cat(states)) if states else 0.0
    # The weakest attraction per step that the simulation resolves, and model error cannot cause.
    max_steps = sum(limit_sets.STAGE_DURATIONS) * dynamics.time_scale
    resolution = max(dynamics.model.step_error, 1 / max_steps)
    for limit_set, fraction in candidates:
        is_neutral = limit_set.decay_rate < min(
            resolution, options.min_contraction / max(tails.lag_steps, 1)
        )
        if is_neutral and limit_set.has_phase and len(candidates) > options.max_family_size:
            neutral_fraction += fraction  # One of a family of cycles, whatever its uncertainty.
            continue
        errors, displacement = estimate_uncertainty(limit_set, tails)
        if not len(limit_set.rates):  # The set is the whole state space.
            attractors.append(VerifiedAttractor(limit_set, errors))
            continue
        if limit_set.period and displacement == np.inf and (chaos := _find_chaos(limit_set, tails)):
            limit_set, errors, displacement = chaos, np.full(len(chaos.rates), np.nan), 0.0
        is_reached, is_other = evidence.is_reached(tails, limit_set), limit_set.kind == "other"
        # Chaos attracts only in volume. A noninvertible map may expand it, but never conserves it.
        rate = float(abs(limit_set.rates.real.sum()) if is_other else -limit_set.rates[0].real)
        min_rate = max(
            resolution, is_other * limit_sets.SETTLING_E_FOLDINGS / len(limit_set.states)
        )
        expected = rate * tails.lag_steps
        if not is_other and expected > options.min_contraction and observed > min(expected / 2, 1):
            min_rate = np.fmin(min_rate, options.min_z_score * errors[0])
        elif not is_reached:
            min_rate = np.fmax(min_rate, options.min_z_score * errors[0])
        if is_other and (np.abs(limit_set.rates) < min_rate).sum() > 1:
            torus_fractions.append(fraction)
        # A linear delay model has no isolated torus or chaos, whatever an angle's constraint adds.
        if rate < min_rate or (is_other and dynamics.is_linear and dynamics.embedding.delays):
            neutral_fraction += fraction
        elif displacement < dynamics.max_capture_radius or (is_reached and dynamics.is_predictive):
            attractors.append(VerifiedAttractor(limit_set, errors))
    is_family = len(torus_fractions) > options.max_family_size
    return attractors, max(neutral_fraction, is_family * sum(torus_fractions))


def _find_chaos(cycle: LimitSet, tails: TrajectoryTails) -> LimitSet | None:
    """Return the chaotic set that replaces a cycle in most ensemble members, if there is one.

    Periodic windows are dense in chaos, so a fitted flow map can lie in one by chance.
    """
    dynamics, chaotic = tails.dynamics, []
    for index, flow_map in enumerate(dynamics.ensemble):
        found = limit_sets.find_limit_sets(dynamics.replace_flow_map(flow_map), cycle.states[:1], 0)
        chaotic += [x for x, _ in found[0] if x.kind == "other" and x.rates[0].real > 0]
        if 2 * len(chaotic) > len(dynamics.ensemble):
            return chaotic[0]
        if 2 * (index + 1 - len(chaotic)) >= len(dynamics.ensemble):
            break
    return None


def _find_unmodeled_steady_states(
    tails: TrajectoryTails, modeled: list[LimitSet]
) -> list[LimitSet]:
    """Return the attracting steady states that are not near ``modeled`` and that forecasts miss."""
    dynamics, mask = tails.dynamics, tails.is_stationary.clone()
    for limit_set in modeled:
        distances = dynamics.compute_distances(tails.final_states, limit_set.states)
        mask &= distances > limit_set.width + tails.cluster_distance
    steady = evidence.find_attracting_steady_states(tails, mask)
    return [cluster for cluster in steady if evidence.contradicts_model(tails, cluster)]


def _widen_cluster(cluster: LimitSet, tails: TrajectoryTails) -> LimitSet:
    """Widen a steady state that no orbit of the flow map reaches, up to the nearest other data."""
    is_member, compute_norms = tails.is_on_sets(cluster), tails.dynamics.compute_norms
    members = compute_norms(tails.initial_states[is_member] - cluster.states)
    others = compute_norms(tails.histories[~is_member] - cluster.states)
    radius = float(torch.cat([members.max()[None], others.flatten()]).min())
    return replace(cluster, width=max(cluster.width, radius))


def _verify_isolation(steady: list[LimitSet], tails: TrajectoryTails) -> list[VerifiedAttractor]:
    """Return steady states as attractors, or raise a ``ContinuumError`` if they do not recur.

    The fraction of the trajectories that have a steady state of their own estimates the probability
    that the next one finds a new steady state (Good, 1953).
    """
    options = tails.dynamics.options
    count = sum(int(tails.is_on_sets(cluster).sum()) == 1 for cluster in steady)
    if count > max(options.max_family_size, options.max_outlier_fraction * len(tails.tails)):
        raise ContinuumError(CONTINUUM_MESSAGE.format("the steady states are scattered"))
    return [VerifiedAttractor(cluster, cluster.rates.real) for cluster in steady]
