"""``compare`` and ``match`` on exact flow maps that are not EDMD, and their options."""

from pathlib import Path

import numpy as np
import pytest
import torch

import deepkoop as dk
from deepkoop.systems import random_starts

RATES = torch.tensor([-1.0, -1.6], dtype=torch.float64)
POINTS = random_starts([[-0.3, 0.3]] * 2, 50, seed=9)
PINS = [[0.3, 0.2]], np.sinh([[0.3, 0.2]])


class Node(dk.DiscreteDynamics):
    """The exact flow map of ``dx/dt = rates * x``, in the coordinates ``forward(x)``."""

    def __init__(self, rates=RATES, dt=0.1, forward=torch.clone, inverse=torch.clone):
        self.rates, self.dt, self.forward, self.inverse = rates, dt, forward, inverse
        self.support_points = forward(torch.tensor(random_starts([[-0.5, 0.5]] * 2, 500)))

    def advance_states(self, states):
        return self.forward(self.inverse(states) * (self.rates * self.dt).exp())

    def simulate_data(self):
        states = [self.support_points[:80]]
        for _ in range(10):
            states.append(self.advance_states(states[-1]))
        return dk.Trajectories(torch.stack(states, dim=1).numpy(), self.dt)


SOURCE, TARGET = Node(), Node(forward=torch.sinh, inverse=torch.asinh)
DATA = SOURCE.simulate_data(), TARGET.simulate_data()
MODELS = SOURCE, TARGET


def test_compare_finds_exact_eigenvalues_of_given_models():
    comparison = dk.compare(*DATA, models=MODELS)
    assert comparison.distance < 1e-8
    assert [pair.target for pair in comparison.paired] == pytest.approx([-1, -1.6])


def test_compare_uses_given_model_instead_of_fitting_data():
    comparison = dk.compare(*DATA, models=(None, Node(1.5 * RATES)))
    assert comparison.distance == pytest.approx(0.2)


@pytest.mark.parametrize("dt", [0.1, 0.07])
def test_match_recovers_closed_form_map_from_given_models(dt):
    target = Node(dt=dt, forward=torch.sinh, inverse=torch.asinh)
    h = dk.match(DATA[0], target.simulate_data(), pins=PINS, models=(SOURCE, target))
    np.testing.assert_allclose(h(POINTS), np.sinh(POINTS), atol=1e-6)
    assert h.defect < 1e-6


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"models": SOURCE}, r"`models` must be \(source_model, target_model\)"),
        ({"models": (None, np.sinh)}, r"`models\[1\]` must be None or a dk.DiscreteDynamics"),
        ({"models": (Node(dt=0.2), None)}, r"`models\[0\].dt` must be its data's 0.1; got 0.2"),
        ({"models": (Node(forward=lambda x: x[:, :1]), None)}, r"\(point, 2\).*got \(500, 1\)"),
        ({"models": MODELS, "seed": -1}, "`seed`"),
        ({"models": MODELS, "device": "gpu"}, "device gpu"),
        ({"options": dk.SearchOptions()}, "`options` must be a dk.MatchOptions"),
    ],
)
def test_invalid_arguments_raise(keywords, message):
    with pytest.raises(dk.ArgumentError, match=message):
        dk.compare(*DATA, **keywords)
    with pytest.raises(dk.ArgumentError, match=message):
        dk.match(*DATA, pins=PINS, **keywords)


@pytest.mark.parametrize("keywords", [{"max_pin_error": 0}, {"support_quantile": 1.5}])
def test_options_reject_out_of_range_values(keywords):
    with pytest.raises(dk.ArgumentError, match=next(iter(keywords))):
        dk.MatchOptions(**keywords)


def test_eigenvalue_tolerance_decides_pairing_and_is_saved(tmp_path):
    models, options = (SOURCE, Node(1.01 * RATES)), dk.MatchOptions(relative_tolerance=0.02)
    assert not dk.compare(*DATA, models=models).paired
    dk.save(dk.compare(*DATA, models=models, options=options), tmp_path / "comparison.ckpt")
    tolerances = [pair.tolerance for pair in dk.load(tmp_path / "comparison.ckpt").paired]
    assert tolerances == pytest.approx([0.02 * 1.005, 0.02 * 1.005 * 1.6])


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"min_pin_magnitude": 10}, dk.PinError),
        ({"residual_error_threshold": 1e-30}, dk.NotConjugateError),
    ],
)
def test_match_applies_thresholds(keywords, error):
    with pytest.raises(error):
        dk.match(*DATA, pins=PINS, models=MODELS, options=dk.MatchOptions(**keywords))


def test_extrapolation_thresholds_are_saved_with_map(tmp_path):
    options = dk.MatchOptions(min_support_radius=3, max_tangent_deviation=1e-12)
    h = dk.match(*DATA, pins=PINS, options=options)
    dk.save(h, tmp_path / "map.ckpt")
    loaded = dk.load(tmp_path / "map.ckpt")
    assert loaded.target[0].options == options
    assert loaded.covers([DATA[0].runs[0][5], [0.6, 0.0]]).tolist() == [True, False]


def test_version_1_map_keeps_version_1_thresholds(monkeypatch):
    defaults = dk.MatchOptions.__init__.__defaults__
    monkeypatch.setattr(dk.MatchOptions.__init__, "__defaults__", tuple(x / 2 for x in defaults))
    h = dk.load(Path(__file__).parents[1] / "checkpoints/version_1/map.ckpt")
    pair, options = h.rates[0], h.source[0].options
    assert pair.tolerance == 6 * pair.uncertainty + 1e-3 * abs(pair.mean)
    assert (options.max_unchecked_distance, options.max_tangent_deviation) == (0.05, 0.25)


def test_version_1_map_has_no_error_estimate():
    h = dk.load(Path(__file__).parents[1] / "checkpoints/version_1/map.ckpt")
    with pytest.raises(dk.DeepKoopError, match="`match` again"):
        h.estimate_error([[0.4, 0.1]])
