"""Basins of flow maps that are known in closed form, and are not EDMD models."""

import math

import numpy as np
import pytest
import torch
from matplotlib import pyplot

import deepkoop as dk
from deepkoop.models.expansion import compute_rollout
from deepkoop.systems import grid_starts, random_starts

BOUNDS = [[-2, 2], [-2, 2]]


class DoubleWell(dk.DiscreteDynamics):
    """The flow of x' = x - x^3, y' = -y."""

    dt = 0.1
    support_points = torch.as_tensor(grid_starts(BOUNDS, 20))

    def advance_states(self, states):
        (x, y), decay = states.unbind(dim=-1), math.exp(-self.dt)
        return torch.stack([x / (x**2 + (1 - x**2) * decay**2).sqrt(), decay * y], dim=-1)


class Hopf(DoubleWell):
    """The flow of r' = r - r^3, theta' = 2."""

    def advance_states(self, states):
        points = torch.complex(*states.unbind(dim=-1))
        squares, decay = points.abs() ** 2, math.exp(-2 * self.dt)
        rotated = points * complex(np.exp(2j * self.dt))
        return torch.view_as_real(rotated / (squares + (1 - squares) * decay).sqrt())


def simulate_exactly(model, starts, steps):
    return compute_rollout(model.advance_states, torch.as_tensor(starts), steps).numpy()


def build_model(**attributes):
    return type("Modified", (DoubleWell,), attributes)()


@pytest.fixture(scope="module")
def exact_data():
    return dk.Trajectories(simulate_exactly(DoubleWell(), random_starts(BOUNDS, 40), 20), dt=0.1)


@pytest.fixture(scope="module")
def exact_basins(exact_data):
    return dk.find_basins(exact_data, model=DoubleWell())


@pytest.fixture(scope="module")
def exact_stitched(exact_data, exact_basins):
    return dk.stitch(exact_data, basins=exact_basins, dictionary=dk.Polynomials(5))


def test_find_basins_matches_closed_form_of_double_well(exact_data, exact_basins, points):
    for attractor, x in zip(exact_basins.attractors, (-1, 1), strict=True):
        np.testing.assert_allclose(attractor.points, [[x, 0]], atol=1e-9)
        np.testing.assert_allclose(attractor.rates, [-1, -2], atol=1e-6)
        assert np.isnan(attractor.rate_errors).all()
    (saddle,) = exact_basins.saddles
    np.testing.assert_allclose(saddle.point, [0, 0], atol=1e-9)
    np.testing.assert_allclose(saddle.rates, [1, -1], atol=1e-6)
    # One trajectory starts at x = -0.0004, and ends stationary on the saddle.
    expected = [-1 if np.hypot(*x[-1]) < 0.05 else x[0, 0] > 0 for x in exact_data.runs]
    np.testing.assert_array_equal(exact_basins.labels, expected)
    np.testing.assert_array_equal(exact_basins.assign(points), points[:, 0] > 0)
    assert exact_basins.assign([[0, 1], [9, 9]]).tolist() == [-1, -1]
    assert exact_basins.accuracy is None


def test_find_basins_matches_closed_form_of_limit_cycle():
    data = dk.Trajectories(simulate_exactly(Hopf(), random_starts(BOUNDS, 10), 20), dt=0.1)
    (cycle,) = dk.find_basins(data, model=Hopf()).attractors
    assert cycle.period == pytest.approx(math.pi, rel=1e-6)
    np.testing.assert_allclose(cycle.rates, [-2], rtol=1e-3)
    np.testing.assert_allclose(np.hypot(*cycle.points.T), 1, atol=1e-6)


def test_stitch_forecasts_exact_flow(exact_stitched, points):
    errors = exact_stitched.predict(points, 50) - simulate_exactly(DoubleWell(), points, 50)
    assert np.sqrt(np.mean(errors**2)) < 0.03
    assert len(exact_stitched.spectrum.unit_multipliers()) == 2


def test_plot_marks_exact_equilibria(exact_basins, exact_stitched):
    for result in (exact_basins, exact_stitched):
        figure = dk.plot(result)
        markers = {x.get_label(): x.get_offsets() for x in figure.axes[0].collections}
        np.testing.assert_allclose(markers["attractor"], [[-1, 0]], atol=1e-9)
        np.testing.assert_allclose(markers["saddle"], [[0, 0]], atol=1e-9)
        pyplot.close(figure)


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.Tensor.float])
def test_find_basins_accepts_numpy_and_float32_support_points(exact_data, exact_basins, convert):
    model = build_model(support_points=convert(DoubleWell.support_points))
    basins = dk.find_basins(exact_data, model=model)
    np.testing.assert_array_equal(basins.labels, exact_basins.labels)
    np.testing.assert_allclose(basins.attractors[0].rates, [-1, -2], atol=1e-6)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (torch.tanh, "`model` must be .*DiscreteDynamics"),
        (type("Incomplete", (dk.DiscreteDynamics,), {})(), "`support_points`"),
        (DoubleWell, "DiscreteDynamics instance"),
        (build_model(support_points=torch.ones(9, 3)), r"2 states; got shape \(9, 3\)"),
        (build_model(support_points=torch.full((9, 2), torch.nan)), "finite rows"),
        (build_model(dt=0.2), "model has dt 0.2"),
        (build_model(dt=None), "`model.dt`"),
        (build_model(advance_states=lambda _, states: states.float()), "dtype torch.float32"),
        (build_model(advance_states=lambda _, states: states.numpy()), "got ndarray"),
        (build_model(advance_states=lambda _, states: states[..., 0]), "input's shape"),
        (build_model(advance_states=lambda _, states: states[1]), "raised IndexError"),
        (build_model(advance_states=dk.DiscreteDynamics.advance_states), "NotImplementedError"),
    ],
)
def test_find_basins_rejects_invalid_model(exact_data, model, message):
    with pytest.raises((dk.ArgumentError, dk.DataError), match=message):
        dk.find_basins(exact_data, model=model)


def test_save_rejects_basins_of_unregistered_dynamics(exact_basins, tmp_path):
    with pytest.raises(dk.CheckpointError, match="DoubleWell"):
        dk.save(exact_basins, tmp_path / "basins.ckpt")
