import numpy as np
import pytest

import deepkoop as dk
from deepkoop.api.compare import distance_matrix
from deepkoop.systems import Linear, VanDerPol

FOCUS = VanDerPol(reverse=True)


def iterate_matrix(matrix, states, steps=10):
    powers = [np.linalg.matrix_power(np.array(matrix), step).T for step in range(steps)]
    return dk.Trajectories(np.stack([states @ power for power in powers], axis=1), dt=1.0)


@pytest.mark.parametrize("states", [np.ones((1, 2)), np.random.default_rng(0).normal(size=(8, 2))])
@pytest.mark.filterwarnings("ignore:.*too few to split")
def test_compare_gives_zero_for_similar_matrices(states):
    a, b = (
        iterate_matrix([[0.9, 0], [0, 0.5]], states),
        iterate_matrix([[0.9, 5], [0, 0.5]], states),
    )
    comparison = dk.compare(a, b)
    assert comparison.distance < 1e-9
    assert sorted(np.exp([p.source.real for p in comparison.paired])) == pytest.approx([0.5, 0.9])


def test_distance_matrix_separates_conjugacy_classes(simulate_data, transform_states):
    data_sets = [
        simulate_data(FOCUS, 0.5),
        simulate_data(FOCUS, 0.5, transform=transform_states, dt=0.07),
    ]
    data_sets.append(simulate_data(VanDerPol(mu=0.9, reverse=True), 0.5))
    matrix = distance_matrix(data_sets).matrix
    gap = abs(complex(-0.5, 0.75**0.5) - complex(-0.45, 0.7975**0.5)) / 2
    np.testing.assert_allclose(matrix, [[0, 0, gap], [0, 0, gap], [gap, gap, 0]], atol=1e-6)


def test_compare_recovers_eigenvalues_from_one_nonlinear_sensor(simulate_data):
    sensor = simulate_data(
        FOCUS, 0.5, transform=lambda x: np.exp(x[..., :1] / 2), count=30, steps=60
    )
    comparison = dk.compare(simulate_data(FOCUS, 0.5), sensor)
    assert comparison.distance < 1e-3
    assert not comparison.unpaired_target


def test_compare_pairs_only_shared_modes():
    def simulate_oscillations(frequencies, dt):
        times = np.arange(0, 0.1, dt)[:, None]
        waves = np.exp(-30 * times) * np.cos(2 * np.pi * np.array(frequencies) * times)
        return dk.Trajectories(waves.sum(axis=1), dt)

    comparison = dk.compare(
        simulate_oscillations([210, 570], 2e-4), simulate_oscillations([210, 930], 1e-4)
    )
    rate_groups = (
        [p.source for p in comparison.paired],
        comparison.unpaired_source,
        comparison.unpaired_target,
    )
    highest = [max(rate.imag for rate in rates) / (2 * np.pi) for rates in rate_groups]
    assert highest == pytest.approx([210, 570, 930])


def test_compare_reports_time_ratio(simulate_data):
    data = simulate_data(FOCUS, 0.5, count=20)
    comparison = dk.compare(data, dk.Trajectories(data.runs, dt=0.4), rescale_time=True)
    assert comparison.time_ratio == pytest.approx(4)
    assert comparison.distance < 1e-9


def test_compare_returns_nan_without_principal_eigenvalues(simulate_data):
    undamped = simulate_data(Linear([[0, 1], [-1, 0]]), 1.5, count=20, steps=60)
    with pytest.warns(dk.AccuracyWarning, match="no principal eigenvalues in the target"):
        comparison = dk.compare(simulate_data(Linear([[-1]]), 1), undamped)
    assert np.isnan(comparison.distance)
