"""Simulating trajectories from many initial conditions at once."""

from itertools import pairwise
from typing import Any

import numpy as np
from scipy.integrate import DOP853

from deepkoop.data.controls import arrange_controls
from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import ArgumentError, DataError, SimulationError, format_list
from deepkoop.numerics.tensors import Array, Points, as_points, as_real_array, check_result_size
from deepkoop.systems.stochastic import StochasticIntegrator
from deepkoop.systems.system import Conjugate, System
from deepkoop.validation import check_integer, check_positive

# Per step and per trajectory, so that the accumulated error stays below 1e-9.
STEP_TOLERANCE = 1e-12
# The solver controls the mean error of a batch, so the tolerance is divided by the square root of
# the batch size. This size gives the minimum tolerance that the solver accepts.
MAX_BATCH_SIZE = 1_500
# Solver steps between two samples, beyond which the system is too stiff or diverges.
MAX_SUBSTEPS = 20_000


def simulate(
    system: System | Conjugate,
    starts: Points,
    *,
    dt: float,
    steps: int,
    noise: Points = 0.0,
    seed: int = 0,
    controls: Any = None,
) -> Trajectories:
    """Integrate one trajectory from each initial condition, with SciPy's adaptive DOP853 solver.

    A system with diffusion is integrated with a scheme of weak order 2, whose substeps keep the
    errors of rates and variances at about 0.3%.

    Args:
        system: The equations.
        starts: Initial conditions of shape (trajectory, state).
        dt: The sampling interval.
        steps: The number of samples after the initial condition.
        noise: The standard deviation of Gaussian measurement noise: a scalar, or one per state.
        seed: The seed of the measurement noise and of the process noise.
        controls: The values of the system's controls, as in ``Trajectories``: (trajectory, steps +
            1, control), each row held until the next sample, or (trajectory, control) constants.

    Returns:
        Trajectories of ``steps + 1`` samples each.

    Raises:
        ArgumentError: If ``dt``, ``steps``, ``noise`` or ``seed`` is invalid, or ``controls`` is
            missing.
        DataError: If ``starts`` is empty, or it or ``controls`` has the wrong shape.
        SimulationError: If a trajectory cannot be integrated, or the result would be too large.

    Example:
        >>> import deepkoop as dk
        >>> data = dk.simulate(dk.System({"x": "-x"}), [[1.0]], dt=0.5, steps=2)
        >>> data.runs[0].round(3).tolist()
        [[1.0], [0.607], [0.368]]
    """
    if not hasattr(system, "field"):
        raise ArgumentError(f"`system` must be a dk.System instance; got {system!r}.")
    dt, steps = check_positive("dt", dt), check_integer("steps", steps)
    dimension = len(system.names)
    points = as_points(starts, dimension, "starts").detach().numpy().reshape(-1, dimension)
    if not len(points):
        raise DataError("`starts` must hold at least one initial condition; got none.")
    _check_value_count(points.size * (steps + 1))
    noise_std = as_real_array(noise, "`noise`")
    if noise_std.shape not in ((), (dimension,)) or not (noise_std >= 0).all():
        raise ArgumentError(f"`noise` must be non-negative, scalar or per state; got {noise_std}.")
    original = system.system if isinstance(system, Conjugate) else system
    points = system.inverse(points) if isinstance(system, Conjugate) else points
    inputs = _check_controls(controls, system.control_names, len(points), steps + 1)
    derivatives = original.field(np.concatenate([points, inputs[:, 0]], axis=1))
    if indices := np.flatnonzero(~np.isfinite(derivatives + points).all(1)).tolist():
        raise SimulationError(
            f"The derivative is NaN or infinite at initial condition {format_list(indices)}. "
            "Choose `starts` where the equations are defined."
        )
    samples = np.empty((len(points), steps + 1, dimension))
    samples[:, 0] = points
    if original.is_stochastic:
        generator = np.random.default_rng([check_integer("seed", seed, minimum=0), 2])
        StochasticIntegrator(original, dt, generator).fill_samples(samples, inputs)
    else:
        _integrate_samples(original, samples, inputs, dt)
    samples = system.forward(samples) if isinstance(system, Conjugate) else samples
    if noise_std.any():
        generator = np.random.default_rng([check_integer("seed", seed, minimum=0), 1])
        samples += noise_std * generator.normal(size=samples.shape)
    data = Trajectories(samples, dt, system.names)
    return data.replace_controls(inputs, system.control_names) if system.control_names else data


def random_starts(box: Points, count: int, *, seed: int = 0) -> Array:
    """Draw initial conditions uniformly within bounds.

    Args:
        box: One (low, high) row per state.
        count: The number of initial conditions.
        seed: The random seed.

    Returns:
        An array of shape (count, state).

    Raises:
        DataError: If ``box`` is not a list of (low, high) rows.
    """
    low, high = _check_bounds(box)
    _check_value_count(check_integer("count", count) * len(low))
    generator = np.random.default_rng(check_integer("seed", seed, minimum=0))
    return generator.uniform(low, high, (count, len(low)))


