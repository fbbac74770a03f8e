"""Basins and maps through embeddings: redundant, delayed and nonlinearly encoded observations."""

import numpy as np
import pytest
import torch

import deepkoop as dk
from deepkoop.models.embedding import LatentEmbedding
from deepkoop.systems import Duffing, Linear, random_starts

FOCUS = Linear([[-0.3, 2], [-2, -0.3]])
PIN = np.array([[0.5, 0.2]])
POINTS = random_starts([[-0.5, 0.5]] * 2, 50, seed=9)
MIXING = np.random.default_rng(0).normal(size=(2, 20))


def simulate_states(initial, steps=25, system=FOCUS):
    return np.stack(dk.simulate(system, initial, dt=0.1, steps=steps).runs)


def observe_data(sensor=np.asarray, seed=0, system=FOCUS):
    states = simulate_states(random_starts([[-1, 1]] * 2, 25, seed=seed), system=system)
    return dk.Trajectories(sensor(states), dt=0.1)


def append_square(states):
    return np.concatenate([states, 0.3 * states[..., :1] ** 2], axis=-1)


def render_images(states):
    return np.sinh(0.3 * states @ MIXING).reshape(*states.shape[:-1], 4, 5)


class ExactEncoder(torch.nn.Module):
    def forward(self, rows):
        return rows.asinh() @ torch.as_tensor(np.linalg.pinv(0.3 * MIXING))


class ExactDecoder(torch.nn.Module):
    def forward(self, states):
        return (0.3 * states @ torch.as_tensor(MIXING)).sinh()


def build_image_model(states, **keywords):
    """Return images of the states, and their model with the exact nonlinear embedding."""
    data = dk.Trajectories(render_images(states), dt=0.1)
    fitted = dk.fit(dk.Trajectories(states, dt=0.1), **keywords)
    mean, std = torch.zeros(20).double(), torch.ones(20).double()
    embedding = LatentEmbedding(data.names, 0, mean, std, ExactEncoder(), ExactDecoder(), 2, 0.01)
    parts = fitted.flow_map, fitted.koopman_operator, fitted.spectrum, fitted.support_points
    validated = None, fitted.validation, fitted.fold_flow_maps
    return data, dk.KoopmanModel(embedding, *parts, fitted.ridge, *validated)


def match_position(pins):
    position = observe_data(lambda x: x[..., :1], seed=1)
    model = dk.fit(position, dictionary=dk.Identity(), delays=1)
    return dk.match(position, observe_data(), pins=pins, models=(model, None))


@pytest.fixture(scope="module")
def delayed_map():
    histories = simulate_states(PIN, steps=4)
    return match_position((histories[..., :1], histories[:, -1]))


def test_match_maps_one_delayed_channel_to_state(delayed_map):
    histories = simulate_states(POINTS, steps=6)
    np.testing.assert_allclose(delayed_map(histories[..., :1]), histories[:, -1], atol=1e-6)
    np.testing.assert_allclose(delayed_map.inverse(POINTS), POINTS[:, :1], atol=1e-6)
    assert delayed_map.tested_on(observe_data(lambda x: x[..., :1], seed=2)).defect < 1e-6
    with pytest.raises(dk.DataError, match="histories of at least 2"):
        delayed_map(POINTS[:, :1])


def test_match_requires_histories_as_pins_of_hidden_state():
    with pytest.raises(dk.PinError, match=r"source's state.*histories of at least 2"):
        match_position((PIN[:, :1], PIN))


def test_match_maps_twenty_sensors_to_three_redundant_ones():
    a, b = observe_data(lambda x: x @ MIXING), observe_data(append_square, seed=1)
    h = dk.match(a, b, pins=(PIN @ MIXING, append_square(PIN)))
    errors = np.abs(h(POINTS @ MIXING) - append_square(POINTS))
    assert errors.max() < 1e-3
    assert np.mean(errors < 3 * h.estimate_error(POINTS @ MIXING)) > 0.95
    with pytest.warns(dk.OutOfDistributionWarning):
        assert np.isnan(h.inverse([[0.0, 0.0, 0.25]])).all()


def test_match_and_compare_work_through_nonlinear_embedding():
    a, (b, model) = observe_data(), build_image_model(np.stack(observe_data(seed=1).runs))
    assert dk.compare(a, b, models=(None, model)).distance < 1e-6
    h = dk.match(a, b, pins=(PIN, render_images(PIN)), models=(None, model))
    images = render_images(POINTS)
    np.testing.assert_allclose(h(POINTS), images, atol=1e-6)
    np.testing.assert_allclose(h.inverse(images), POINTS, atol=1e-6)
    assert h.estimate_error(POINTS).shape == images.shape
    forecasts = h.predict(dk.fit(a), images, steps=3)
    np.testing.assert_allclose(forecasts, render_images(simulate_states(POINTS, 3)), atol=1e-6)
    with pytest.warns(dk.OutOfDistributionWarning):
        assert np.isnan(h.inverse(np.ones((1, 4, 5)))).all()


def test_find_basins_takes_and_returns_images():
    states = simulate_states(random_starts([[-1.5, 1.5]] * 2, 40), 30, Duffing())
    data, model = build_image_model(states, dictionary=dk.Polynomials(5))
    basins, wells = dk.find_basins(data, model=model), render_images(np.array([[-1.0, 0], [1, 0]]))
    np.testing.assert_allclose([x.location for x in basins.attractors], wells, atol=1e-3)
    np.testing.assert_allclose(basins.saddles[0].point, np.zeros((4, 5)), atol=1e-3)
    assert basins.assign([*wells, np.ones((4, 5))]).tolist() == [0, 1, -1]
    assert "point at the state (-1," in repr(basins)


@pytest.mark.parametrize("system", [FOCUS, Linear([[-1, 0], [0, -1.6]]), Linear(-np.eye(2))])
def test_match_without_pins_returns_one_conjugacy(system):
    a, b = observe_data(system=system), observe_data(lambda x: x @ MIXING[:, :2], 1, system)
    with pytest.warns(dk.AccuracyWarning, match="one of many"):
        h = dk.match(a, b)
    assert not h.is_unique
    assert "not unique" in repr(h)
    assert h.coverage > 0.9
    images = h(simulate_states(POINTS, 5, system)) @ np.linalg.inv(MIXING[:, :2])
    np.testing.assert_allclose(images, simulate_states(images[:, 0], 5, system), atol=1e-6)


def test_map_through_embedding_can_be_saved_and_plotted(delayed_map, tmp_path):
    dk.save(delayed_map, tmp_path / "map.ckpt")
    loaded = dk.load(tmp_path / "map.ckpt")
    np.testing.assert_array_equal(loaded.inverse(POINTS), delayed_map.inverse(POINTS))
    assert dk.plot(loaded)
