import numpy as np
import pytest

import deepkoop as dk
from deepkoop.systems import random_starts


@pytest.fixture(scope="session")
def simulate_random():
    """Simulate equations from random initial conditions within bounds."""

    def simulate_equations(equations, bounds, *, runs=40, steps=150, dt=0.1, noise=0.0, seed=0):
        system = dk.System(equations) if isinstance(equations, dict) else equations
        starts = random_starts(bounds, runs, seed=seed)
        return dk.simulate(system, starts, dt=dt, steps=steps, noise=noise, seed=seed)

    return simulate_equations


@pytest.fixture(scope="session")
def wells():
    """Two points, (-1, 0) and (1, 0), whose basins meet on the line x = 0."""
    return dk.System({"x": "x - x**3", "y": "-y"})


@pytest.fixture(scope="session")
def data(simulate_random, wells):
    return simulate_random(wells, [[-2, 2], [-2, 2]])


@pytest.fixture(scope="session")
def basins(data):
    return dk.find_basins(data)


@pytest.fixture(scope="session")
def points():
    """Points within the bounds that are clear of the boundary."""
    candidates = random_starts([[-1.8, 1.8], [-1.8, 1.8]], 300, seed=7)
    return candidates[np.abs(candidates[:, 0]) > 0.1]
