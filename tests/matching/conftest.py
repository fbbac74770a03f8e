import numpy as np
import pytest

import deepkoop as dk
from deepkoop.systems import random_starts


def _transform_states(points):
    distorted = points + 0.2 * np.sin(np.roll(points, 1, axis=-1) + 0.3)
    return (
        distorted * np.geomspace(-30, -0.1, points.shape[-1]) * [1, -1, 1][: points.shape[-1]] + 5
    )


def _simulate_data(
    system, extent, *, transform=None, count=60, steps=15, dt=0.1, seed=0, noise=0.0
):
    """Simulate from centered bounds or a sampler. A ``transform`` gets other initial conditions."""
    bounds, seed = [[-1, 1]] * len(system.names), 2 * seed + (transform is not None)
    states = (
        extent(count, seed)
        if callable(extent)
        else extent * random_starts(bounds, count, seed=seed)
    )
    samples = np.stack(dk.simulate(system, states, dt=dt, steps=steps).runs)
    samples = samples if transform is None else transform(samples)
    errors = np.random.default_rng(seed).normal(size=samples.shape)
    return dk.Trajectories(samples + noise * samples.std(axis=(0, 1)) * errors, dt)


@pytest.fixture(scope="session")
def transform_states():
    """A smooth change of coordinates with a reflection, different units and an offset."""
    return _transform_states


@pytest.fixture(scope="session")
def simulate_data():
    return _simulate_data
