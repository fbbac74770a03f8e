"""Small inputs with closed-form answers."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import deepkoop as dk

STEPS = np.arange(30)
HALVING = [np.array([8.0, 4, 2, 1]), np.array([100, 50, 25, 12.5])]


def fit_dmd(runs, dt=1.0, constant=False, **options):
    data = dk.Trajectories(runs, dt=dt)
    return dk.fit(data, dictionary=dk.Identity(constant=constant), ridge=0.0, **options)


def simulate_linear_map(matrix, count=12, steps=10):
    states = [np.random.default_rng(0).normal(size=(count, len(matrix)))]
    for _ in range(steps):
        states.append(states[-1] @ np.transpose(matrix))
    return np.stack(states, axis=1)


def get_nonunit_multipliers(model):
    """Return the multipliers other than the constant's, in increasing order."""
    return np.sort_complex(np.delete(model.spectrum.multipliers, model.spectrum.unit_multipliers()))


@pytest.mark.parametrize("runs", [HALVING, np.array(HALVING)[..., None]], ids=["list", "array"])
def test_pairs_do_not_span_trajectories(runs):
    model = fit_dmd(runs)
    assert model.statistics.pair_count == 6
    assert_allclose(model.spectrum.multipliers, [0.5])


def test_delay_windows_do_not_span_trajectories():
    model = fit_dmd(HALVING, delays=1)
    assert model.statistics.pair_count == 4
    assert_allclose(model.spectrum.multipliers, [0.5])


def test_ragged_trajectories_are_not_padded():
    model = fit_dmd([3.0 * 0.5 ** np.arange(length) for length in (3, 7, 20)])
    assert model.statistics.pair_count == 27
    assert_allclose(model.spectrum.multipliers, [0.5])


def test_short_trajectory_is_named_and_skipped():
    with pytest.warns(dk.DataWarning, match="Skipping trajectory 1:"):
        model = fit_dmd([0.9 ** np.arange(length) for length in (100, 3, 100)], delays=5)
    assert model.statistics.pair_count == 2 * 94


def test_too_few_samples_error_gives_both_counts():
    with pytest.raises(dk.DataError, match=r"4 samples.*7 samples for 5 delays"):
        dk.fit(dk.Trajectories(HALVING[0], dt=1), delays=5)


@pytest.mark.parametrize("search", [False, True], ids=["plain", "default"])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([0.9**STEPS, 2 * 0.9**STEPS], [0.9]),
        ([0.9**STEPS, np.full(30, 3.3)], [0.9]),
        ([0.9**STEPS, np.zeros(30)], [0.9]),
        ([1e-6 * 0.9**STEPS, 1e6 * 0.5**STEPS], [0.5, 0.9]),
        ([1e6 + 0.9**STEPS, 0.5**STEPS], [0.5, 0.9]),
    ],
    ids=["dependent", "constant", "zero", "scales", "offset"],
)
def test_fit_is_invariant_to_rank_and_scale(columns, expected, search):
    run = np.column_stack(columns)
    model = dk.fit(dk.Trajectories(run, dt=1)) if search else fit_dmd(run, constant=True)
    assert_allclose(get_nonunit_multipliers(model), expected, atol=1e-7)
    for linear in (False, True):
        errors = model.predict(run[:1], 29, linear=linear)[0] - run
        assert (np.abs(errors) <= 1e-6 * np.ptp(run, axis=0) + 1e-12).all()


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_other_dtypes_give_float64_results(dtype):
    forecast = fit_dmd(HALVING[0].astype(dtype)).predict(np.array([[8]], dtype=dtype), 3)
    assert forecast.dtype == np.float64
    assert_allclose(forecast[0, :, 0], [8, 4, 2, 1])


