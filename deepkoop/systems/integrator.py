"""Batched integration in which each trajectory has its own time and step size.

``simulate`` shares one step size among its trajectories, and raises if any of them fails. Here a
trajectory that ends or diverges does not affect the others, and a failure gives NaN.
"""

from collections.abc import Iterator

import numpy as np
from scipy.integrate import DOP853

from deepkoop.numerics.tensors import Array
from deepkoop.systems.system import System

# The relative error per step: the smallest for which the error estimate is still reliable.
TOLERANCE = 1e-13
# The error scale of a state that crosses zero, as a fraction of the largest state.
MIN_RELATIVE_SCALE = 1e-3
MAX_STEPS = 20_000
# A shorter step, relative to the elapsed time, indicates a singularity or the domain's boundary.
MIN_RELATIVE_STEP = 1e-11
MIN_STEP_FACTOR, MAX_STEP_FACTOR = 0.2, 4.0


class BatchedDOP853:
    """The Dormand-Prince method of order 8. Iterating yields a mask of the accepted steps.

    A trajectory is dropped when it reaches its end time or fails, or by ``drop_trajectories``.

    Args:
        system: The equations.
        starts: Initial conditions of shape (trajectory, state).
        ends: End times of shape (trajectory,); negative to integrate backward, and may be infinite.
        origin: A point of shape (state,) near which trajectories keep their relative accuracy.
        tangents: Whether to also integrate the Jacobian with respect to the initial condition.
        steps: The maximum number of attempted steps.

    Attributes:
        rows: The indices in ``starts`` of the remaining trajectories.
        times: Their current times.
    """

    def __init__(
        self,
        system: System,
        starts: Array,
        ends: Array,
        *,
        origin: Array | None = None,
        tangents: bool = False,
        steps: int = MAX_STEPS,
    ) -> None:
        count, dimension = starts.shape
        self._system, self._max_steps = system, steps
        self._origin = np.zeros(dimension) if origin is None else origin
        # (vector, state, trajectory): the offset from the origin, then one tangent per state.
        self._states = np.empty((1 + tangents * dimension, dimension, count))
        self._states[0] = (starts - self._origin).T
        self._states[1:] = np.eye(dimension)[: tangents * dimension, :, None]
        self.rows, self.times, self._ends = np.arange(count), np.zeros(count), ends
        with np.errstate(all="ignore"):
            self._derivatives = self._compute_derivatives(self._states)
            scale = np.abs(self._states[0]).max(axis=0) / np.abs(self._derivatives[0]).max(axis=0)
        self._steps = np.copysign(np.where((scale > 0) & (scale < np.inf), scale / 50, 1e-3), ends)
        is_finite = np.isfinite(self._derivatives + self._states).all(axis=(0, 1))
        self.drop_trajectories(~is_finite | np.isnan(ends))

    @property
    def offsets(self) -> Array:
        """The (trajectory, state) offsets from the origin."""
        return self._states.T[..., 0]

    @property
    def velocities(self) -> Array:
        """The (trajectory, state) time derivatives."""
        return self._derivatives.T[..., 0]

    @property
    def tangents(self) -> Array:
        """The (trajectory, state, initial state) Jacobians; empty unless they are integrated."""
        return self._states[1:].T

    def drop_trajectories(self, mask: Array) -> None:
        """Stop integrating the trajectories for which ``mask`` is true."""
        if mask.any():
            self.rows, self.times = self.rows[~mask], self.times[~mask]
            self._ends, self._steps = self._ends[~mask], self._steps[~mask]
            self._states = self._states[..., ~mask]
            self._derivatives = self._derivatives[..., ~mask]

    def __iter__(self) -> Iterator[Array]:
        for _ in range(self._max_steps):
            if not len(self.rows):
                return
            yield self._attempt_step()
            is_stalled = ~(np.abs(self._steps) > MIN_RELATIVE_STEP * np.abs(self.times))
            self.drop_trajectories((self.times == self._ends) | is_stalled | np.isinf(self._steps))

    def _compute_derivatives(self, states: Array) -> Array:
        """Evaluate the vector field and the variational equations."""
        points, derivatives = states[0].T + self._origin, np.empty(states.shape)
        derivatives[0] = self._system.field(points).T
        if len(states) > 1:
            derivatives[1:] = np.einsum("rik,jkr->jir", self._system.jacobian(points), states[1:])
        return derivatives

    @np.errstate(all="ignore")
    def _attempt_step(self) -> Array:
        """Attempt one step per trajectory, adapt the step sizes, and return the acceptance mask."""
        is_last = np.abs(self._ends - self.times) <= np.abs(self._steps)
        steps, shape = np.where(is_last, self._ends - self.times, self._steps), self._states.shape
        stages = np.empty((DOP853.n_stages + 1, *shape))
        stages[0], flat_stages = self._derivatives, stages.reshape(len(stages), -1)
        for stage, weights in enumerate([*DOP853.A[1:], DOP853.B], start=1):
            states = self._states + steps * (weights[:stage] @ flat_stages[:stage]).reshape(shape)
            stages[stage] = self._compute_derivatives(states)
        scale, floor = np.maximum(np.abs(self._states), np.abs(states)), np.finfo(float).tiny
        scale += MIN_RELATIVE_SCALE * scale.max(axis=1, keepdims=True) + floor / TOLERANCE
        scale[0] += 10 * MIN_RELATIVE_SCALE * np.abs(self._origin)[:, None]  # The field's rounding.
        error5, error3 = (
            np.square(steps * (weights @ flat_stages).reshape(shape) / scale).max(axis=(0, 1))
            for weights in (DOP853.E5, DOP853.E3)
        )
        error = np.where(error5 == 0, 0, error5 / np.sqrt(error5 + 0.01 * error3)) / TOLERANCE
        is_accepted: Array = error <= 1
        self._states = np.where(is_accepted, states, self._states)
        self._derivatives = np.where(is_accepted, stages[-1], self._derivatives)
        next_times = np.where(is_last, self._ends, self.times + steps)
        self.times = np.where(is_accepted, next_times, self.times)
        factors = np.fmin(np.fmax(0.85 * error**-0.125, MIN_STEP_FACTOR), MAX_STEP_FACTOR)
        self._steps = steps * factors
        return is_accepted


def integrate_flow(
    system: System, starts: Array, times: Array | float, *, tangents: bool = False
) -> tuple[Array, Array]:
    """Return the flow of each initial condition at its time, and its Jacobian; NaN on failure."""
    ends = np.broadcast_to(np.where(np.isfinite(times), times, np.nan), len(starts))
    solver = BatchedDOP853(system, starts, ends, tangents=tangents)
    points = np.full(starts.shape, np.nan)
    jacobians = np.full((*starts.shape, tangents * starts.shape[1]), np.nan)
    for _ in solver:
        rows = solver.rows[is_finished := solver.times == ends[solver.rows]]
        points[rows], jacobians[rows] = solver.offsets[is_finished], solver.tangents[is_finished]
    return points, jacobians
