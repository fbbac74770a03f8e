"""The stated errors of rates cover the actual ones, and are not much larger."""

import numpy as np
import pytest
from benchmarks.faults_calibration import measure_rate_errors, simulate_colored_focus

import deepkoop as dk


@pytest.mark.parametrize("case", ["stiff node through sinh", "two wells through a curved sensor"])
def test_rate_errors_measure_bias_on_noise_free_data(case):
    actual, stated = measure_rate_errors(case, seed=0)
    assert actual.min() > 1e-4
    assert stated == pytest.approx(actual, rel=0.3)


def test_rates_are_unbiased_under_colored_noise():
    basins = dk.find_basins(simulate_colored_focus(seed=0), delays=0)
    (attractor,) = basins.attractors
    actual = np.abs(attractor.rates - [-0.3 + 2j, -0.3 - 2j])
    assert (actual < np.minimum(3 * attractor.rate_errors, 0.015)).all()
    assert (attractor.rate_errors < 0.03).all()
    assert basins.model.noise == pytest.approx([0.1, 0.1], rel=0.15)
