"""Simulated sensor arrays and cameras, which map (..., state) states to many channels."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from deepkoop.data.trajectories import Trajectories
from deepkoop.exceptions import ArgumentError
from deepkoop.numerics.tensors import Array, Points, as_real_array
from deepkoop.systems.sampling import Simulation
from deepkoop.systems.system import System
from deepkoop.validation import check_integer, check_positive

Observer: TypeAlias = Callable[[Array], Array]
# Frames and sensor centers cover this range on each axis.
FIELD_OF_VIEW = (-3.0, 3.0)


def observe_tanh(states: Array, count: int = 100, seed: int = 0) -> Array:
    """Return ``tanh(states @ W + b)`` in ``count`` channels, for standard normal W and b."""
    size = states.shape[-1] + 1, check_integer("count", count)
    weights = np.random.default_rng([seed, 10]).standard_normal(size)
    values: Array = np.tanh(states @ weights[1:] + weights[0])
    return values


def observe_place_cells(states: Array, count: int = 100, seed: int = 0) -> Array:
    """Return ``exp(-|state - center|^2)`` for ``count`` uniformly random centers."""
    size = check_integer("count", count), states.shape[-1]
    centers = np.random.default_rng([seed, 11]).uniform(*FIELD_OF_VIEW, size)
    values: Array = np.exp(-np.square(states[..., None, :] - centers).sum(axis=-1))
    return values


def observe_video(states: Array, size: int = 32) -> Array:
    """Return frames of a blob on a parabola, at the first state. A frame hides the others."""
    return draw_blob(states[..., 0], 1.5 - states[..., 0] ** 2 / 2, size)


def draw_blob(x: Array, y: Array, size: int = 32) -> Array:
    """Return (..., size, size) float32 frames of a Gaussian blob at column x and row y."""
    grid = np.linspace(*FIELD_OF_VIEW, check_integer("size", size), dtype=np.float32)
    rows, columns = (np.exp(-2 * (grid - c.astype(np.float32)[..., None]) ** 2) for c in (y, x))
    frames: Array = rows[..., :, None] * columns[..., None, :]
    return frames


def compute_signal_std(observations: Array) -> float:
    """Return the root of the mean channel variance of (run, time, ...) observations."""
    return float(observations.var(axis=(0, 1)).mean() ** 0.5)


def add_noise(observations: Array, noise: float, generator: np.random.Generator) -> Array:
    """Return float32 observations with Gaussian noise of ``noise`` times their signal's level."""
    draws = generator.standard_normal(observations.shape, dtype=np.float32)
    std = check_positive("noise", noise, allow_zero=True) * compute_signal_std(observations)
    return observations.astype(np.float32) + np.float32(std) * draws


def simulate_observations(
    system: System,
    observer: Observer,
    box: list[list[float]],
    *,
    dt: float,
    steps: int,
    runs: int,
    noise: float = 0.0,
    seed: int = 0,
) -> Trajectories:
    """Simulate a system from random initial conditions, and record it through an observer.

    Args:
        system: The equations.
        observer: Maps (..., state) states to (..., *observation_shape) observations.
        box: The bounds of the initial conditions: one (low, high) row per state.
        dt: The sampling interval.
        steps: The number of samples after the initial condition.
        runs: The number of trajectories.
        noise: The measurement noise, as a fraction of the root of the mean channel variance.
        seed: Fixes the initial conditions and the noise.

    Returns:
        The observations. The states are discarded.

    Raises:
        ArgumentError: If an argument is invalid.

    Example:
        >>> from deepkoop.systems import Duffing, observers
        >>> options = {"box": [[-2, 2], [-2, 2]], "dt": 0.2, "steps": 5, "runs": 3}
        >>> simulate_observations(Duffing(), observers.observe_video, **options).observation_shape
        (32, 32)
    """
    if not callable(observer):
        raise ArgumentError(f"`observer` must be a function of states; got {observer!r:.80}.")
    states = np.stack(Simulation(system, box, dt, steps, runs).draw(seed).runs)
    observations = add_noise(observer(states), noise, np.random.default_rng([seed, 12]))
    return Trajectories(observations, dt, periods=False)


def observe_pins(states: Points, source: Observer, target: Observer) -> tuple[Array, Array]:
    """Return the point correspondences of two observers, at (pin, state) states of one system."""
    values = as_real_array(states, "`states`")
    return source(values), target(values)
