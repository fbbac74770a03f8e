"""Fits with a given dictionary and ridge."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import deepkoop as dk
from deepkoop.estimation.statistics import MIN_PROBE_SIZE
from deepkoop.numerics.tensors import MAX_BLOCK_ROWS
from deepkoop.systems import Duffing, Quadratic, random_starts

CENTERS = random_starts([[-2, 2]] * 2, 40, seed=1)


@pytest.fixture(scope="module")
def duffing():
    return dk.simulate(Duffing(), random_starts([[-2, 2]] * 2, 30), dt=0.1, steps=400)


def lift_all_pairs(model, data):
    states = np.concatenate([run[:-1] for run in data.runs])
    next_states = np.concatenate([run[1:] for run in data.runs])
    return model.lift(states), model.lift(next_states)


@pytest.mark.parametrize("width", [0.5, 2.0], ids=["narrow", "ill-conditioned"])
def test_streamed_fit_equals_dense_solve(duffing, width):
    model = dk.fit(duffing, dictionary=dk.RBF(CENTERS, width), ridge=0.0)
    features, next_features = lift_all_pairs(model, duffing)
    dense = np.linalg.lstsq(features, next_features, rcond=None)[0]
    assert_allclose(features @ model.operator, features @ dense, atol=1e-6)


def test_ridge_penalizes_only_nonlinear_weights(duffing):
    model = dk.fit(duffing, dictionary=dk.RBF(CENTERS, 0.5), ridge=1e-3)
    features, next_features = lift_all_pairs(model, duffing)
    penalty = 1e-3 * len(features) * np.diag([0] * 3 + [1] * 40)
    expected = np.linalg.solve(features.T @ features + penalty, features.T @ next_features)
    assert_allclose(model.operator, expected, atol=1e-8)


def test_residuals_equal_eigenfunction_errors(duffing):
    model = dk.fit(duffing, dictionary=dk.RBF(CENTERS, 0.7), ridge=1e-8)
    values, next_values = (
        rows @ model.spectrum.vectors.numpy() for rows in lift_all_pairs(model, duffing)
    )
    errors = np.sqrt(
        np.mean(np.abs(next_values - model.spectrum.multipliers * values) ** 2, axis=0)
    )
    assert_allclose(np.mean(np.abs(values) ** 2, axis=0), 1)
    assert_allclose(model.spectrum.residuals, errors, rtol=0.01, atol=1e-7)


def test_modes_reconstruct_state(duffing):
    model = dk.fit(duffing, dictionary=dk.Monomials(3), ridge=0.0)
    assert_allclose(model.eigenfunctions(CENTERS) @ model.modes, CENTERS, atol=1e-9)


def test_exact_eigenfunctions_are_trusted_and_first():
    data = dk.simulate(Quadratic(), random_starts([[-1, 1]] * 2, 500), dt=0.1, steps=2)
    spectrum = dk.fit(data, dictionary=dk.Monomials(4), ridge=0.0).spectrum
    exact = spectrum.residuals < 1e-7
    assert_allclose(spectrum.rates[exact], [0, -0.7, -1, -2], atol=1e-7)
    assert spectrum.trusted[exact].all()
    assert not spectrum.trusted.all()
    assert (np.diff(spectrum.trusted.astype(int)) <= 0).all()


def test_interpolating_fit_trusts_no_mode():
    data = dk.Trajectories(np.random.default_rng(0).normal(size=(4, 3)), dt=1)
    assert not dk.fit(data, dictionary=dk.Identity(), ridge=1e-3).spectrum.trusted.any()


def test_spurious_growth_warns():
    run = np.append(np.random.default_rng(0).normal(size=200) * 1e-3, [1, 2.5, 0.5, 4, 9])
    with pytest.warns(dk.SpuriousGrowthWarning, match="growth that the data do not show"):
        dk.fit(dk.Trajectories(run, dt=1), dictionary=dk.Identity(), ridge=0.0)


def test_output_matrix_recovers_state_missing_from_dictionary():
    run = np.column_stack([0.9 ** np.arange(10), 0.5 ** np.arange(10)])
    mixtures = dk.Custom(lambda x: x + 3 * x.flip(1), constant=False, state=False)
    model = dk.fit(dk.Trajectories(run, dt=1), dictionary=mixtures, ridge=0.0)
    for linear in (False, True):
        assert_allclose(model.predict(run[:1], 9, linear=linear)[0], run, atol=1e-12)


def test_update_equals_single_fit(duffing):
    options = {"dictionary": dk.RBF(CENTERS, 0.7), "ridge": 1e-6}
    updated = dk.fit(duffing.select(range(20)), **options).update(duffing.select(range(20, 30)))
    assert_allclose(updated.operator, dk.fit(duffing, **options).operator, atol=1e-7)


def test_update_raises_for_other_time_step(duffing):
    model = dk.fit(duffing, dictionary=dk.Identity(), ridge=0.0)
    with pytest.raises(dk.DataError, match=r"dt 0\.1 and these data have dt 0\.2"):
        model.update(dk.Trajectories(duffing.runs, 0.2, duffing.names))


def test_samples_are_lifted_once_in_bounded_blocks():
    sizes = []

    def compute_squares(points):
        sizes.append(len(points))
        return points**2

    angles = 0.1 * np.arange(200_000)
    data = dk.Trajectories(np.column_stack([np.cos(angles), np.sin(angles)]), dt=1)
    dk.fit(data, dictionary=compute_squares, ridge=0.0)
    assert max(sizes) <= 2 * MAX_BLOCK_ROWS
    assert 200_000 <= sum(sizes) < 200_200 + MIN_PROBE_SIZE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ridge": -1}, "`ridge` must be a finite non-negative number; got -1"),
        ({"delays": 1.5}, "`delays` must be an integer"),
        ({"dictionary": dk.RBF}, "`dictionary` must be an instance"),
        ({"dictionary": dk.RBF(np.zeros((3, 5)), 1.0)}, "made for 5 states and is given 2"),
        ({"dictionary": lambda x: x.log(), "ridge": 0.0}, "gives NaN or overflows"),
    ],
)
def test_invalid_arguments_raise_value_error(duffing, options, message):
    with pytest.raises(ValueError, match=message):
        dk.fit(duffing, **options)


@pytest.mark.parametrize("width", [0.5, 3.0], ids=["independent", "nearly dependent"])
def test_long_stream_matches_direct_solve(width):
    starts = np.random.default_rng(0).uniform(-2, 2, (300, 2))
    data = dk.simulate(dk.systems.Duffing(), starts, dt=0.1, steps=50)
    dictionary = dk.RBF(starts[:40], width)
    lifted = dictionary(np.stack(data.runs))
    features, next_features = (part.reshape(-1, 43) for part in (lifted[:, :-1], lifted[:, 1:]))
    expected = features @ np.linalg.lstsq(features, next_features, rcond=1e-13)[0]
    operator = dk.fit(data, dictionary=dictionary, ridge=0.0).operator
    assert_allclose(features @ operator, expected, atol=1e-7)


@pytest.mark.parametrize("delays", [0, 3])
def test_support_points_cover_transients_with_whole_windows(delays):
    starts = np.linspace(-1, 1, 40)[:, None]
    data = dk.Trajectories([start * 0.5 ** np.arange(2000.0).clip(max=99) for start in starts], 1)
    points = dk.fit(data, dictionary=dk.Identity(), ridge=0.0, delays=delays).support_points.numpy()
    assert points.min() < -0.9
    assert points.max() > 0.9
    assert_allclose(points[:, 1:], points[:, :-1] / 2, atol=1e-20)
