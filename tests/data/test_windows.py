import tracemalloc

import numpy as np
import pytest

import deepkoop as dk
from deepkoop.data import windows
from deepkoop.data.window_split import WindowSplit


@pytest.mark.parametrize("max_values", [0, 10**6])
def test_windows_stay_within_trajectories_and_align_controls(monkeypatch, max_values):
    monkeypatch.setattr(windows, "MAX_CONCATENATED_VALUES", max_values)
    runs = [100 * length + np.arange(length, dtype=float)[:, None] for length in (2, 3, 6, 8)]
    data = dk.Trajectories(runs, dt=1.0, controls=[-run for run in runs])
    sampler = windows.WindowSampler(data, delays=1, horizon=3)
    batch = sampler.read_batch(np.arange(len(sampler)))
    assert batch.observations[:, 0, 0].tolist() == [300, 600, 601, 800, 801, 802, 803]
    assert batch.mask.sum(dim=1).tolist() == [3, 5, 5, 5, 5, 5, 5]
    assert (batch.observations[..., 0].diff() == batch.mask[:, 1:]).all()
    assert (batch.controls == -batch.observations).all()


@pytest.mark.parametrize("dimension", [2, 30])
def test_stationary_tail_does_not_fill_batches(dimension):
    states = 0.9 ** np.arange(5_000)[:, None] * np.linspace(1, 2, dimension)
    sampler = windows.WindowSampler(dk.Trajectories(states, dt=1.0), delays=0, horizon=2)
    starts = sampler.read_batch(np.arange(len(sampler))).observations[:, 0, 0]
    assert len(sampler) < 100
    assert (starts > 0.1).sum() == (states[:, 0] > 0.1).sum()


def test_memory_mapped_video_is_not_loaded(tmp_path):
    video = np.lib.format.open_memmap(tmp_path / "video.npy", "w+", np.uint8, (4, 3000, 64, 64))
    video[:, :, 0, 0] = np.arange(3000) % 251
    tracemalloc.start()
    sampler = windows.WindowSampler(dk.Trajectories(video, dt=1.0), delays=0, horizon=4)
    batch = sampler.read_batch(sampler.space_indices(8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.observations.shape == (8, 5, 64, 64)
    assert (batch.observations[..., 0, 0].diff() % 251 == 1).all()
    assert peak < video.nbytes / 3


@pytest.mark.parametrize(
    ("step", "length", "expected"), [(1, 400, 10), (0.04, 400, 25), (0.04, 8, 7)]
)
def test_default_horizon_follows_time_scale(step, length, expected):
    phases = np.linspace(0, 2 * np.pi, 20, endpoint=False)[:, None] + step * np.arange(length)
    data = dk.Trajectories(1e3 * np.stack([np.sin(phases), np.cos(phases)], axis=-1), dt=1.0)
    assert WindowSplit(data, None, 0, None, 0).horizon == pytest.approx(expected, abs=1)
