"""``fit`` recovers known systems with controls, and rejects data that cannot show them."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.signal import dlsim, lfilter

import deepkoop as dk
from deepkoop.estimation.controlled.candidates import Structure, fit_one_step
from deepkoop.estimation.controlled.free_runs import FreeRuns
from deepkoop.estimation.controlled.latent import LatentSearch
from deepkoop.estimation.controlled.refinement import refine_candidate
from deepkoop.estimation.controlled.samples import ControlledSamples, Layout
from deepkoop.models.control_maps import InputWindow
from deepkoop.numerics.devices import CPU


def compute_free_run_error(model, data, **keywords):
    outputs, length = data.runs[0][None], model.delays + 1
    steps = outputs.shape[1] - length
    forecasts = model.predict(outputs[:, :length], steps, controls=data.controls[0], **keywords)
    return np.abs(forecasts - outputs[:, length - 1 :]).max()


def test_state_space_recovers_linear_system(iterate_map):
    generator = np.random.default_rng(0)
    a, b = np.array([[0.9, 0.2], [-0.3, 1.05]]), np.array([[1.0, 0.0], [0.5, -2.0]])
    starts, controls = generator.normal(size=(3, 2)), generator.normal(size=(3, 20, 2))
    plant = dk.fit(iterate_map(lambda x, u: x @ a.T + u @ b.T, starts, controls)).to_state_space()
    assert_allclose(plant.A[1:, 1:], a, atol=1e-10)
    assert_allclose(plant.B[1:], b, atol=1e-10)
    assert_allclose(plant.C[:, 1:], np.eye(2), atol=1e-10)
    assert plant.dt == 1.0


@pytest.mark.parametrize(
    ("numerator", "denominator", "expected"),
    [
        ([0, 1], [1, -1.2, 0.5], (1, 0, False)),
        ([0.5, 1], [1, -0.8], (0, 0, True)),
        ([0.3, 0, 0, 1], [1, -0.5], (0, 2, True)),
    ],
    ids=["output delay", "feedthrough", "input delays"],
)
def test_fit_selects_delays_and_feedthrough(filter_record, numerator, denominator, expected):
    model = dk.fit(filter_record(numerator, denominator, length=80))
    assert (model.embedding.delays, model.input_delays, model.has_feedthrough) == expected
    test, length = filter_record(numerator, denominator, seed=1), model.delays + 1
    assert compute_free_run_error(model, test) < 1e-9
    outputs, inputs = test.runs[0], test.controls[0]
    initial = model.compute_linear_state(outputs[None, :length], controls=inputs[None, :length])
    response = dlsim(model.to_state_space(), inputs[length - 1 :], x0=initial[0])[1]
    assert_allclose(response, outputs[length - 1 :], atol=1e-9)
    batch = dk.TrajectoryBatch(
        *(torch.tensor(x[None]) for x in (outputs, inputs, inputs[:, 0] < 9))
    )
    assert_allclose(model(batch).predictions[0], outputs[length:], atol=1e-9)


@pytest.mark.parametrize(
    ("coupling", "step"),
    [
        ("affine", lambda x, u: 0.8 * x - 0.2 * x**3 + 0.3 * u),
        ("bilinear", lambda x, u: (0.5 + 0.3 * u) * x + 0.2 * u),
        ("nonlinear", lambda x, u: 0.5 * x + 0.4 * u**2),
    ],
)
def test_fit_selects_coupling_in_any_units(iterate_map, coupling, step):
    generator = np.random.default_rng(0)
    data = iterate_map(
        step, generator.uniform(-1, 1, (12, 1)), generator.uniform(-1, 1, (12, 9, 1))
    )
    data = dk.Trajectories(
        1e3 * np.array(data.runs) + 50, 1.0, controls=1e-4 * np.array(data.controls) - 1e-3
    )
    model = dk.fit(data.select(range(1, 12)))
    assert model.coupling == coupling
    assert compute_free_run_error(model, data) < 1e-6


def test_output_error_fit_removes_noise_bias(filter_record):
    data = filter_record([0, 0.3], [1, -0.9], length=400, noise=0.1)
    least_squares = dk.fit(data, dictionary=dk.Identity(), ridge=0.0)
    model = dk.fit(data, dictionary=dk.Identity())
    assert least_squares.operator[1, 1] < 0.87
    assert_allclose(model.operator[1, 1], 0.9, atol=0.01)
    assert_allclose(model.noise, 0.1, rtol=0.1)
    test = filter_record([0, 0.3], [1, -0.9], length=600, noise=0.1, seed=1)
    outputs, inputs = (x[0].reshape(20, 30, 1) for x in (test.runs, test.controls))
    lower, upper = model.predict_interval(outputs[:, 0], 29, level=0.8, controls=inputs)
    assert_allclose(((lower < outputs) & (outputs < upper))[:, 1:].mean(), 0.8, atol=0.07)
    samples = model.sample_trajectories(outputs[:1, 0], 29, controls=inputs[:1], sample_count=500)
    assert_allclose(samples[0, :, 20:].std(axis=0).mean(), 0.1, rtol=0.15)


@pytest.fixture(scope="module")
def noisy_runs(filter_record):
    """The validation windows and the pairs of a slow second-order system with output noise."""
    data = filter_record([0, 0, 0.05], [1, -1.7, 0.72], length=300, noise=0.01)
    samples = ControlledSamples.from_trajectories(data, 5, 0, CPU)
    return FreeRuns.from_samples(samples, 8), samples.select_pairs(8, 1_000)


def test_refinement_lowers_free_run_error(noisy_runs):
    runs, indices = noisy_runs
    candidate = fit_one_step(
        Structure(Layout(1, InputWindow(1))), dk.Identity(), indices, runs, None
    )
    assert refine_candidate(candidate, runs, indices).score < 0.5 * candidate.score


def test_latent_state_recovers_hidden_pole(noisy_runs):
    candidate = LatentSearch(*noisy_runs, InputWindow(), 8, hidden_count=1).fit_polynomial(1)
    poles = np.sort(np.linalg.eigvals(candidate.flow_map.weights[1:3]).real)
    assert_allclose(poles, [0.8, 0.9], atol=0.03)


def test_fit_recovers_saturation(iterate_map):
    controls = np.random.default_rng(0).uniform(-1, 2, (1, 200, 1))
    model = dk.fit(data := iterate_map(lambda x, u: np.minimum(0.8 * x + u, 2), [[0]], controls))
    assert compute_free_run_error(model, data) < 1e-9
    assert "saturation at: 2" in repr(model)


def test_fit_reduces_many_channels(filter_record):
    source, gains = filter_record([0, 1], [1, -0.7], length=60), np.linspace(1, 2, 100)
    data = dk.Trajectories(source.runs[0] * gains + 3, dt=0.5, controls=source.controls[0])
    model = dk.fit(data)
    assert model.embedding.dimension == 1
    assert compute_free_run_error(model, data) < 1e-9


@pytest.mark.parametrize(
    ("build_controls", "message"),
    [
        (lambda u, y: np.column_stack([u, 0 * u + 2]), "u2 has one value"),
        (lambda u, y: np.column_stack([u, 3 * u + 1]), "u2 is a linear function of the states, u1"),
        (lambda u, y: (-0.37 * y).round(3), "feedback without excitation"),
    ],
)
def test_fit_rejects_control_without_excitation(build_controls, message):
    inputs = np.random.default_rng(0).normal(size=50)
    outputs = lfilter([0, 1], [1, -0.5], inputs)
    with pytest.raises(dk.DataError, match=message):
        dk.fit(dk.Trajectories(outputs, dt=1.0, controls=build_controls(inputs, outputs)), delays=0)


def test_fit_recovers_plant_in_closed_loop():
    dither, disturbances = np.random.default_rng(1).normal(size=(2, 400))
    outputs = lfilter([0, 1], [1, -0.4], 0.05 * dither + 0.1 * disturbances)
    data = dk.Trajectories(outputs, dt=1.0, controls=0.05 * dither - 0.5 * outputs)
    with pytest.warns(dk.AccuracyWarning, match="closed loop"):
        model = dk.fit(data)
    assert not model.has_feedthrough
    plant = model.to_state_space()
    assert_allclose([plant.A[1, 1], plant.B[1, 0]], [0.9, 1.0], atol=0.25)


@pytest.mark.parametrize(
    ("inputs", "first", "message"),
    [
        (np.sin(0.4 * np.arange(300)), 200, "one frequency"),
        (np.sin(0.4 * np.arange(60)), 0, "too few frequencies"),
        (1.0 * (np.arange(60) > 5), 0, "only one part"),
    ],
)
def test_fit_warns_of_poor_excitation(inputs, first, message):
    outputs = lfilter([0, 1], [1, -1.5, 0.7], inputs)
    with pytest.warns(dk.AccuracyWarning, match=message):
        dk.fit(dk.Trajectories(outputs[first:], dt=1.0, controls=inputs[first:]))


def test_fit_warns_if_controls_explain_nothing():
    outputs, inputs = np.random.default_rng(0).normal(size=(2, 100))
    with pytest.warns(dk.AccuracyWarning, match="explain little"):
        dk.fit(dk.Trajectories(outputs, dt=1.0, controls=inputs), dictionary=dk.Identity())


def test_predict_checks_controls(filter_record):
    model = dk.fit(filter_record([0, 1], [1, -0.5]))
    with pytest.raises(dk.ArgumentError, match=r"shape \(1, 4, 1\).*got None"):
        model.predict([[0.0]], 3)
    with pytest.raises(dk.DataError, match=r"shape \(1, 4, 1\).*got shape \(1, 3, 1\)"):
        model.predict([[0.0]], 3, controls=np.zeros((1, 3, 1)))
    with pytest.raises(dk.DataError, match="finite"):
        model.predict([[0.0]], 3, controls=[0, np.nan, 0, 0])
    with pytest.warns(dk.OutOfDistributionWarning, match="u from -0.99"):
        assert_allclose(model.predict([[0.0]], 1, controls=[5, 0]).ravel(), [0, 5], atol=1e-9)
    assert model.predict(torch.zeros(2, 1), 0, controls=[0.0]).shape == (2, 1, 1)
