"""An attractor is reported only on evidence of attraction."""

import numpy as np
import pytest
import torch
from benchmarks.faults_attractors import CASES

import deepkoop as dk

BOUNDS = [[-2, 2], [-2, 2]]


@pytest.mark.filterwarnings("ignore::deepkoop.DeepKoopWarning")
@pytest.mark.parametrize("name", [name for name in CASES if "0.42" not in name])
def test_find_basins_gives_expected_result_on_fault_case(name):
    result = CASES[name].compute_result(seed=0)
    assert CASES[name].is_expected(result), result


def test_find_basins_raises_on_white_noise():
    data = dk.Trajectories(np.random.default_rng(0).normal(size=(20, 50, 2)), dt=1.0)
    with pytest.raises(dk.DeepKoopError, match="process noise"):
        dk.find_basins(data, dictionary=dk.Identity())


def test_accuracy_of_single_attractor_counts_trajectories_that_do_not_converge(simulate_random):
    converging = simulate_random({"x": "-x", "y": "-y"}, BOUNDS, runs=16)
    circling = simulate_random({"x": "y", "y": "-x"}, [[1, 2], [1, 2]], runs=4)
    data = dk.Trajectories([*converging.runs, *circling.runs], dt=0.1)
    basins = dk.find_basins(data, model=dk.fit(converging, dictionary=dk.Identity()))
    assert len(basins.attractors) == 1
    assert basins.accuracy == pytest.approx(0.8)


def test_atlas_reports_steady_state_that_its_model_cannot_represent(simulate_random, wells):
    first = simulate_random(wells, [[0.7, 1.3], [-2, 2]], runs=10, noise=0.01)
    atlas = dk.Atlas(first, dictionary=dk.Identity())
    other = dk.simulate(wells, [[-0.3, 1.5]], dt=0.1, steps=150, noise=0.01)
    assert atlas.add(other) == ["new regime"]
    np.testing.assert_allclose([x.location for x in atlas.regimes], [[1, 0], [-1, 0]], atol=0.1)


class SlowPassage(dk.DiscreteDynamics):
    """A point at 1, and a passage at -1 that takes 1,600 steps."""

    dt, support_points = 1.0, torch.linspace(-2, 2, 200, dtype=torch.float64)[:, None]

    def advance_states(self, states):
        return states + 0.1 * (1 - states) * ((states + 1) ** 2 + 1e-4)


@pytest.mark.filterwarnings("ignore::deepkoop.AccuracyWarning")
@pytest.mark.parametrize(("step_error", "expected"), [(0.0, [1]), (0.01, [-1, 1])])
def test_stay_is_attraction_only_if_it_outlasts_model_accuracy(step_error, expected):
    model, decay = SlowPassage(), 0.92 ** np.arange(500)
    model.step_error = step_error
    runs = [1 + offset * decay for offset in np.linspace(-1, 1, 8)] + [-1 - decay]
    basins = dk.find_basins(dk.Trajectories(runs, dt=1.0), model=model)
    np.testing.assert_allclose([x.location[0] for x in basins.attractors], expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore::deepkoop.AccuracyWarning")
def test_short_stay_that_model_misses_is_no_attractor():
    model, steps = SlowPassage(), np.arange(8)
    model.advance_states = lambda states: 0.9 * states
    runs = [offset * 0.9**steps for offset in np.linspace(-2, 1, 10)] + [1.5 + 0.5 * 0.01**steps]
    data = dk.Trajectories(np.array(runs)[..., None], dt=1.0)
    assert len(dk.find_basins(data, model=model).attractors) == 1
