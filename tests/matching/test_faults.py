"""Inputs on which a distance or a map can be confidently wrong."""

import numpy as np
import pytest
from benchmarks import faults_maps as faults

import deepkoop as dk
from deepkoop.systems import Linear


def simulate_nodes(first, second, sensor=np.asarray):
    rng = np.random.default_rng(0)
    a = faults.simulate_data(first, "node", rng)
    return a, faults.simulate_data(second, "node", rng, sensor)


@pytest.mark.parametrize("name", faults.CASES)
def test_case_gives_expected_result(name):
    assert faults.CASES[name](0)


@pytest.mark.parametrize("system", [faults.JORDAN, faults.NODE])
def test_compare_gives_zero_for_equal_normal_forms(system):
    comparison = dk.compare(*simulate_nodes(system, system, lambda x: x + 0.2 * x[..., ::-1] ** 2))
    assert comparison.distance < 0.01
    assert "appear to be conjugate" in comparison.verdict


@pytest.mark.parametrize("trajectory_count", [1, 10])
def test_compare_ignores_harmonics_of_exactly_linear_model(trajectory_count):
    initial_conditions = np.random.default_rng(0).uniform(-1, 1, (trajectory_count, 2))
    data = dk.simulate(faults.FOCUS, initial_conditions, dt=0.03, steps=400)
    x, y = np.stack(data.runs).transpose(2, 0, 1)
    monomials = dk.Trajectories(np.stack([x, y, x * x, x * y, y * y], axis=-1), data.dt)
    assert dk.compare(data, monomials).distance < 1e-6


def test_match_rejects_jordan_block_against_diagonal():
    pins = np.array([[0.4, 0.2], [-0.1, 0.4]])
    with pytest.raises(dk.NotConjugateError, match="only the target has a Jordan block"):
        dk.match(*simulate_nodes(faults.STAR, faults.JORDAN), pins=(pins, pins))


def test_distance_matrix_keeps_cause_of_nan_in_checkpoint(tmp_path):
    rng = np.random.default_rng(0)
    systems = {"focus": faults.FOCUS, "saddle": Linear([[0.3, 0], [0, -1]])}
    data_sets = {name: faults.simulate_data(x, "focus", rng) for name, x in systems.items()}
    with pytest.warns(dk.AccuracyWarning, match="saddle.*No attractor"):
        dk.save(dk.distance_matrix(data_sets), tmp_path / "distances.ckpt")
    distances = dk.load(tmp_path / "distances.ckpt")
    assert np.isnan(distances.matrix).tolist() == [[False, True], [True, True]]
    assert "No attractor" in distances.causes[0]
