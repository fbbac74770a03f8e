"""Recognition and declaration of angles in ``Trajectories``."""

import math
import tracemalloc
from itertools import accumulate

import numpy as np
import pytest
import torch

import deepkoop as dk
from deepkoop.data.angles import Angle, wrap_angles
from deepkoop.data.splitting import split_trajectories

TIMES = np.arange(600)
NOISE = np.random.default_rng(0).standard_normal(600)
RANGES = [(-math.pi, math.tau), (0.0, math.tau), (-180.0, 360.0), (0.0, 360.0)]


def iterate_map(function, initial):
    return np.array(list(accumulate(TIMES, lambda x, _: function(x), initial=initial)))


# In turns, from the cut.
ANGLES = {
    "rotor": 0.013 * TIMES,
    "fast_rotor": -0.27 * TIMES,
    "rotor_with_eight_samples_per_turn": TIMES / 8 + 0.01,
    "one_crossing": 0.9 + 0.0003 * TIMES,
    "damped_oscillation": 0.2 * np.exp(-0.01 * TIMES) * np.cos(0.5 * TIMES),
    "noise_at_cut": 0.01 * NOISE,
    "noisy_rotor": 0.013 * TIMES + 0.02 * NOISE,
    "quantized": np.round(64 * 0.3 * np.sin(0.05 * TIMES)) / 64,
    "snapshot_pairs": np.linspace(0, 1, 300)[:, None, None] + [[0.0], [0.05]],
}
# From 0 to 1. They are scaled to fill each range, which is the hardest case.
NON_ANGLES = {
    **{f"logistic_{r}": iterate_map(lambda x, r=r: r * x * (1 - x), 0.3) for r in (3.83, 3.9, 4)},
    "tent": iterate_map(lambda x: 1.99 * min(x, 1 - x), 0.3),
    "alternating": 0.5 + 0.5 * (-0.9) ** TIMES,
    "alternating_transients": 0.5
    + np.linspace(-0.5, 0.5, 20)[:, None, None] * (-0.5) ** TIMES[:, None],
    "logistic_transient": iterate_map(lambda x: 3.03 * x * (1 - x), 0.95),
    "slowly_decaying_alternating": 0.5 + 0.49 * (-0.9999) ** TIMES,
    "uniform_noise": np.random.default_rng(0).random(600),
    "gaussian_noise": 0.5 + NOISE / 7,
    "outlier": np.where(TIMES == 300, 0.99, 0.1 + 0.01 * NOISE),
    "square_wave": 0.02 + 0.96 * (TIMES // 50 % 2) + 0.001 * NOISE,
    "two_levels": 1.0 * (TIMES // 50 % 2),
    "reset": 0.01 * TIMES % 0.95,
    "smooth": 0.5 + 0.5 * np.sin(0.1 * TIMES),
    **{f"coarse_sine_{step}": 0.5 + 0.5 * np.sin(step * TIMES) for step in (1.1, 1.6, 2.2, 3.1)},
}


@pytest.mark.parametrize("name", ANGLES)
def test_wrapped_angle_is_recognized_with_its_range(name):
    for low, period in RANGES:
        values = (low + period * (ANGLES[name] % 1)).astype(np.float32)
        (angle,) = dk.Trajectories(values, dt=1).angles
        assert (angle.low, angle.period) == (low, period)


@pytest.mark.parametrize("name", NON_ANGLES)
def test_signal_without_wrapping_is_not_recognized(name):
    for low, period in RANGES:
        assert dk.Trajectories(low + period * NON_ANGLES[name], dt=1).periods == {}


def test_noise_added_after_wrapping_is_recognized():
    assert dk.Trajectories(5 * TIMES % 360 + 2 * NOISE, dt=1).periods == {"x1": 360}


def test_boundary_between_trajectories_is_not_a_jump():
    runs = [np.linspace(0, 359, 360), np.linspace(0, 100, 101)]
    assert dk.Trajectories(runs, dt=1).periods == {}


def test_summary_lists_angles_with_ranges():
    values = np.column_stack([7 * TIMES % 360, NOISE, np.angle(np.exp(0.1j * TIMES))])
    summary = repr(dk.Trajectories(values, dt=1, names=["yaw", "speed", "phase"]))
    assert summary.endswith("dt=1, angles: yaw in [0, 360), phase in [-3.142, 3.142))")


@pytest.mark.parametrize(
    ("periods", "expected"),
    [
        (None, {"a": 360}),
        (False, {}),
        ({}, {}),
        ({"b": 24}, {"b": 24}),
        ({0: "degrees", "b": "radians"}, {"a": 360, "b": math.tau}),
    ],
)
def test_periods_argument_replaces_recognition(periods, expected):
    values = np.column_stack([7 * TIMES % 360, TIMES % 24])
    assert dk.Trajectories(values, 1, ["a", "b"], periods=periods).periods == expected


@pytest.mark.parametrize(
    "periods", [True, 360, ["x1"], {"y": 360}, {1: 360}, {"x1": 0}, {"x1": "turns"}, {"x1": None}]
)
def test_invalid_periods_raise_argument_error(periods):
    with pytest.raises(dk.ArgumentError, match="`periods"):
        dk.Trajectories(TIMES, dt=1, periods=periods)


def test_subsets_without_a_jump_keep_period_and_range():
    data = dk.Trajectories([7 * TIMES % 360, np.linspace(10, 100, 20)], dt=1)
    single = dk.Trajectories(np.linspace(350, 400, 100) % 360, dt=1)
    for subset in (data.select([1]), split_trajectories(single, seed=0)[1]):
        assert [(angle.low, angle.period) for angle in subset.angles] == [(0, 360)]


def test_cut_is_moved_into_gap_only_if_no_step_enters_it():
    oscillation = dk.Trajectories((10 + 50 * np.sin(0.1 * TIMES)) % 360, dt=1)
    assert oscillation.angles[0].cut == pytest.approx(190, abs=1)
    assert dk.Trajectories(45 * TIMES % 360, dt=1).angles[0].cut is None


def test_wrapping_stays_in_half_open_range_despite_rounding():
    values = torch.tensor([[-1e-20], [360.0], [-725.0], [0.1]], dtype=torch.float64)
    assert wrap_angles(values, (Angle(0, 360.0, 0.0),)).ravel().tolist() == [0, 0, 355, 0.1]


def test_recognition_does_not_load_memory_mapped_data(tmp_path):
    np.save(tmp_path / "angles.npy", np.arange(4_000_000).reshape(-1, 2) % 360.0)
    data = dk.Trajectories(np.load(tmp_path / "angles.npy", mmap_mode="r"), dt=1)
    tracemalloc.start()
    periods, peak_bytes = data.periods, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert periods == {"x1": 360, "x2": 360}
    assert peak_bytes < data.runs[0].nbytes / 4
