"""Fits that select their own hyperparameters."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import deepkoop as dk
from deepkoop.systems import Duffing, Linear, Simulation, ToggleSwitch, random_starts

BOX = [[-2, 2]] * 2
SPIRAL = Linear([[-0.1, 1], [-1, -0.1]])


def compute_rmse(model, runs, history=1):
    runs = np.stack(runs)
    forecasts = model.predict(runs[:, :history], runs.shape[1] - history)
    return np.sqrt(np.mean((forecasts - runs[:, history - 1 :]) ** 2))


def find_nearest_rate(model, rate):
    return model.spectrum.rates[np.abs(model.spectrum.rates - rate).argmin()]


@pytest.fixture(scope="module")
def toggle():
    simulation = Simulation(ToggleSwitch(), [[0, 4]] * 2, dt=0.2, steps=10, runs=150)
    data = simulation.draw(0)
    return simulation, data, dk.fit(data)


def test_validation_error_matches_test_error(toggle):
    simulation, _, model = toggle
    error, validation = (
        compute_rmse(model, simulation.simulate_test_set(200, 10, seed=1).runs),
        model.validation,
    )
    assert error < 5e-3
    assert error / 10 < validation.error < 10 * error
    assert 10 * validation.error < validation.dmd < validation.no_change
    assert model.noise is None
    assert model.delays == 0


def test_model_repr_lists_baselines(toggle):
    summary = repr(toggle[2])
    assert len(summary.splitlines()) < 15
    assert all(words in summary for words in ("dictionary:", "DMD", "persistence", "trusted"))


def test_fit_is_invariant_to_units_and_origin(toggle):
    _, data, model = toggle
    scale, offset = np.array([1e-4, 3e3]), np.array([5.0, -1e4])
    other = dk.fit(dk.Trajectories([run * scale + offset for run in data.runs], dt=20.0))
    starts = random_starts([[0.5, 3.5]] * 2, 20)
    forecasts = (other.predict(starts * scale + offset, 10) - offset) / scale
    assert_allclose(forecasts, model.predict(starts, 10), atol=1e-5)


def test_update_raises_after_model_selection(toggle):
    with pytest.raises(dk.DeepKoopError, match="given `dictionary` and `ridge`"):
        toggle[2].update(toggle[1])


def test_fit_keeps_given_hyperparameters():
    data = dk.Trajectories(np.cos(0.2 * np.arange(200)), dt=0.1)
    assert dk.fit(data, dictionary=dk.Identity()).delays == 0
    assert dk.fit(data, delays=0).delays == 0
    assert dk.fit(data, delays=7).delays == 7
    assert dk.fit(data, delays=7, rank=1).embedding.dimension == 1
    assert dk.fit(data, ridge=1e-3).ridge == 1e-3


def test_fit_selects_identity_for_linear_system():
    model = dk.fit(Simulation(SPIRAL, BOX, dt=0.1, steps=30, runs=10).draw(0))
    assert isinstance(model.dictionary, dk.Identity)
    assert_allclose(model.spectrum.rates, [0, -0.1 + 1j, -0.1 - 1j], atol=1e-8)


def test_fit_estimates_noise_and_removes_bias():
    data = Simulation(SPIRAL, BOX, dt=0.1, steps=200, runs=20, noise=[0.1, 0.2]).draw(0)
    plain, model = dk.fit(data, dictionary=dk.Identity(), ridge=0.0), dk.fit(data)
    assert find_nearest_rate(plain, -0.1 + 1j).real < -0.4
    assert find_nearest_rate(model, -0.1 + 1j) == pytest.approx(-0.1 + 1j, abs=0.01)
    assert_allclose(model.noise, [0.1, 0.2], rtol=0.1)
    assert model.delays == 0


def test_fit_removes_noise_bias_in_high_dimension():
    mixing = np.random.default_rng(0).normal(size=(12, 12)) / 3
    system = Linear(mixing - mixing.T - 0.1 * np.eye(12))
    model = dk.fit(Simulation(system, [[-1, 1]] * 12, dt=0.1, steps=50, runs=60, noise=0.1).draw(0))
    assert_allclose(np.sort(model.spectrum.rates.real)[:-1], -0.1, atol=0.05)
    assert_allclose(model.noise, 0.1, rtol=0.15)
    assert model.delays == 0


def test_fit_recovers_rates_of_oversampled_noisy_trajectory():
    data = dk.simulate(SPIRAL, [[2, 0]], dt=5e-4, steps=60_000, noise=0.05)
    assert find_nearest_rate(dk.fit(data), -0.1 + 1j) == pytest.approx(-0.1 + 1j, abs=0.01)


def test_fit_is_accurate_despite_dense_clusters():
    simulation = Simulation(Duffing(), BOX, dt=0.2, steps=2000, runs=30)
    assert (
        compute_rmse(dk.fit(simulation.draw(0)), simulation.simulate_test_set(100, 20, seed=1).runs)
        < 1e-3
    )


def test_process_noise_adds_no_delays():
    disturbances, run = np.random.default_rng(0).normal(size=3000), [0.0]
    for disturbance in disturbances:
        run.append(0.8 * run[-1] + disturbance)
    model = dk.fit(dk.Trajectories(run, dt=1))
    assert model.delays == 0
    assert find_nearest_rate(model, np.log(0.8)) == pytest.approx(np.log(0.8), abs=0.04)


def test_fit_adds_delays_for_partial_observation():
    simulation = Simulation(Duffing(), BOX, dt=0.1, steps=60, runs=60)
    model = dk.fit(dk.Trajectories([run[:, 0] for run in simulation.draw(0).runs], dt=0.1))
    test_runs = [run[:, :1] for run in simulation.simulate_test_set(100, 69, seed=1).runs]
    assert compute_rmse(model, test_runs, history=20) < 1e-3
    with pytest.raises(dk.DataError, match="histories of at least"):
        model.predict([[0.5]], 10)


def test_weak_tone_is_trusted_and_noise_is_not():
    times = np.arange(1500)
    noise = 0.02 * np.random.default_rng(0).normal(size=1500)
    spectrum = dk.fit(
        dk.Trajectories(np.sin(times / 5) + np.sin(times) / 10 + noise, dt=1)
    ).spectrum
    frequencies = np.abs(spectrum.rates[spectrum.trusted].imag)
    assert_allclose(np.sort(frequencies), [0, 0.2, 0.2, 1, 1], atol=1e-3)


def test_fit_reduces_many_channels():
    simulation = Simulation(Duffing(), BOX, dt=0.1, steps=20, runs=100)
    sensors = np.random.default_rng(0).normal(size=(2, 300))
    model = dk.fit(dk.Trajectories(np.stack(simulation.draw(0).runs) @ sensors + 7, dt=0.1))
    test_runs = np.stack(simulation.simulate_test_set(50, 20, seed=1).runs) @ sensors + 7
    assert model.embedding.dimension == 2
    assert model.modes.shape[1] == 300
    assert compute_rmse(model, test_runs) < 1e-3


def test_fit_is_seeded_and_keeps_global_random_state():
    data = Simulation(Duffing(), BOX, dt=0.1, steps=10, runs=40).draw(0)
    before = torch.get_rng_state()
    first, second = (dk.fit(data, dictionary=dk.Fourier(20), seed=3) for _ in range(2))
    assert (first.operator == second.operator).all()
    assert (torch.get_rng_state() == before).all()


def test_search_options_limit_dictionary_size(toggle):
    _, data, model = toggle
    limited = dk.fit(data, options=dk.SearchOptions(max_features=12, fold_count=3))
    assert len(limited.operator) <= 12 < len(model.operator)
    assert len(limited.get_ensemble()) == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"fold_count": 1},
        {"max_features": 2.5},
        {"min_margin": -1},
        {"delay_margin": 1},
        {"min_margin": 0.7},
    ],
)
def test_search_options_reject_invalid_values(fields):
    with pytest.raises(ValueError, match=f"`{next(iter(fields))}` must be"):
        dk.SearchOptions(**fields)
