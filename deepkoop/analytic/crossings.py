"""The time and the point at which each point's trajectory crosses a surface."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.optimize.elementwise import find_root

from deepkoop.analytic.arrays import find_finite_rows, mask_rows
from deepkoop.analytic.differentiable_maps import DifferentiableMap, Jet
from deepkoop.analytic.formulas import SymbolicMap
from deepkoop.analytic.sampling import is_within
from deepkoop.numerics.tensors import Array
from deepkoop.systems import System
from deepkoop.systems.integrator import BatchedDOP853, integrate_flow

# About a hundred time scales of the system, after which a trajectory is taken never to cross.
MAX_STEPS = 2_000
# A trajectory that grows or shrinks by this factor has diverged or converged, and only rounding
# error could make it cross.
MAX_SIZE_RATIO = 1e10
# In steps: how closely a crossing is located, and how far past its step it is sought, since
# integrating again may move one from the very end of the step to just beyond it.
ROOT_TOLERANCE, MAX_OVERSHOOT = 1e-14, 1e-6


class SectionCrossing(DifferentiableMap):
    """Maps (point, state) to (point, 1 + state): the time since the crossing, and its location."""

    system: System

    @abstractmethod
    def compute_times(self, points: Array) -> Array:
        """Return the (point,) time since the crossing, which is negative for a future one."""

    @abstractmethod
    def compute_normals(self, feet: Array) -> Array:
        """Return (point, state) normals at points of the surface."""

    def __call__(self, points: Array) -> Array:
        times = self.compute_times(points)
        values = np.column_stack([times, integrate_flow(self.system, points, -times)[0]])
        return mask_rows(values, find_finite_rows(values))

    @np.errstate(all="ignore")
    def compute_jet(self, points: Array) -> Jet:
        times = self.compute_times(points)
        feet, tangents = integrate_flow(self.system, points, -times, tangents=True)
        normals, field = self.compute_normals(feet)[:, None], self.system.field(feet)[..., None]
        time_gradients = normals @ tangents / (normals @ field)
        values = np.column_stack([times, feet])
        jacobians = np.concatenate([time_gradients, tangents - field @ time_gradients], axis=1)
        return mask_rows(values, find_finite_rows(values)), jacobians


@dataclass(frozen=True, eq=False)
class LevelSetCrossing(SectionCrossing):
    """The crossing of ``|g| = level``, whose time follows from ``|g|`` and its growth rate."""

    system: System
    function: DifferentiableMap
    growth: float
    level: float

    @np.errstate(all="ignore")
    def compute_times(self, points: Array) -> Array:
        return np.asarray(np.log(np.abs(self.function(points)[:, 0]) / self.level) / self.growth)

    def compute_normals(self, feet: Array) -> Array:
        values, jacobians = self.function.compute_jet(feet)
        return np.asarray((jacobians[:, 0] / values).real)


@dataclass(frozen=True, eq=False)
class SurfaceCrossing(SectionCrossing):
    """The crossing of ``surface = 0`` that is nearest in time.

    Attributes:
        size: The surface's typical distance from the origin.
        box: (state, 2) bounds within which trajectories are integrated.
        direction: If not zero, only crossings at which ``surface`` changes with this sign count.
    """

    system: System
    surface: SymbolicMap
    size: float
    box: Array | None = None
    direction: int = 0

    def compute_normals(self, feet: Array) -> Array:
        return self.surface.compute_jet(feet)[1][:, 0]

    @np.errstate(all="ignore")
    def compute_times(
        self, points: Array, *, skip_start: bool = False, steps: int = MAX_STEPS
    ) -> Array:
        """With ``skip_start``, the points lie on the surface, and that crossing does not count."""
        count, states = len(points), np.concatenate([points, points])
        signs, values = np.repeat([-1.0, 1.0], count), self.surface(states)[:, 0]
        if skip_start:
            values = signs * (self.compute_normals(states) * self.system.field(states)).sum(axis=1)
        solver = BatchedDOP853(self.system, states.copy(), signs * np.inf, steps=steps)
        solver.drop_trajectories(~is_within(states[solver.rows], self.box))
        # These times bracket each crossing. `states` and `values` are those at the first of them.
        before, after = np.zeros(2 * count), np.full(2 * count, np.inf)
        min_sizes = np.minimum(np.abs(states).max(axis=1), self.size) / MAX_SIZE_RATIO
        max_sizes = np.maximum(np.abs(states).max(axis=1), self.size) * MAX_SIZE_RATIO
        for has_moved in solver:
            rows, next_values = solver.rows, self.surface(solver.offsets)[:, 0]
            change = (next_values - values[rows]) * signs[rows]
            has_crossed = has_moved & (next_values * values[rows] <= 0) & (change != 0)
            has_crossed &= change * self.direction >= 0
            after[rows[has_crossed]] = solver.times[has_crossed]
            updated = rows[is_active := has_moved & ~has_crossed]
            states[updated], before[updated] = solver.offsets[is_active], solver.times[is_active]
            values[updated], sizes = next_values[is_active], np.abs(solver.offsets).max(axis=1)
            has_ended = (sizes < min_sizes[rows]) | (sizes > max_sizes[rows])
            has_ended |= self._is_stationary(solver, sizes) | ~is_within(solver.offsets, self.box)
            # The opposite direction of time may already have a nearer crossing.
            is_farther = np.abs(solver.times) > np.abs(after[(rows + count) % (2 * count)])
            solver.drop_trajectories(has_crossed | is_farther | (has_moved & has_ended))
        times = np.full(2 * count, np.inf)
        if (rows := np.flatnonzero(np.isfinite(after))).size:
            times[rows] = before[rows] + self._locate_roots(states[rows], (after - before)[rows])
        backward, forward = np.nan_to_num(times, nan=np.inf, posinf=np.inf).reshape(2, count)
        nearest = np.where(np.abs(backward) <= np.abs(forward), backward, forward)
        return np.where(np.isfinite(nearest), -nearest, np.nan)

    def _is_stationary(self, solver: BatchedDOP853, sizes: Array) -> Array:
        """Return which trajectories barely move, after at least one time scale of the Jacobian."""
        times = np.abs(solver.times)
        is_slow: Array = MAX_SIZE_RATIO * np.abs(solver.velocities).max(axis=1) * times < sizes
        if is_slow.any():
            rates = np.abs(self.system.jacobian(solver.offsets[is_slow])).max(axis=(1, 2))
            is_slow[is_slow] = rates * times[is_slow] > 1
        return is_slow

    def _locate_roots(self, states: Array, steps: Array) -> Array:
        """Return the time within one step from each state at which the surface is reached."""

        def evaluate_surface(fractions: Array, indices: Array) -> Array:
            rows = indices.astype(int)
            ends = integrate_flow(self.system, states[rows], fractions * steps[rows])[0]
            return self.surface(ends)[:, 0]

        rows, bracket = np.arange(len(states), dtype=float), (0.0, 1 + MAX_OVERSHOOT)
        tolerances = {"xatol": ROOT_TOLERANCE, "xrtol": ROOT_TOLERANCE}
        root = find_root(evaluate_surface, bracket, args=(rows,), tolerances=tolerances)
        # The sign changes across a pole too, where the surface's value is far from small.
        end_values = np.abs([evaluate_surface(0 * rows + end, rows) for end in (0, 1)]).max(axis=0)
        feet = integrate_flow(self.system, states, root.x * steps)[0]
        is_root = root.success & (np.abs(root.f_x) <= end_values / 2) & is_within(feet, self.box)
        return np.where(is_root, root.x * steps, np.nan)


@dataclass(frozen=True, eq=False)
class FlowFromPlane(DifferentiableMap):
    """Maps a time and the other states on the plane ``x[state] = level`` to the flow from there."""

    system: System
    state: int
    level: float

    def __call__(self, points: Array) -> Array:
        return self._integrate_points(points, tangents=False)[0]

    def compute_jet(self, points: Array) -> Jet:
        ends, tangents = self._integrate_points(points, tangents=True)
        in_plane = np.delete(tangents, self.state, axis=2)
        return ends, np.concatenate([self.system.field(ends)[..., None], in_plane], axis=2)

    def _integrate_points(self, points: Array, *, tangents: bool) -> Jet:
        starts = np.insert(points[:, 1:], self.state, self.level, axis=1)
        return integrate_flow(self.system, starts, points[:, 0], tangents=tangents)
