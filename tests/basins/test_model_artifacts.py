"""Labels and rates that belong to a model, and not to the system, are not reported."""

import numpy as np
import pytest
import torch

import deepkoop as dk
from deepkoop.systems import Linear, VanDerPol


def simulate_map(function):
    states = [np.linspace(-2, 2, 60)[:, None]]
    for _ in range(3):
        states.append(states[-1] + 0.1 * function(states[-1]))
    return dk.Trajectories(np.stack(states, axis=1), dt=1.0)


@pytest.mark.filterwarnings("ignore::deepkoop.AccuracyWarning")
def test_dictionary_that_misses_attractors_raises():
    data = simulate_map(lambda x: 0.6 * np.sin(3 * x) - x)
    with pytest.raises(dk.DeepKoopError, match=r"Identity\(\) is too small.*'point': 2"):
        dk.find_basins(data, dictionary=dk.Identity())


def test_better_fit_vetoes_labels_of_small_dictionary(tmp_path):
    data = simulate_map(lambda x: x - x**3 + 0.15 * np.sin(5 * x + 1))
    dk.save(dk.find_basins(data, dictionary=dk.Polynomials(3)), tmp_path / "basins.ckpt")
    basins = dk.load(tmp_path / "basins.ckpt")
    # The basins meet at -0.083, and the cubic's near 0.
    assert basins.saddles[0].point[0] > -0.02
    assert basins.assign([[-0.3], [-0.06], [0.3]]).tolist() == [0, -1, 1]


@pytest.mark.parametrize(
    ("matrix", "expected"),
    [([[-0.3, 2], [-2, -0.3]], [-0.3 + 2j, -0.3 - 2j]), ([[-0.3, 0], [0, -1.7]], [-0.3, -1.7])],
)
def test_delay_model_reports_no_harmonic_rates(simulate_random, matrix, expected):
    states = np.stack(simulate_random(Linear(matrix), [[-1, 1]] * 2, runs=20, steps=60).runs)
    signal = states.sum(axis=2, keepdims=True)
    data = dk.Trajectories(signal + 0.1 * signal**2, dt=0.1)
    (point,) = dk.find_basins(data, dictionary=dk.Identity(), delays=4).attractors
    assert len(point.limit_set.rates) == 5
    np.testing.assert_allclose(point.rates, expected, atol=1e-4)


def test_delay_model_reports_only_floquet_exponent_of_plane(simulate_random):
    states = np.stack(simulate_random(VanDerPol(), [[-2, 2]] * 2, runs=20, steps=60, dt=0.2).runs)
    data = dk.Trajectories(states[..., :1], dt=0.2)
    model = dk.fit(data, dictionary=dk.Polynomials(5), delays=3, rank=3)
    (cycle,) = dk.find_basins(data, model=model).attractors
    np.testing.assert_allclose(cycle.rates, [-1.0594], atol=0.02)


def test_attractor_that_explains_few_converging_trajectories_raises():
    class OneWell(dk.DiscreteDynamics):
        dt, support_points = 1.0, torch.linspace(-2, 2, 50, dtype=torch.float64)[:, None]

        def advance_states(self, states):
            return torch.where(states > 0, 1 + 0.8 * (states - 1), 1.5 * states)

    centers, offsets = np.repeat([1, -1], [3, 7]), np.linspace(-0.9, 0.9, 10)
    runs = centers[:, None] + offsets[:, None] * 0.8 ** np.arange(5)
    with pytest.raises(dk.DeepKoopError, match="70% of the trajectories slow down"):
        dk.find_basins(dk.Trajectories(runs[..., None], dt=1.0), model=OneWell())
