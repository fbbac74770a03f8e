"""Attractors at constant controls, and their bifurcations, on maps with known answers."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import deepkoop as dk

FOLD_CONTROL = 2 / 27**0.5
FROZEN = Path(__file__).parents[1] / "checkpoints" / "unreleased" / "controls.ckpt"


@pytest.fixture(scope="module")
def track_map(iterate_map):
    def track_attractors(step, dimension, values):
        generator = np.random.default_rng(0)
        starts = generator.uniform(-1.4, 1.4, (60, dimension))
        controls = np.linspace(-0.6, 0.6, 60)[:, None, None].repeat(12, axis=1)
        return dk.track_attractors(iterate_map(step, starts, controls), controls=values)

    return track_attractors


def test_track_locates_folds_between_values(track_map, tmp_path):
    diagram = track_map(lambda x, u: x + 0.25 * (x - x**3 + u), 1, [-0.55, 0.0, 0.55])
    dk.save(diagram, tmp_path / "diagram.ckpt")
    diagram = dk.load(tmp_path / "diagram.ckpt")
    assert diagram.counts.tolist() == [1, 2, 1]
    assert [(x.kind, x.branch) for x in diagram.bifurcations] == [("fold", 1), ("fold", 0)]
    found = [(x.controls[0], x.point[0]) for x in diagram.bifurcations]
    assert_allclose(np.array(found)[:, 0], [-FOLD_CONTROL, FOLD_CONTROL], atol=1e-4)
    assert_allclose(np.array(found)[:, 1], [3**-0.5, -(3**-0.5)], atol=0.01)
    assert_allclose(diagram.unstable_points[1], [[0.0]], atol=1e-6)
    assert diagram.basins[1].assign([[-0.1], [0.1]]).tolist() == [0, 1]


def test_track_locates_hopf_point(track_map):
    rotation = np.array([[np.cos(0.5), np.sin(0.5)], [-np.sin(0.5), np.cos(0.5)]])

    def step(x, u):
        return (1 + 0.25 * (u - (x**2).sum(axis=1, keepdims=True))) * x @ rotation

    diagram = track_map(step, 2, [-0.4, 0.25, 0.49])
    assert [(x.kind, len(x.attractors)) for x in diagram.branches] == [("point", 1), ("cycle", 2)]
    (hopf,) = diagram.bifurcations
    assert hopf.kind == "hopf"
    assert_allclose([hopf.controls[0], hopf.frequency], [0, 0.5 / (2 * np.pi)], atol=1e-4)
    assert_allclose(np.linalg.norm(diagram.basins[2].attractors[0].points, axis=1), 0.7, atol=1e-3)


def test_track_distinguishes_pitchfork_from_fold(track_map):
    diagram = track_map(lambda x, u: x + 0.25 * (u * x - x**3), 1, [0.4, -0.5])
    assert diagram.counts.tolist() == [2, 1]
    assert len(diagram.branches) == 3
    assert [x.kind for x in diagram.bifurcations] == ["branch point"]
    assert_allclose(diagram.bifurcations[0].controls, 0, atol=1e-3)


def test_find_basins_gives_steady_state_of_delay_model(filter_record):
    basins = dk.find_basins(filter_record([0.5, 1, 0.3], [1, -1.2, 0.5], length=80), controls=0.15)
    (attractor,) = basins.attractors
    assert_allclose(attractor.location, 0.15 * 1.8 / 0.3)
    assert_allclose(np.exp(0.5 * attractor.rates.real), 0.5**0.5)
    assert basins.accuracy is None


def test_compare_and_match_take_constant_controls(iterate_map):
    generator = np.random.default_rng(0)
    starts, controls = generator.uniform(-1, 1, (40, 1)), generator.uniform(0, 1, (40, 8, 1))
    source = iterate_map(lambda x, u: (0.5 + 0.4 * u) * x, starts, controls)
    target = dk.Trajectories(2 * starts[:, None] * 0.7 ** np.arange(20)[:, None], dt=1.0)
    assert dk.compare(source, target, controls=([0.5], None)).distance < 1e-6
    conjugacy = dk.match(source, target, controls=([0.5], None), pins=([0.5], [1.0]))
    assert_allclose(conjugacy([[-0.2]]), [[-0.4]], atol=1e-6)


def test_analyses_reject_missing_or_surplus_controls(filter_record):
    model = dk.fit(data := filter_record([0, 1], [1, -0.5]))
    for controls in None, [0.1, 0.2], np.nan:
        with pytest.raises(dk.ArgumentError, match=r"constant values of u, of shape \(1,\)"):
            dk.find_basins(data, model=model, controls=controls)
    with pytest.raises(dk.ArgumentError, match="need data with controls"):
        dk.find_basins(data.replace_controls(None), model=model)
    with pytest.raises(dk.ArgumentError, match="each different"):
        dk.track_attractors(data, model=model, controls=[0.1, 0.1])
    with pytest.raises(dk.ArgumentError, match="source_controls, target_controls"):
        dk.compare(data, data, controls=[0.1])


def test_frozen_checkpoint_matches_known_answer():
    model, diagram = dk.load(FROZEN)
    assert_allclose(model.predict([[1.0]], 1, controls=[0.2, 0.0])[0, 1], 1.05)
    assert_allclose(diagram.bifurcations[0].controls, FOLD_CONTROL, atol=1e-4)
    assert diagram.basins[0].assign([[-0.5], [0.5]]).tolist() == [0, 1]
