"""The test for process noise, on data with and without it."""

import numpy as np
import pytest
from scipy.signal import lfilter

import deepkoop as dk
from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.estimation.cross_validation import ValidationWindows
from deepkoop.estimation.process_noise import detect_process_noise


def detect_noise(states):
    folds = TrajectoryKFold(SampleBuffer.from_trajectories(dk.Trajectories(states, 0.1)), seed=0)
    return detect_process_noise(folds, ValidationWindows.from_folds(folds, 0).projection)


def compute_duffing_drift(states):
    x, v = states.T
    return np.column_stack([v, x - x**3 - 0.5 * v])


@pytest.fixture(scope="module")
def duffing_states(langevin):
    starts = np.random.default_rng(0).uniform(-2, 2, (50, 2))
    return langevin(compute_duffing_drift, 0.0, starts, 0.1, 150, substep_count=1)


OBSERVERS = {
    "clean": lambda x, noise: x,
    "white": lambda x, noise: x + 0.1 * noise,
    "colored": lambda x, noise: x + lfilter([0.02], [1, -0.9], noise, axis=1),
    "quantized": lambda x, noise: np.round(x, 1),
    "hidden state": lambda x, noise: (x + 0.02 * noise)[..., :1],
    "sensors": lambda x, noise: np.tanh((x + 0.02 * noise) @ noise[0, :30].T),
    "noise alone": lambda x, noise: noise,
}


@pytest.mark.parametrize("name", OBSERVERS)
def test_measurement_noise_is_not_strong_process_noise(duffing_states, name):
    noise = np.random.default_rng(1).normal(size=duffing_states.shape)
    evidence = detect_noise(OBSERVERS[name](duffing_states, noise))
    assert evidence is None or not evidence.is_strong


@pytest.mark.parametrize("noise", [0.0, 0.02])
def test_chaotic_map_with_hidden_state_is_not_process_noise(noise):
    samples = [0.0, 0.1]
    for _ in range(3000):
        samples.append(1 - 1.4 * samples[-1] ** 2 + 0.3 * samples[-2])
    assert detect_noise(np.random.default_rng(0).normal(samples, noise)) is None


def test_strong_colored_noise_on_oscillation_is_not_process_noise():
    phases = 0.13 * np.arange(2000)
    noise = lfilter([0.13], [1, -0.9], np.random.default_rng(0).normal(size=(2, 2000)))
    assert detect_noise((np.array([np.cos(phases), np.sin(phases)]) + noise).T) is None


@pytest.mark.parametrize(
    "observe", [np.exp, np.round, lambda x: np.random.default_rng(1).normal(x, 0.5)]
)
def test_autoregression_is_process_noise_through_any_sensor(observe):
    states = lfilter([0.31], [1, -0.95], np.random.default_rng(0).normal(size=20_000))
    assert detect_noise(observe(states)).is_conclusive


def test_noise_on_hidden_velocity_adds_delays(langevin):
    states = langevin(compute_duffing_drift, np.array([0, 0.5]), np.ones((40, 2)), 0.2, 600, 0, 2)
    assert detect_noise(states).delays == 0
    model = dk.fit(
        dk.Trajectories(states[..., 0, None], dt=0.2), options=dk.SearchOptions(max_features=20)
    )
    assert isinstance(model, dk.StochasticModel)
    assert model.delays > 0


def test_fit_separates_process_noise_from_measurement_noise():
    rng = np.random.default_rng(0)
    states = lfilter([0.4], [1, -0.9], rng.normal(size=(20, 1500, 1)), axis=1)
    model = dk.fit(dk.Trajectories(rng.normal(states, 0.25), dt=1.0))
    assert model.process_noise == pytest.approx([0.4], rel=0.05)
    assert model.noise == pytest.approx([0.25], rel=0.1)
    # Least squares would give 0.84.
    assert model.spectrum.multipliers[1] == pytest.approx(0.9, abs=0.01)
    assert model.lag_analysis.lag > 1


def test_weak_process_noise_is_reported_by_deterministic_model(langevin):
    starts = np.random.default_rng(0).uniform(-2, 2, (60, 2))
    states = langevin(lambda x: x @ [[-0.3, 1], [-1, -0.3]], 0.03, starts, 0.1, 40)
    model = dk.fit(dk.Trajectories(states, dt=0.1), dictionary=dk.Identity())
    assert not isinstance(model, dk.StochasticModel)
    assert model.process_noise == pytest.approx([0.03 * 0.1**0.5] * 2, rel=0.1)


def test_stochastic_argument_overrides_test(well_data):
    pairs = dk.Trajectories(np.array(well_data.runs)[:, :100].reshape(-1, 2, 1), dt=0.25)
    model = dk.fit(pairs, stochastic=True)
    assert abs(model.spectrum.rates[1] + 0.1136) < 3 * model.spectrum.rate_errors[1] < 0.06
    model = dk.fit(well_data.select([0]), dictionary=dk.Identity(), stochastic=False)
    assert not isinstance(model, dk.StochasticModel)
    with pytest.raises(dk.ArgumentError, match="`stochastic` must be true or false"):
        dk.fit(well_data, stochastic="yes")
