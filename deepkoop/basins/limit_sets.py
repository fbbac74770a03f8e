"""The omega-limit sets of a flow map: fixed points, periodic orbits and other sets."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor

from deepkoop.basins import stability
from deepkoop.basins.dynamics import ScaledDynamics
from deepkoop.models.expansion import compute_rollout, simulate_steps
from deepkoop.numerics.sampling import select_farthest_points
from deepkoop.numerics.tensors import Array, RowFunction, draw_normal

# Orbits are simulated in stages of this many time scales, until all are classified.
STAGE_DURATIONS = (16, 16, 32, 64, 128, 256, 512, 1024)
# After the first stage, the orbits have clustered enough for this many to represent all.
MAX_ORBITS = 48
# The final steps of a stage that are used to classify an orbit.
MAX_TAIL_STEPS = 6_000
CYCLE_POINT_COUNT = 400
# A shorter integer period is that of a map's periodic orbit, which is a finite set of points.
MIN_CONTINUOUS_PERIOD = 8
# The e-foldings in which a small perturbation decays.
SETTLING_E_FOLDINGS = 5


@dataclass(frozen=True)
class LimitSet:
    """A set to which orbits converge, in the model's states.

    Attributes:
        kind: "point", "cycle" or "other".
        states: (point, state).
        rates: The stability exponents per step, slowest first.
        width: The maximum distance from a state on the set to the nearest of ``states``.
        period: A cycle's period, in steps.
    """

    kind: str
    states: Tensor
    rates: Array
    width: float
    period: float | None = None

    @property
    def decay_rate(self) -> float:
        """The slowest attraction per step; infinite for a set with no transverse direction."""
        return -float(self.rates.real.max(initial=-np.inf))

    @property
    def has_phase(self) -> bool:
        """Whether it is a continuous cycle, whose direction of motion has no entry in ``rates``."""
        return self.period is not None and len(self.states) == CYCLE_POINT_COUNT

    @property
    def is_modeled(self) -> bool:
        """Whether the flow map has this set. One that only the data show has NaN rates."""
        return not np.isnan(self.rates).any()


def find_limit_sets(
    dynamics: ScaledDynamics, starts: Tensor, seed: int
) -> tuple[list[tuple[LimitSet, float]], float, int]:
    """Simulate (point, state) initial conditions until each has escaped or reached a limit set.

    Returns:
        Each limit set with the fraction of the orbits that reached it, the fraction that neither
        escaped nor converged, and the number of steps simulated.
    """
    # The jitter moves an initial condition off a saddle's stable manifold.
    flow_map, jitter = dynamics.flow_map, dynamics.options.stationary_tolerance
    states = starts + jitter * dynamics.scale * draw_normal(*starts.shape, seed=seed)
    weights = torch.full((len(starts),), 1 / len(starts), dtype=torch.float64)
    limit_sets: list[LimitSet] = []
    fractions, total_steps = [], 0
    for stage, duration in enumerate(STAGE_DURATIONS):
        steps, is_final = duration * dynamics.time_scale, stage == len(STAGE_DURATIONS) - 1
        tail_steps = min(steps, MAX_TAIL_STEPS) if stage else 0
        states = simulate_steps(flow_map, states, steps - tail_steps)
        tails, total_steps = compute_rollout(flow_map, states, tail_steps), total_steps + steps
        is_bounded = dynamics.is_within_bounds(tails).all(dim=1)
        tails, weights = _subsample_orbits(dynamics, tails[is_bounded], weights[is_bounded])
        pending = []
        for orbit, tail in enumerate(tails):
            index = _find_containing_set(dynamics, tail, limit_sets)
            if index is None and (limit_set := classify_limit_set(dynamics, tail, is_final)):
                index = _find_containing_set(dynamics, limit_set.states, limit_sets)
                if index is None:
                    index = len(limit_sets)
                    limit_sets.append(limit_set)
                    fractions.append(0.0)
            if index is None:
                pending.append(orbit)
            else:
                fractions[index] += float(weights[orbit])
        states, weights = tails[pending, -1], weights[pending]
        if not pending:
            break
    return list(zip(limit_sets, fractions, strict=True)), float(weights.sum()), total_steps


def classify_limit_set(dynamics: ScaledDynamics, tail: Tensor, is_final: bool) -> LimitSet | None:
    """Return the limit set that a (time, state) tail lies on, or None for a transient.

    Only time distinguishes chaos from a long transient, so "other" sets need ``is_final``.
    """
    tolerance, compute_norms = dynamics.options.merge_distance, dynamics.compute_norms
    if dynamics.compute_speeds(tail[-1]) < tolerance:
        point = dynamics.find_fixed_points(tail[-1:])
        if compute_norms(tail[len(tail) // 2 :] - point).max() < tolerance:
            limit_set = build_fixed_point(dynamics, point)
            return limit_set if limit_set.rates[0].real < 0 else None
    orbit = tail[len(tail) // 4 :]
    if compute_norms(orbit - orbit[-1]).max() < tolerance:
        return None
    cycle, max_growth = find_cycle(dynamics, orbit), stability.TRIVIAL_MULTIPLIER_TOLERANCE
    # A chaotic orbit can follow an unstable cycle for a few periods.
    if cycle and cycle.period and -cycle.decay_rate * cycle.period > max_growth:
        cycle = None
    if cycle or not is_final:
        return cycle
    distances = dynamics.compute_distances(orbit[len(orbit) // 2 :], orbit[: len(orbit) // 2])
    if distances.median() > float(compute_norms(orbit.std(dim=0))) / 2:  # It is not recurrent.
        return None
    width = max(tolerance, 2 * float(distances.quantile(0.9)))
    rates = stability.compute_lyapunov_exponents(dynamics.compute_jacobians(orbit))
    return LimitSet("other", orbit.clone(), rates, width)


def continue_limit_set(dynamics: ScaledDynamics, limit_set: LimitSet) -> LimitSet | None:
    """Continue a point or cycle of a nearby flow map to ``dynamics``; None if it vanishes."""
    if limit_set.period is None:
        point = dynamics.find_fixed_points(limit_set.states[:1])
        return build_fixed_point(dynamics, point) if point.isfinite().all() else None
    orbit = simulate_near_cycle(dynamics.flow_map, limit_set.states[:1], limit_set)[0]
    return find_cycle(dynamics, orbit)


def simulate_near_cycle(flow_map: RowFunction, states: Tensor, cycle: LimitSet) -> Tensor:
    """Return (..., time, state) orbits of three periods, after a perturbation has decayed."""
    cycle_steps = int(cycle.period or 0) + 6
    steps = min(SETTLING_E_FOLDINGS / max(cycle.decay_rate, 1e-12), 8 * cycle_steps)
    return compute_rollout(flow_map, simulate_steps(flow_map, states, int(steps)), 3 * cycle_steps)


def build_fixed_point(dynamics: ScaledDynamics, point: Tensor) -> LimitSet:
    """Return a (1, state) fixed point with the logarithms of its Jacobian's eigenvalues."""
    multipliers = np.linalg.eigvals(dynamics.compute_jacobians(point)[0])
    rates = stability.compute_log_multipliers(multipliers)
    return LimitSet("point", point, rates, dynamics.options.merge_distance)