def grid_starts(box: Points, per_axis: int) -> Array:
    """Return the nodes of a regular grid, including those on the boundary.

    Args:
        box: One (low, high) row per state.
        per_axis: The number of nodes along each axis.

    Returns:
        An array of shape (per_axis ** state, state).

    Raises:
        DataError: If ``box`` is not a list of (low, high) rows.
    """
    low, high = _check_bounds(box)
    _check_value_count(check_integer("per_axis", per_axis) ** len(low) * len(low))
    axes = np.linspace(low, high, per_axis).T
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(low))


def _check_bounds(box: Points) -> tuple[Array, Array]:
    """Return the lower and the upper bound of each state."""
    bounds = as_real_array(box, "`box`")
    if bounds.ndim != 2 or bounds.shape[1] != 2 or not (bounds[:, 0] <= bounds[:, 1]).all():
        raise DataError(f"`box` must have one [low, high] row per state; got {bounds.tolist()}.")
    return bounds[:, 0], bounds[:, 1]


def _check_value_count(value_count: int) -> None:
    check_result_size(value_count, "The simulation", copies=2, error_class=SimulationError)


def _check_controls(controls: Any, names: tuple[str, ...], count: int, length: int) -> Array:
    """Return the (trajectory, time, control) values of the controls ``names``."""
    if (controls is None) == bool(names):
        raise ArgumentError(
            f"`controls` must give the values of the system's controls, {format_list(names)}."
            if names
            else "`controls` must be None, since the system has none. Name them in dk.System."
        )
    if not names:
        return np.empty((count, length, 0))
    inputs = np.stack(arrange_controls(controls, [length] * count, len(names)))
    if inputs.shape[2] != len(names):
        raise DataError(
            f"`controls` must have one column for each of {format_list(names)}; got "
            f"{inputs.shape[2]}."
        )
    return inputs


def _integrate_samples(system: System, samples: Array, controls: Array, dt: float) -> None:
    """Fill (trajectory, time, state) ``samples`` from time 0, restarting where a control jumps."""
    for offset in range(0, len(samples), MAX_BATCH_SIZE):
        batch, inputs = (x[offset : offset + MAX_BATCH_SIZE] for x in (samples, controls))
        jumps = np.flatnonzero(np.diff(inputs[:, :-1], axis=1).any(axis=(0, 2))) + 1
        for first, last in pairwise([0, *jumps.tolist(), batch.shape[1] - 1]):
            _integrate_batch(system, batch[:, : last + 1], inputs[:, first], dt, offset, first)


def _integrate_batch(
    system: System, samples: Array, controls: Array, dt: float, offset: int, first: int
) -> None:
    """Fill ``samples`` after time index ``first``. ``offset`` indexes the first trajectory."""
    starts, samples = samples[:, 0], samples[:, first:]
    count, length, dimension = samples.shape
    times, tolerance = dt * np.arange(length), STEP_TOLERANCE / np.sqrt(count)
    scale = np.abs(samples[:, 0]).max(axis=0)
    scale = np.where(scale > 0, scale, scale.max() or 1.0)
    initial, is_undefined = samples[:, 0].ravel(), np.zeros(count, dtype=bool)

    def compute_derivatives(flat_states: Array) -> Array:
        states = flat_states.reshape(count, dimension)
        return system.field(np.hstack([states, controls]) if controls.size else states)

    def evaluate_field(_: float, flat_states: Array) -> Array:
        derivatives = compute_derivatives(flat_states)
        if not np.isfinite(derivatives).all() and np.isfinite(flat_states).all():
            is_undefined[:] = ~np.isfinite(derivatives).all(axis=1)
        return derivatives.ravel()

    atol, sample_count, substep_count = np.tile(0.01 * tolerance * scale, count), 1, 0
    with np.errstate(all="ignore"):
        solver = DOP853(evaluate_field, 0.0, initial, times[-1], rtol=tolerance, atol=atol)
        while sample_count < length:
            is_undefined[:] = False
            solver.step()
            substep_count += 1
            if solver.status == "failed" or substep_count > MAX_SUBSTEPS:
                speed = np.abs(compute_derivatives(solver.y) / scale).max(axis=1)
                index = int(is_undefined.argmax() if is_undefined.any() else speed.argmax())
                raise SimulationError(
                    f"Integration from initial condition {offset + index}, "
                    f"{starts[index].tolist()}, fails at time {first * dt + solver.t:.6g}: the "
                    "trajectory diverges, leaves the domain or is too stiff. Remove it, or reduce "
                    "`steps`."
                )
            if (end := int(np.searchsorted(times, solver.t, side="right"))) > sample_count:
                values = solver.dense_output()(times[sample_count:end])
                samples[:, sample_count:end] = values.reshape(count, dimension, -1).swapaxes(1, 2)
                sample_count, substep_count = end, 0
