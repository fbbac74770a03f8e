"""Tests of whether the trajectories themselves show attraction to a set."""

from dataclasses import replace

import torch
from torch import Tensor

from deepkoop.basins.classifier import BasinClassifier
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.basins.limit_sets import LimitSet, build_fixed_point
from deepkoop.basins.tails import TrajectoryTails
from deepkoop.numerics.tensors import compute_rms


def find_attracting_steady_states(tails: TrajectoryTails, mask: Tensor) -> list[LimitSet]:
    """Return the clusters of the masked, stationary trajectories that the data show to attract.

    A cluster attracts if it is a single point up to noise, if its trajectories start
    ``min_z_score`` times further from it than they fluctuate around it, and if trajectories do not
    leave it again. These tests reject a continuum, a cloud and a slow passage, respectively.
    """
    dynamics, options, attractors = tails.dynamics, tails.dynamics.options, []
    for cluster in tails.cluster_steady_states(mask):
        is_member = mask & tails.is_on_sets(cluster)
        initial, final, fluctuation = (
            compute_rms(dynamics.compute_norms(states[is_member] - cluster.states))
            for states in (tails.initial_states, tails.final_states, tails.tails)
        )
        min_distance = max(
            options.min_z_score * fluctuation, options.merge_distance + tails.resolution
        )
        if final < tails.cluster_distance and initial > min_distance:
            is_near = _is_near_cluster(tails, cluster)
            has_visited = (is_near[:, 1:] & is_near[:, :-1]).any(dim=1)
            distances = dynamics.compute_norms(tails.final_states - cluster.states)
            has_left = has_visited & (distances > cluster.width + tails.cluster_distance)
            if has_left.sum() <= options.max_outlier_fraction * (has_left | is_member).sum():
                attractors.append(cluster)
    return attractors


def contradicts_model(tails: TrajectoryTails, cluster: LimitSet) -> bool:
    """Whether trajectories stay at a steady state, for half their duration, that forecasts miss.

    Forecasts reproduce a slow passage, but decide nothing if the model's error over the stay adds
    up to a standard deviation. A saddle of all folds is exempt, because trajectories on its
    stable manifold converge to it, and forecasts from noisy states do not.
    """
    dynamics, is_member = tails.dynamics, tails.is_stationary & tails.is_on_sets(cluster)
    fractions = _is_near_cluster(tails, cluster).double().mean(dim=1)
    stay_steps = fractions * torch.as_tensor(tails.data.lengths[tails.is_included])
    # A short trajectory can linger near a saddle for all of its duration.
    min_steps = dynamics.options.min_z_score * dynamics.time_scale
    if not (is_member := is_member & (fractions >= 0.5) & (stay_steps >= min_steps)).any():
        return False
    root = dynamics.find_fixed_points(cluster.states)
    if dynamics.compute_norms(root - cluster.states) < cluster.width + tails.noise_radius:
        members = [dynamics, *map(dynamics.replace_flow_map, dynamics.ensemble)]
        if all(_has_saddle(member, root) for member in members):
            return False
    if stay_steps[is_member].median() * dynamics.model.step_error > 1:
        return True
    forecasts, observed = tails.forecast_tails(is_member)
    errors = dynamics.compute_norms(forecasts - observed).median(dim=1).values
    return bool((errors < tails.cluster_distance).double().mean() < 0.5)


def is_reached(tails: TrajectoryTails, limit_set: LimitSet) -> bool:
    """Whether a trajectory ends on a set, up to fluctuation far below the approach to it."""
    distance = _compute_approach_distance(tails, limit_set.states)
    width = max(limit_set.width, distance / tails.dynamics.options.min_z_score**2)
    return bool(tails.is_on_sets(replace(limit_set, width=width)).any())


def is_approached(tails: TrajectoryTails, limit_sets: list[LimitSet]) -> bool:
    """Whether the trajectories start ``min_z_score`` times further from the sets than they end."""
    points = torch.cat([x.states for x in limit_sets])
    initial, final = (
        compute_rms(tails.dynamics.compute_distances(states, points))
        for states in (tails.initial_states, tails.tails)
    )
    return initial > tails.dynamics.options.min_z_score * final


def confirm_convergence(tails: TrajectoryTails, limit_sets: list[LimitSet]) -> Tensor:
    """Return which trajectories come as near to the limit sets as their forecasts do.

    The excess distance is fluctuation that the flow map omits. It must be ``min_z_score`` times
    smaller than the initial conditions' RMS distance from the sets, or than the sets' extent.
    """
    dynamics, options = tails.dynamics, tails.dynamics.options
    points = torch.cat([x.states for x in limit_sets])
    distance = _compute_approach_distance(tails, points)
    tolerance = distance / options.min_z_score + options.merge_distance
    # Without a predictive model, the noise estimate includes all the unexplained motion.
    tolerance += tails.noise_radius * dynamics.is_predictive
    mask = dynamics.compute_distances(tails.tails, points).median(dim=1).values > tolerance
    expected, observed = (
        dynamics.compute_distances(states, points).median(dim=1).values
        for states in tails.forecast_tails(mask)
    )
    return ~mask.masked_scatter(mask, observed > expected + tolerance)


def compute_transition_fraction(tails: TrajectoryTails, classifier: BasinClassifier) -> float:
    """Return the fraction of the trajectories that settle near two attractors in turn."""
    dynamics, states = tails.dynamics, tails.histories[:, tails.histories.shape[1] // 4 :]
    distances = dynamics.compute_distances(states, classifier.attractor_points)
    labels, is_near = torch.full(distances.shape, -1), distances < dynamics.max_capture_radius
    labels[is_near] = classifier.classify_states(states[is_near], dynamics)
    is_different = (labels >= 0) & (labels < labels.amax(dim=1, keepdim=True))
    return float(is_different.any(dim=1).double().mean())


def _has_saddle(dynamics: ScaledDynamics, guess: Tensor) -> bool:
    """Whether the flow map has a saddle near a (1, state) guess."""
    root = dynamics.find_fixed_points(guess)
    if not dynamics.compute_norms(root - guess) < dynamics.max_capture_radius:
        return False
    rates = build_fixed_point(dynamics, root).rates.real
    return bool(rates[0] > 0 > rates[-1])


def _compute_approach_distance(tails: TrajectoryTails, points: Tensor) -> float:
    """Return the initial conditions' RMS distance from ``points``, or their extent if larger."""
    extent = float(tails.dynamics.compute_norms(points.std(dim=0, correction=0)))
    return max(compute_rms(tails.dynamics.compute_distances(tails.initial_states, points)), extent)


def _is_near_cluster(tails: TrajectoryTails, cluster: LimitSet) -> Tensor:
    """Return which (trajectory, time) states of ``tails.histories`` lie on a cluster."""
    distances = tails.dynamics.compute_norms(tails.histories - cluster.states)
    return distances < cluster.width + tails.noise_radius
