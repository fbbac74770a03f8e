import numpy as np
import pytest

import deepkoop as dk


def simulate_langevin(drift, sigma, starts, dt, steps, seed=0, substep_count=4):
    """Return (trajectory, time, state) samples of dx = drift(x) dt + sigma dW, by Heun's method."""
    samples, step = [np.array(starts, dtype=float)], dt / substep_count
    shape = (steps, substep_count, *samples[0].shape)
    for increments in np.random.default_rng(seed).normal(size=shape) * sigma * step**0.5:
        states = samples[-1]
        for noise in increments:
            slope = drift(states)
            states = states + step / 2 * (slope + drift(states + step * slope + noise)) + noise
        samples.append(states)
    return np.stack(samples, axis=1)


def simulate_double_well(sigma, shape=(100, 300, 1), dt=0.25, seed=0):
    starts = np.random.default_rng([seed, 1]).uniform(-1.5, 1.5, shape[::2])
    return simulate_langevin(lambda x: x - x * x * x, sigma, starts, dt, shape[1], seed)


@pytest.fixture(scope="session")
def langevin():
    return simulate_langevin


@pytest.fixture(scope="session")
def double_well():
    return simulate_double_well


@pytest.fixture(scope="session")
def well_data():
    """The generator's slowest eigenvalues are -0.1136 and -1.23."""
    return dk.Trajectories(simulate_double_well(0.6, (100, 500, 1)), dt=0.25)


@pytest.fixture(scope="session")
def well_model(well_data):
    return dk.fit(well_data)


@pytest.fixture(scope="session")
def well_sets(well_data, well_model):
    return dk.find_basins(well_data, model=well_model)
