"""Comparing systems by their slow eigenvalues and their Lyapunov exponents."""

import numpy as np
import pytest

import deepkoop as dk


def simulate_henon_map(b, seed):
    states = [np.random.default_rng(seed).uniform(-0.2, 0.2, (20, 2))]
    for _ in range(60):
        x, y = states[-1].T
        states.append(np.column_stack([1 - 1.4 * x**2 + y, b * x]))
    return dk.Trajectories(np.stack(states, axis=1), dt=1.0)


def test_compare_pairs_slow_eigenvalues(well_data, well_model, double_well):
    warped = dk.Trajectories(np.sinh(double_well(0.6, seed=1)), dt=0.25)
    same = dk.compare(well_data, warped, models=(well_model, None))
    assert same.distance < 0.05
    assert "slow eigenvalues agree, which is necessary" in same.verdict
    hotter = dk.Trajectories(double_well(0.8, seed=1), dt=0.25)
    different = dk.compare(well_data, hotter, models=(well_model, None))
    assert different.distance > 0.15
    assert different.unpaired_source


def test_stochastic_against_deterministic_system_is_undecided(well_data, well_model):
    decay = dk.Trajectories(0.9 ** np.arange(50), dt=0.25)
    comparison = dk.compare(well_data, decay, models=(well_model, None))
    assert np.isnan(comparison.distance)
    assert "Only one system has strong process noise" in comparison.verdict


def test_compare_pairs_lyapunov_exponents():
    data_sets = simulate_henon_map(0.3, 0), simulate_henon_map(0.3, 1)
    models = [dk.fit(data, dictionary=dk.Polynomials(2), ridge=0.0) for data in data_sets]
    comparison = dk.compare(*data_sets, models=tuple(models))
    # The exponents sum to the logarithm of the Jacobian's constant determinant.
    expected = [0.419, np.log(0.3) - 0.419]
    assert [pair.source for pair in comparison.paired] == pytest.approx(expected, abs=0.01)
    assert "Lyapunov exponents agree, which is necessary" in comparison.verdict
