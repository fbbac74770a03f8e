import numpy as np
import pytest

import deepkoop as dk
from deepkoop.systems import Linear, Quadratic, VanDerPol


@pytest.fixture(scope="session")
def blowup():
    return dk.System({"x": "x**2"})


@pytest.fixture(scope="session")
def quadratic():
    return Quadratic(a1=-1, a2=-0.7)


@pytest.fixture(scope="session")
def diagonal():
    return Linear([[-1, 0], [0, -0.7]])


@pytest.fixture(scope="session")
def pendulum():
    return dk.System({"x": "v", "v": "-c*v - sin(x)"}, parameters={"c": 0.5})


@pytest.fixture(scope="session")
def three_state_system():
    """Three states, with one real eigenvalue and a complex pair."""
    return dk.System({"x": "-x/2 + y + y*z", "y": "-x - y/2 + sin(x*z)", "z": "-0.7*z + x**2"})


@pytest.fixture(scope="session")
def focus_eigenfunction():
    """The reversed Van der Pol oscillator's eigenfunction, at mu = 0.5."""
    return dk.laplace_average(VanDerPol(mu=0.5, reverse=True))


@pytest.fixture(scope="session")
def level_curve(focus_eigenfunction):
    return dk.level_set(focus_eigenfunction, [0.5, 0])


@pytest.fixture(scope="session")
def advance_points():
    """Advance points with the simulator, which shares no code with the methods under test."""

    def simulate_step(system, points, time):
        return np.stack(dk.simulate(system, points, dt=time, steps=1).runs)[:, 1]

    return simulate_step


@pytest.fixture(scope="session")
def assert_conjugacy(advance_points):
    """Assert that a map commutes with the flows, and that its inverse undoes it."""

    def check_map(h, points, time=0.2):
        images = h(points)
        expected = advance_points(h.target, images, time)
        np.testing.assert_allclose(
            h(advance_points(h.source, points, time)), expected, rtol=1e-9, atol=1e-9
        )
        np.testing.assert_allclose(h.inverse(images), points, atol=1e-9)

    return check_map
