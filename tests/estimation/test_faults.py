"""Inputs on which a fit could be confidently wrong."""

import numpy as np
import pytest
import torch
from benchmarks import faults_fitting
from numpy.testing import assert_allclose

import deepkoop as dk
from deepkoop.data.buffer import SampleBuffer
from deepkoop.estimation.stability import are_data_bounded
from deepkoop.systems import Linear, Simulation, VanDerPol

STEPS = np.arange(200)


@pytest.mark.parametrize("case", faults_fitting.CASES)
def test_fault_case_gives_expected_result(case):
    assert faults_fitting.CASES[case](0)


@pytest.mark.parametrize("degree", [1, 3, 13])
def test_plain_fit_trusts_only_eigenvalues(degree):
    data = faults_fitting.simulate_pendulum(0)
    spectrum = dk.fit(data, dictionary=dk.Polynomials(degree), ridge=0.0).spectrum
    rates, expected = spectrum.rates[spectrum.trusted], faults_fitting.compute_focus_rate(0.3)
    assert (faults_fitting.compute_lattice_distances(rates, expected) < 0.05).all()
    assert degree < 13 or spectrum.rates[spectrum.principal][0] == pytest.approx(expected, abs=1e-4)


def test_principal_modes_precede_harmonics_of_nonlinear_sensor():
    simulation = Simulation(Linear([[-0.3, 2], [-2, -0.3]]), [[-1, 1]] * 2, 0.1, 60, 10)
    positions = np.stack(simulation.draw(0).runs)[..., :1]
    data = dk.Trajectories(positions + 0.3 * positions**2, dt=0.1)
    spectrum = dk.fit(data, dictionary=dk.Identity(), ridge=0.0, delays=4).spectrum
    assert_allclose(spectrum.rates[:3], [0, -0.3 + 2j, -0.3 - 2j], atol=1e-6)
    statuses = [line.split()[-1] for line in repr(spectrum).splitlines()[2:]]
    assert statuses == ["principal", "harmonic", "harmonic", "invariant"]


def test_resonant_eigenvalues_of_linear_system_are_principal():
    data = Simulation(Linear([[-1, 0], [0, -2]]), [[-1, 1]] * 2, 0.1, 20, 10).draw(0)
    assert dk.fit(data).spectrum.principal.tolist() == [False, True, True]


def test_polynomial_sensors_of_one_trajectory_add_no_principal_modes():
    x, y = dk.simulate(Linear([[-0.3, 2], [-2, -0.3]]), [[1, 0.3]], dt=0.1, steps=80).runs[0].T
    spectrum = dk.fit(dk.Trajectories(np.column_stack([x, y, x * x, x * y, y * y]), 0.1)).spectrum
    assert_allclose(spectrum.rates[spectrum.principal], [-0.3 + 2j, -0.3 - 2j], atol=1e-6)


def test_long_linear_delay_model_of_nonlinear_transient_trusts_only_eigenvalues():
    angles = dk.simulate(faults_fitting.build_pendulum(0.1), [[1.1, 0]], dt=0.2, steps=400).runs[0]
    bumps = np.exp(-((angles[:, :1] - np.linspace(-1, 1, 8)) ** 2) / 0.03).round(2)
    spectrum = dk.fit(
        dk.Trajectories(bumps, 0.2), dictionary=dk.Identity(), delays=24, rank=96
    ).spectrum
    rates, expected = spectrum.rates[spectrum.trusted], faults_fitting.compute_focus_rate(0.1)
    assert (faults_fitting.compute_lattice_distances(rates, expected) < 0.05).all()


def test_eigenvalue_across_data_manifold_is_not_trusted():
    angles, speeds = np.stack(faults_fitting.simulate_pendulum(0).runs).transpose(2, 0, 1)
    data = dk.Trajectories(np.stack([np.sin(angles), np.cos(angles), speeds], axis=2), dt=0.2)
    assert faults_fitting.has_focus_spectrum(dk.fit(data), faults_fitting.compute_focus_rate(0.3))


def test_frequency_of_noisy_limit_cycle_is_principal():
    spectrum = dk.fit(dk.simulate(VanDerPol(), [[2, 0]], dt=0.1, steps=600, noise=0.02)).spectrum
    assert_allclose(spectrum.rates[spectrum.principal], [0.943j, -0.943j], atol=0.01)


@pytest.mark.parametrize(("value", "cause"), [(0.0, "all zeros"), (3.0, "constant")])
def test_constant_data_raise_with_cause(value, cause):
    with pytest.raises(dk.DataError, match=f"every trajectory is {cause}"):
        dk.fit(dk.Trajectories(np.full((5, 50, 2), value), dt=1))


@pytest.mark.parametrize(
    ("trajectories", "expected"),
    [
        ([np.sin(STEPS / 5)], True),
        ([1.02**STEPS], False),
        ([offset + STEPS / 200 for offset in range(20)], False),
    ],
    ids=["oscillation", "growth", "drift"],
)
def test_are_data_bounded_detects_growth(trajectories, expected):
    buffer = SampleBuffer.from_trajectories(dk.Trajectories(trajectories, dt=1))
    assert are_data_bounded(buffer) is expected


@pytest.mark.parametrize("prefers_linear", [False, True])
def test_predict_projects_divergent_forecast_and_warns(prefers_linear):
    model = dk.fit(dk.Trajectories(2.0 ** np.arange(5), dt=1), dictionary=dk.Identity(), ridge=0.0)
    model.is_bounded, model.prefers_linear = True, prefers_linear
    with pytest.warns(dk.InstabilityWarning, match="conditions 0 diverge, the first at step 5"):
        forecast = model.predict(torch.ones(1, 1), 7)
    assert_allclose(forecast.ravel(), [1, 2, 4, 8, 16, 16, 16, 16])
    assert model.predict([[1.0]], 7, linear=False)[0, -1, 0] == pytest.approx(128)
