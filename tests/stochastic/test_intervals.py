"""Forecast intervals and samples: their coverage, shapes and argument checks."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from scipy.stats import norm

import deepkoop as dk

CHECKPOINTS = Path(__file__).parents[1] / "checkpoints" / "version_1"


def measure_coverage(model, windows, steps, level=0.9):
    lower, upper = model.predict_interval(windows[:, :-steps], steps, level=level)
    targets = windows[:, -steps:]
    return ((lower[:, 1:] <= targets) & (targets <= upper[:, 1:])).mean(axis=(0, 2))


def simulate_noisy_spiral(count, steps, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(count, 2)).view(complex) * np.exp((-0.03 + 0.3j) * np.arange(steps))
    return rng.normal(np.stack([values.real, values.imag], axis=-1), 0.03)


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_double_well_intervals_cover_new_data(well_model, double_well, level):
    coverage = measure_coverage(well_model, double_well(0.6, (600, 12, 1), seed=5), 12, level)
    assert coverage[[0, 11]] == pytest.approx([level] * 2, abs=0.06)


def test_samples_are_bimodal(well_model):
    final = well_model.sample_trajectories([[1.0]], 200, sample_count=500)[0, :, -1, 0]
    assert np.mean(final > 0) == pytest.approx(0.5, abs=0.08)
    assert np.mean(np.abs(final) < 0.3) < 0.15


def test_plain_fit_intervals_match_autoregression():
    states = lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=20_000))
    model = dk.fit(dk.Trajectories(states, dt=1.0), dictionary=dk.Identity(), ridge=0.0)
    lower, upper = model.predict_interval(np.full((20, 1), 2.0), 8)
    decay = 0.8 ** np.arange(9)
    width = norm.ppf(0.95) * np.sqrt((1 - decay**2) / 0.36)
    assert upper.mean(axis=0)[:, 0] == pytest.approx(2 * decay + width, abs=0.2)
    assert lower.mean(axis=0)[:, 0] == pytest.approx(2 * decay - width, abs=0.2)


@pytest.mark.parametrize(("channels", "delays"), [(slice(None), 0), (slice(1), 4)])
def test_intervals_cover_measurement_noise(channels, delays):
    data = dk.Trajectories(simulate_noisy_spiral(100, 30, 0)[..., channels], dt=1.0)
    model = dk.fit(data, dictionary=dk.Identity(), delays=delays)
    windows = simulate_noisy_spiral(300, delays + 11, 1)[..., channels].clip(-3, 3)
    assert measure_coverage(model, windows, 10)[[0, 9]] == pytest.approx([0.9] * 2, abs=0.06)


def test_angle_interval_spans_cut():
    angles = np.random.default_rng(0).normal(0, 10, 5000).cumsum() % 360
    model = dk.fit(dk.Trajectories(angles, dt=1.0, periods={0: "degrees"}))
    lower, upper = model.predict_interval([[359.0]], 4)
    assert (upper - lower)[0, 4, 0] == pytest.approx(2 * norm.ppf(0.95) * 20, rel=0.25)
    assert ((lower <= model.predict([[359.0]], 4)) & (model.predict([[359.0]], 4) <= upper)).all()
    samples = model.sample_trajectories([[359.0]], 4)
    assert 0 <= samples.min() < 10 < 350 < samples.max() < 360


def test_seed_fixes_samples_after_loading(well_model, tmp_path):
    dk.save(well_model, tmp_path / "model.ckpt")
    starts = torch.tensor([[0.5], [-1.0]], dtype=torch.float64)
    samples = well_model.sample_trajectories(starts, 3, sample_count=2, seed=1)
    loaded = dk.load(tmp_path / "model.ckpt")
    assert samples.shape == (2, 2, 4, 1)
    assert torch.equal(samples[:, 0, 0], starts)
    assert torch.allclose(samples, loaded.sample_trajectories(starts, 3, sample_count=2, seed=1))
    assert not torch.equal(samples, well_model.sample_trajectories(starts, 3, sample_count=2))


def test_version_1_model_warns_until_calibrated():
    model = dk.load(CHECKPOINTS / "noisy_model.ckpt")
    starts = model.support_points[::40].numpy()
    with pytest.warns(dk.AccuracyWarning, match="calibrate_intervals"):
        lower, upper = model.predict_interval(starts, 2)
    assert (np.median((upper - lower)[:, 1], axis=0) > 3 * model.noise).all()
    noisy = np.random.default_rng(0).normal(model.predict(starts, 5), 5 * model.noise)
    model.calibrate_intervals(dk.Trajectories(noisy, model.dt, model.names))
    assert measure_coverage(model, noisy, 2).mean() == pytest.approx(0.9, abs=0.07)
    plain = dk.load(CHECKPOINTS / "plain_model.ckpt")
    with pytest.raises(dk.DeepKoopError, match="calibrate_intervals"):
        plain.predict_interval(plain.support_points[:1], 2)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"level": 90}, "`level` must be a probability"),
        ({"level": 0}, "`level` must be a finite positive"),
        ({"controls": [[0.0]]}, "`controls` must be None"),
        ({"steps": 10**7}, "the limit is"),
    ],
)
def test_predict_interval_rejects_invalid_arguments(well_model, keywords, message):
    with pytest.raises(dk.ArgumentError, match=message):
        well_model.predict_interval([[0.0]], **({"steps": 2} | keywords))
