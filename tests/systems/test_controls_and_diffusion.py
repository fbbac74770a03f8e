import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import cont2discrete

import deepkoop as dk
from deepkoop.exceptions import ArgumentError, DataError, SimulationError
from deepkoop.systems import Conjugate, Simulation

DRIVEN = dk.System({"x": "v", "v": "-x - v/2 + 2*u"}, controls=["u"])
ORNSTEIN_UHLENBECK = dk.System({"x": "-2*x + u"}, controls="u", diffusion={"x": 0.6})


def simulate_ensemble(system, start, count, **keywords):
    return np.array(dk.simulate(system, np.tile(start, (count, 1)), **keywords).runs)


@pytest.mark.parametrize("hold_steps", [None, 1, 3])
def test_controls_are_held_between_samples(hold_steps):
    bounds = {"u": [-1, 1]}
    simulation = Simulation(
        DRIVEN, [[-1, 1]] * 2, 0.3, 8, 4, controls=bounds, hold_steps=hold_steps
    )
    data = simulation.draw(0)
    matrices = np.array([[0, 1], [-1, -0.5]]), np.array([[0], [2]]), np.eye(2), np.zeros((2, 1))
    a, b, *_ = cont2discrete(matrices, 0.3)
    states, controls = np.array(data.runs), np.array(data.controls)
    assert_allclose(states[:, 1:], states[:, :-1] @ a.T + controls[:, :-1] @ b.T, atol=1e-10)
    assert data.control_names == ("u",)
    assert len(np.unique(controls)) == 4 * 9 // (hold_steps or 9)


def test_constant_control_equals_parameter():
    runs = [
        dk.simulate(system, [[1, 0]], dt=0.5, steps=4, controls=controls).runs
        for system, controls in ((DRIVEN, [0.3]), (DRIVEN.fix_controls([0.3]), None))
    ]
    assert_allclose(*runs, atol=1e-10)


def test_diffusion_follows_ornstein_uhlenbeck_law():
    samples = simulate_ensemble(ORNSTEIN_UHLENBECK, [3.0], 40_000, dt=0.5, steps=3, controls=1.0)
    decay = np.exp(-np.arange(4))
    assert_allclose(samples.mean(axis=0)[:, 0], 0.5 + 2.5 * decay, atol=0.006)
    assert_allclose(samples.var(axis=0)[:, 0], 0.09 * (1 - decay**2), rtol=0.025)


def test_state_dependent_diffusion_has_ito_moments():
    system = dk.System({"x": "-x", "y": "-y"}, diffusion={"x": "x/2", "y": "x"})
    x, y = simulate_ensemble(system, [1.0, 0.0], 40_000, dt=1, steps=1)[:, 1].T
    assert_allclose(x.mean(), np.exp(-1), rtol=0.008)
    assert_allclose(np.log(x).var(), 0.25, rtol=0.02)
    assert_allclose(y.var(), 4 * np.exp(-2) * np.expm1(0.25), rtol=0.025)


def test_double_well_reaches_boltzmann_distribution():
    system = dk.System({"x": "x - x**3"}, diffusion=0.8)
    samples = simulate_ensemble(system, [9.0], 2_000, dt=2, steps=15)[:, 5:]
    grid = np.linspace(-3, 3, 601)
    density = np.exp((grid**2 - grid**4 / 2) / 0.64)
    assert_allclose(np.mean(samples**2), np.average(grid**2, weights=density), rtol=0.02)


def test_process_noise_depends_only_on_seed():
    first, repeated, other = (
        simulate_ensemble(ORNSTEIN_UHLENBECK, [0.0], 1, dt=0.1, steps=5, controls=0, seed=seed)
        for seed in (1, 1, 2)
    )
    assert_array_equal(first, repeated)
    assert (first != other)[0, 1:].all()


def test_checkpoint_redraws_same_stochastic_data(tmp_path):
    system = Conjugate(ORNSTEIN_UHLENBECK, {"y": "exp(x)"})
    simulation = Simulation(system, [[0, 1]], 0.1, 4, 3, controls={"u": [0, 1]}, hold_steps=2)
    dk.save(simulation, tmp_path / "simulation.ckpt")
    expected, actual = simulation.draw(1), dk.load(tmp_path / "simulation.ckpt").draw(1)
    assert_array_equal([actual.runs, actual.controls], [expected.runs, expected.controls])


@pytest.mark.parametrize(
    ("equation", "diffusion"), [("x**3", 0.1), ("-sqrt(x)", 1.0)], ids=["diverging", "undefined"]
)
def test_failed_stochastic_trajectory_raises(equation, diffusion):
    system = dk.System({"x": equation}, diffusion={"x": diffusion})
    with pytest.raises(SimulationError, match=r"initial condition 0, \[1.0\]"):
        dk.simulate(system, [[1.0]], dt=1, steps=50)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: dk.System({"x": "-x"}, controls=["x"]), "not states or parameters"),
        (lambda: dk.System({"x": "-x"}, diffusion={"y": 1}), "`diffusion` must map"),
        (lambda: dk.System({"x": "-x"}, diffusion=[0.5]), "`diffusion` must map"),
        (lambda: dk.simulate(DRIVEN, [[0, 0]], dt=1, steps=9), "system's controls, u"),
        (lambda: dk.simulate(DRIVEN, [[0, 0]], dt=1, steps=9, controls=[[[1, 2]]]), "one column"),
        (lambda: dk.simulate(dk.System({"x": 1}), [[0]], dt=1, steps=9, controls=1), "has none"),
        (lambda: Simulation(DRIVEN, [[0, 1]] * 2, 1, 9).draw(0), r"to \[low, high\]"),
        (lambda: dk.equilibria(DRIVEN), "without `controls`"),
        (lambda: dk.linearize(ORNSTEIN_UHLENBECK.fix_controls(0)), "or `diffusion`"),
    ],
)
def test_invalid_controls_or_diffusion_raise(call, cause):
    with pytest.raises((ArgumentError, DataError), match=cause):
        call()