def test_rotation_gives_real_forecasts_and_frequency():
    run = np.column_stack([np.cos(0.3 * STEPS), np.sin(0.3 * STEPS)])
    model = fit_dmd(run, dt=0.1)
    forecast = model.predict(run[:1], 29, linear=True)
    assert forecast.dtype == np.float64
    assert_allclose(forecast[0], run, atol=1e-12)
    assert_allclose(model.spectrum.frequencies, 3 / (2 * np.pi))


def test_rate_is_per_unit_time():
    assert_allclose(fit_dmd(0.9**STEPS, dt=0.1).spectrum.rates, [-1.0536], atol=1e-4)


def test_negative_multiplier_alternates_and_has_rate():
    model = fit_dmd((-0.5) ** STEPS)
    assert_allclose(model.spectrum.rates, [np.log(0.5) + np.pi * 1j])
    assert_allclose(model.predict([[1.0]], 3)[0, :, 0], [1, -0.5, 0.25, -0.125])


def test_eigenfunctions_are_not_transposed():
    matrix = np.array([[0.9, 1], [0, 0.5]])
    model = fit_dmd(simulate_linear_map(matrix))
    coefficients = model.eigenfunctions(np.eye(2))
    assert_allclose(model.operator, matrix.T, atol=1e-12)
    assert_allclose(coefficients / coefficients[1], [[0.4, 0], [1, 1]], atol=1e-12)


def test_growing_multiplier_is_not_unit_multiplier():
    spectrum = fit_dmd(simulate_linear_map(np.diag([1.02, 1, 1, 0.5]))).spectrum
    assert_allclose(spectrum.multipliers[spectrum.unit_multipliers()], [1, 1])


@pytest.mark.parametrize("samples", [40, 500])
def test_cosine_gives_frequency_without_decay(samples):
    model = dk.fit(dk.Trajectories(np.cos(0.2 * np.arange(samples)), dt=0.1))
    assert_allclose(np.log(get_nonunit_multipliers(model)) / 0.1, [-2j, 2j], atol=1e-8)


def test_predict_uses_only_end_of_history():
    forecast = fit_dmd(HALVING).predict(np.array([[[3.0], [77], [8]]]), 3)
    assert_allclose(forecast[0, :, 0], [8, 4, 2, 1])


def test_overflow_warning_names_step():
    with pytest.warns(dk.InstabilityWarning, match="first at step 309"):
        fit_dmd(10.0 ** np.arange(8)).predict([[1.0]], 400)


def test_out_of_distribution_warning_names_rows():
    with pytest.warns(dk.OutOfDistributionWarning, match="Initial conditions 1, 3 lie far outside"):
        fit_dmd(HALVING).predict([[8], [1e4], [50], [-1e3]], 1)


def test_transposed_data_raise_before_allocation():
    data = dk.Trajectories(np.random.default_rng(0).normal(size=(6, 10_000)), dt=1)
    with pytest.raises(dk.DeepKoopError, match="transpose"):
        dk.fit(data, dictionary=dk.Monomials(2))


def test_too_many_states_or_delays_raise():
    with pytest.raises(dk.DataError, match="at most 50,000"):
        dk.Trajectories(np.zeros((2, 60_000)), dt=1)
    with pytest.raises(dk.DeepKoopError, match="Use fewer delays"):
        dk.fit(dk.Trajectories(np.sin(np.arange(20_000)), dt=1), delays=6_000)


def test_too_few_samples_give_unvalidated_linear_model():
    with pytest.warns(dk.AccuracyWarning, match="linear and unvalidated"):
        model = dk.fit(dk.Trajectories(HALVING, dt=1))
    assert model.validation is None
    assert "unvalidated" in repr(model)
    assert_allclose(get_nonunit_multipliers(model), [0.5])


def test_predict_is_differentiable_for_tensors():
    start = torch.tensor([[8.0]], requires_grad=True)
    for linear in (False, True):
        end = fit_dmd(HALVING).predict(start, 3, linear=linear)[0, -1, 0]
        assert torch.autograd.grad(end, start)[0].item() == pytest.approx(0.125)
