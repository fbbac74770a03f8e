import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm

import deepkoop as dk
from deepkoop.systems import (
    Conjugate,
    Duffing,
    Linear,
    Quadratic,
    SecondOrder,
    Simulation,
    ToggleSwitch,
    VanDerPol,
    random_starts,
)

LOG_MAP = {"y1": "log(1.2 + exp(-1.5*x1))", "y2": "log(1.2 + exp(-1.5*x2))"}


@pytest.mark.parametrize(
    ("system", "start", "end"),
    [
        (ToggleSwitch(), [0.5, 1.5], [0.4325234828, 1.6472157071]),
        (SecondOrder(), [0.5, 1.5], [0.6608251097, 0.3389029568]),
        (Quadratic(), [0.5, 0.3], [0.158618538544, 0.088249462682]),
    ],
)
def test_simulate_matches_reference_at_unit_time(system, start, end):
    assert_allclose(dk.simulate(system, [start], dt=0.1, steps=10).runs[0][-1], end, atol=1e-9)


def test_simulate_is_accurate_for_large_batch():
    matrix, starts = np.array([[-0.01, 3], [-2, 0]]), random_starts([[-1, 1]] * 2, 2000)
    ends = np.stack(dk.simulate(Linear(matrix), starts, dt=0.5, steps=40).runs)[:, -1]
    assert_allclose(ends, starts @ expm(20 * matrix).T, atol=1e-9, rtol=0)


def test_van_der_pol_period_and_time_reversal():
    start = [2.0086198609, 0]
    assert_allclose(
        dk.simulate(VanDerPol(), [start], dt=6.6632868593, steps=1).runs[0][1], start, atol=1e-8
    )
    forward = dk.simulate(VanDerPol(), [[0.3, -0.2]], dt=0.1, steps=20).runs[0]
    backward = dk.simulate(VanDerPol(reverse=True), forward[-1:], dt=0.1, steps=20).runs[0]
    assert_allclose(backward[::-1], forward, atol=1e-9)


def test_undamped_duffing_conserves_energy():
    x, v = dk.simulate(Duffing(damping=0), [[1.5, 0.5]], dt=0.1, steps=500).runs[0].T
    assert np.ptp(v**2 / 2 - x**2 / 2 + x**4 / 4) < 1e-9


def test_conjugate_trajectories_are_images_of_original():
    original = VanDerPol(reverse=True)
    conjugate = Conjugate(original, LOG_MAP)
    trajectory = dk.simulate(original, [[0.3, -0.2]], dt=1e-3, steps=2).runs[0]
    image = dk.simulate(conjugate, [[0.6084756920522, 0.9360379880593]], dt=1e-3, steps=2).runs[0]
    assert_allclose(image, np.log(1.2 + np.exp(-1.5 * trajectory)), atol=1e-9)
    assert_allclose(conjugate.field(image[1]), (image[2] - image[0]) / 2e-3, atol=1e-6)


def test_simulate_reports_diverging_initial_condition():
    starts = np.full((1000, 1), -1.0)
    starts[417] = 2
    with pytest.raises(dk.SimulationError, match="initial condition 417"):
        dk.simulate(dk.System({"x": "x^2"}), starts, dt=0.1, steps=10)


def test_simulate_reports_undefined_derivative():
    with pytest.raises(dk.SimulationError, match="NaN or infinite at initial condition 1"):
        dk.simulate(ToggleSwitch(), [[1, 1], [-1, 1]], dt=0.1, steps=10)


def test_simulate_rejects_oversized_result():
    with pytest.raises(dk.SimulationError, match="fewer trajectories or steps"):
        dk.simulate(Duffing(), [[0, 1]], dt=0.1, steps=10**12)


@pytest.mark.parametrize("formula", ["__import__('os').getcwd()", "x.real", "y", "x +"])
def test_system_rejects_unlisted_operations(formula):
    with pytest.raises(dk.DeepKoopError, match="Cannot"):
        dk.System({"x": formula})


def test_draw_is_reproducible_and_streams_are_independent():
    simulation = Simulation(Duffing(), [[-2, 2]] * 2, dt=0.1, steps=3, runs=5, noise=0.1)
    first, repeated, other = (
        np.stack(simulation.draw(1, stream).runs) for stream in ("data", "data", "target")
    )
    assert (first == repeated).all()
    assert not np.isclose(first, other).any()


@pytest.mark.parametrize(
    ("stream", "number"), [("data", 0), ("target", 1), ("test", 2), ("pins", 4)]
)
def test_random_streams_keep_released_numbers(stream, number):
    seed = int(np.random.SeedSequence([7, number]).generate_state(1)[0])
    simulation = Simulation(Duffing(), [[-2, 2]] * 2, dt=0.1, steps=3)
    expected = np.random.default_rng(seed).uniform(-2, 2, (3, 2))
    assert (simulation.draw_initial_conditions(3, 7, stream) == expected).all()


@pytest.mark.parametrize("system", [Duffing, {"x": "-x"}])
def test_simulate_rejects_argument_that_is_not_a_system(system):
    with pytest.raises(dk.ArgumentError, match=r"`system` must be a dk\.System instance"):
        dk.simulate(system, [[1.0, 0.0]], dt=0.1, steps=1)


def test_simulate_names_size_when_memory_is_insufficient(monkeypatch):
    allocate = np.empty

    def allocate_below_limit(shape, *arguments):
        if np.prod(shape) > 10**8:
            raise MemoryError
        return allocate(shape, *arguments)

    system = Duffing()
    monkeypatch.setattr(np, "empty", allocate_below_limit)
    with pytest.raises(dk.SimulationError, match=r"900,000,000 values and need 14\.4 GB"):
        dk.simulate(system, np.ones((10_000, 2)), dt=0.1, steps=44_999)
