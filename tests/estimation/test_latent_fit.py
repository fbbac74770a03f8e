"""``fit`` finds the state behind video and many sensors, and leaves other data alone."""

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import deepkoop as dk
from deepkoop.api import latent_fit, network_embedding
from deepkoop.data.buffer import SampleBuffer
from deepkoop.data.splitting import TrajectoryKFold
from deepkoop.estimation import encoder_refinement
from deepkoop.estimation.frame_encoder import FrameEncoderSearch
from deepkoop.estimation.projection import SampleReader, fit_projection
from deepkoop.estimation.scoring import Forecasts
from deepkoop.matching.local_spectrum import _fit_multipliers
from deepkoop.numerics.isomap import compute_isomap
from deepkoop.reporting import latent_figures
from deepkoop.systems import Duffing, observers


def simulate_states(count, steps, seed=0):
    starts = np.random.default_rng(seed).uniform(-1.5, 1.5, (count, 2))
    return np.stack(dk.simulate(Duffing(), starts, dt=0.25, steps=steps).runs)


def observe_video(states):
    return observers.observe_video(states, size=24)


def observe_sensors(states):
    return observers.observe_tanh(states, count=16)


def compute_nrmse(values, expected):
    return np.sqrt(np.mean((values - expected) ** 2)) / observers.compute_signal_std(expected)


def build_search(observations):
    data = dk.Trajectories(observations, 0.25, periods=False)
    folds = TrajectoryKFold(SampleBuffer.from_trajectories(data), seed=0)
    return FrameEncoderSearch(SampleReader(data), folds)


@pytest.fixture(scope="module")
def video():
    return dk.Trajectories(observe_video(simulate_states(70, 10)), 0.25)


@pytest.fixture(scope="module")
def model(video):
    # One delay spares the linear reduction its search, which is most of this fit's time.
    return dk.fit(video, delays=1, options=dk.SearchOptions(max_features=60))


@pytest.fixture(scope="module")
def basins(video, model):
    return dk.find_basins(video, model=model)


def test_video_has_two_latent_coordinates(model):
    frames = observe_video(simulate_states(20, 9, seed=1))
    assert (model.delays, model.embedding.dimension, model.embedding.is_linear) == (1, 2, False)
    assert compute_nrmse(model.predict(frames[:, :2], 8), frames[:, 1:]) < 0.005


def test_video_basins_have_the_true_attractors_and_rates(basins):
    expected = observe_video(np.array([[-1.0, 0.0], [1.0, 0.0]]))
    locations = np.stack([attractor.location for attractor in basins.attractors])
    errors = np.abs(locations[:, None] - expected).max(axis=(2, 3))
    assert sorted(errors.argmin(axis=1)) == [0, 1]
    assert errors.min(axis=1).max() < 0.02
    for attractor in basins.attractors:
        assert abs(attractor.rates[0] - complex(-0.25, 31**0.5 / 4)) < 0.03


def test_unfamiliar_frames_get_nan_and_no_basin(model, basins):
    known = observe_video(np.array([[[1.0], [1.0]]]))
    unknown = [0 * known, known + known[..., ::-1], np.roll(known, -8, axis=2), 2 * known]
    histories = np.concatenate([known, *unknown])
    assert (basins.assign(histories) >= 0).tolist() == [True] + 4 * [False]
    with pytest.warns(dk.OutOfDistributionWarning):
        forecasts = model.predict(histories, 1)
    assert np.isnan(forecasts[:, 1]).all(axis=(1, 2)).tolist() == [False] + 4 * [True]


def test_encoded_model_round_trips_through_a_checkpoint(video, model, tmp_path):
    dk.save(model, tmp_path / "model.ckpt")
    loaded, histories = dk.load(tmp_path / "model.ckpt"), np.stack(video.runs)[:3, :2]
    np.testing.assert_array_equal(loaded.predict(histories, 2), model.predict(histories, 2))
    assert np.isnan(loaded.encode_observations(0 * histories)).all()


def test_latent_figures_draw_images(video, model, basins):
    forecasts = Forecasts.from_model(model, video.select([0, 1]), 3)
    specs = latent_figures.build_frame_figures(video) + latent_figures.build_mode_figures(model)
    specs += latent_figures.build_frame_forecast_figures(forecasts, "samples")
    specs += latent_figures.build_latent_basin_figures(basins, video, basins.labels)[1:]
    for spec in specs:
        spec.draw_on(figure := Figure())
        assert figure.axes[0].images[0].get_array().shape == (24, 24), spec.name


def test_accurate_but_redundant_linear_model_is_replaced(monkeypatch):
    monkeypatch.setattr(encoder_refinement, "MAX_ITERATIONS", 20)
    times = 0.1 * np.arange(300)
    positions = 2 * np.exp(-0.1 * times) * np.cos(2 * times)
    frames = (255 * observers.draw_blob(positions, 0 * times, 24)).round().astype(np.uint8)
    data = dk.Trajectories(frames[None], 0.1)
    model = dk.fit(data, options=dk.SearchOptions(max_features=40))
    assert not model.embedding.is_linear
    assert np.abs(model.spectrum.rates - complex(-0.1, 2)).min() < 0.02
    latent_figures.build_frame_figures(data)[0].draw_on(Figure())


