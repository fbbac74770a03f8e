"""The systems of the ``training`` group, and their exact answers."""

import numpy as np
from scipy.special import ellipk

import deepkoop as dk

PENDULUM_DT, PENDULUM_STEPS = 0.02, 50
# Of the double well's generator at sigma = 0.5, by finite differences.
DOUBLE_WELL_RATE = -0.0568


def compute_energy(states: np.ndarray) -> np.ndarray:
    return states[..., 1] ** 2 / 2 - np.cos(states[..., 0])


def compute_pendulum_frequency(states: np.ndarray) -> np.ndarray:
    """Return the exact angular frequency of the frictionless pendulum."""
    return np.pi / (2 * ellipk((1 + compute_energy(states)) / 2))


def simulate_pendulum(count: int, seed: int) -> dk.Trajectories:
    """Return trajectories with an energy below 0.99, as Lusch, Kutz and Brunton (2018) use."""
    starts = dk.systems.random_starts([[-3.1, 3.1], [-2, 2]], 3 * count, seed=seed)
    starts = starts[compute_energy(starts) < 0.99][:count]
    system = dk.System({"angle": "velocity", "velocity": "-sin(angle)"})
    return dk.simulate(system, starts, dt=PENDULUM_DT, steps=PENDULUM_STEPS)
