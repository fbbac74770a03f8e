import numpy as np
import pytest
from scipy.signal import lfilter

import deepkoop as dk


@pytest.fixture(scope="session")
def filter_record():
    """Return a function that records a linear filter's response to a white input."""

    def record_response(numerator, denominator, length=150, noise=0.0, seed=0):
        generator = np.random.default_rng(seed)
        inputs = generator.uniform(-1, 1, length)
        outputs = lfilter(numerator, denominator, inputs) + noise * generator.normal(size=length)
        return dk.Trajectories(outputs, dt=0.5, controls=inputs, control_names=["u"])

    return record_response


@pytest.fixture(scope="session")
def iterate_map():
    """Return a function that iterates ``step(states, controls)`` from (run, state) starts."""

    def build_trajectories(step, starts, controls):
        states = [np.asarray(starts, dtype=float)]
        for row in controls.swapaxes(0, 1)[:-1]:
            states.append(step(states[-1], row))
        return dk.Trajectories(np.stack(states, axis=1), dt=1.0, controls=controls)

    return build_trajectories