def find_cycle(dynamics: ScaledDynamics, orbit: Tensor) -> LimitSet | None:
    """Return the cycle that a (time, state) orbit lies on, if it is periodic."""
    if not orbit.isfinite().all():
        return None
    standardized, options = (orbit / dynamics.scale).numpy(force=True), dynamics.options
    if not (period := stability.find_period(standardized, options.period_tolerance)):
        return None
    segment, width = orbit[-int(period) - 6 :], options.merge_distance
    rates = stability.compute_floquet_exponents(dynamics.compute_jacobians(segment), period)
    if period.is_integer() and period < MIN_CONTINUOUS_PERIOD:
        return LimitSet("cycle", segment[: int(period)].clone(), rates, width, period)
    dimension, direction_count = dynamics.compute_tangent_bases(segment[:1]).shape[1:]
    is_circle = dimension > direction_count == 1
    if is_circle and abs(rates[0] * period) < stability.TRIVIAL_MULTIPLIER_TOLERANCE:
        rates = rates[:0]  # The cycle is the whole state space, so it has only the trivial rate.
    spline = make_interp_spline(np.arange(len(segment)), segment.numpy(force=True), k=5)
    states = torch.as_tensor(spline(2 + np.linspace(0, period, CYCLE_POINT_COUNT, endpoint=False)))
    width = max(width, float(dynamics.compute_norms(states.diff(dim=0)).max()))
    return LimitSet("cycle", states, rates, width, period)


def _find_containing_set(
    dynamics: ScaledDynamics, tail: Tensor, limit_sets: list[LimitSet]
) -> int | None:
    """Return the index of the limit set on which most of a tail's second half lies."""
    states = tail[len(tail) // 2 :: 1 + len(tail) // 200]
    for index, limit_set in enumerate(limit_sets):
        if dynamics.compute_distances(states, limit_set.states).median() < limit_set.width:
            return index
    return None


def _subsample_orbits(
    dynamics: ScaledDynamics, tails: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Keep the most distant orbits, each with the weight of those that end nearest to it."""
    if len(tails) <= MAX_ORBITS:
        return tails, weights
    final_states = tails[:, -1] / dynamics.scale
    indices = select_farthest_points(final_states, MAX_ORBITS)
    nearest = torch.cdist(final_states, final_states[indices]).argmin(dim=1)
    return tails[indices], torch.bincount(nearest, weights, minlength=len(indices))