def test_angle_needs_two_coordinates_and_hides_the_velocity():
    pendulum = dk.System({"a": "v", "v": "-0.3*v - sin(a)"})
    starts = np.random.default_rng(0).uniform(-3, 3, (40, 2))
    angles = np.stack(dk.simulate(pendulum, starts, dt=0.25, steps=9).runs)[..., :1]
    search = build_search(np.exp(4 * np.cos(angles - np.linspace(0, 6, 20))))
    coordinates, frame_count = search.select_coordinates(None)
    assert (coordinates.dimension, frame_count) == (2, 2)


def test_coordinates_are_unfolded_and_independent_of_units():
    observations = observers.observe_place_cells(simulate_states(80, 5), count=40)
    scaled = observations * np.geomspace(1e-3, 1e3, 40)
    first, second = (build_search(x).select_parametrization(None) for x in (observations, scaled))
    assert first.dimension == 2
    assert first.error < 0.25 * first.linear_error
    assert second.error == pytest.approx(first.error, rel=1e-3)


def test_too_small_latent_dim_warns():
    with pytest.warns(dk.AccuracyWarning, match="`latent_dim` is 1, but each sample has 2"):
        build_search(observe_sensors(simulate_states(40, 5))).select_coordinates(1)


def test_isomap_recovers_arc_length():
    angles = torch.linspace(3, 12, 200, dtype=torch.float64)
    spiral = angles[:, None] * torch.stack([angles.cos(), angles.sin()], dim=1)
    lengths = spiral.diff(dim=0, prepend=spiral[:1]).norm(dim=1).cumsum(dim=0)
    coordinates = compute_isomap(spiral, 1, 4)[:, 0]
    np.testing.assert_allclose((coordinates - coordinates[0]).abs(), lengths, atol=0.05)


def test_wide_linear_modes_are_exact_without_an_encoder(monkeypatch):
    monkeypatch.setattr(latent_fit, "FrameEncoderSearch", None)
    rate, times = complex(-0.1, 2), 0.1 * np.arange(120)
    mode = np.random.default_rng(0).standard_normal((30, 30, 2)) @ [1, 1j]
    frames = 5 + (np.exp(rate * times)[:, None, None] * mode).real
    model = dk.fit(dk.Trajectories(frames[None], 0.1))
    assert np.abs(model.spectrum.rates - rate).min() < 1e-8
    np.testing.assert_allclose(model.predict(frames[:1], 119)[0], frames, atol=1e-7)
    reconstruction = np.tensordot(model.eigenfunctions(frames), model.modes, 1)
    np.testing.assert_allclose(reconstruction, frames, atol=1e-7)


def test_projection_reads_ragged_integer_runs():
    generator = np.random.default_rng(0)
    patterns = generator.integers(0, 4, (3, 600))
    runs = [(generator.integers(0, 20, (n, 3)) @ patterns).astype(np.uint8) for n in (1, 50, 7)]
    reader = SampleReader(dk.Trajectories(runs, 1.0, periods=False))
    np.testing.assert_array_equal(torch.cat([*reader.iterate_blocks(4)]), np.concatenate(runs)[::4])
    projection = fit_projection(reader)
    assert projection.dimension == 3
    assert reader.compute_errors(projection)[0].max() < 1e-9


def test_frozen_encoder_is_used_as_it_is():
    states = simulate_states(60, 8)
    observations = np.concatenate([states, observe_sensors(states)], axis=2)
    encoder = torch.nn.Linear(18, 2, bias=False).requires_grad_(False)
    torch.nn.init.eye_(encoder.weight)
    data = dk.Trajectories(observations, 0.25)
    model = dk.fit(data, encoder=encoder, dictionary=dk.Polynomials(5))
    assert torch.equal(encoder.weight, torch.eye(2, 18))
    assert compute_nrmse(model.predict(observations[:, 0], 8), observations) < 0.01


def test_user_networks_are_trained(monkeypatch):
    monkeypatch.setattr(network_embedding, "EPOCH_COUNT", 2)
    monkeypatch.setattr(encoder_refinement, "MAX_ITERATIONS", 5)
    observations = observe_sensors(simulate_states(40, 8))
    networks = {"encoder": dk.MLP([24]), "decoder": dk.MLP([24])}
    model = dk.fit(dk.Trajectories(observations, 0.25), dictionary=dk.Polynomials(5), **networks)
    assert model.embedding.dimension == 2
    assert compute_nrmse(model.predict(observations[:, 0], 1), observations[:, :2]) < 0.15


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"latent_dim": 0}, "`latent_dim` must be"),
        ({"latent_dim": 2, "rank": 2}, "one kind only"),
        ({"latent_dim": 2, "encoder": False}, "one kind only"),
        ({"encoder": "mlp"}, "`encoder` must be a torch.nn.Module"),
        ({"latent_dim": 2}, "100 samples or more"),
    ],
)
def test_invalid_encoder_arguments_raise(keywords, message):
    with pytest.raises(dk.DeepKoopError, match=message):
        dk.fit(dk.Trajectories(0.9 ** np.arange(50), 1.0), **keywords)


def test_local_fit_recovers_the_jacobian_of_a_quadratic_map():
    states = torch.as_tensor(np.random.default_rng(0).uniform(-0.1, 0.1, (200, 3)))
    multipliers = torch.tensor([0.3, 0.6, 0.9], dtype=torch.float64)
    next_states = states * multipliers + states * states.roll(1, dims=1)
    estimate = _fit_multipliers(states + 1, next_states + 1, states[0] / 10 + 1, 3)
    np.testing.assert_allclose(estimate.real.sort().values, multipliers, atol=1e-6)
