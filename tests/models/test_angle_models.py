"""Forecasts, attractors and maps of data with angles, against known answers."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from benchmarks.faults_angles import CASES, FULL_TURNS, OSCILLATION, PENDULUM_RATES, AngleSensor
from numpy.testing import assert_allclose, assert_array_equal

import deepkoop as dk
from deepkoop.systems import Simulation

RADIANS, DEGREES = AngleSensor(), AngleSensor(-180.0, 360.0)
SHORT_OSCILLATION = replace(OSCILLATION, steps=40)
FIXED = {"dictionary": dk.Polynomials(5), "ridge": 0.0}
# A stable point at asin(0.6) and a rotation, with a saddle between their basins.
DRIVEN = Simulation(
    dk.System({"a": "v", "v": "0.6 - sin(a) - 0.3*v"}), [[-3, 3], [-1, 3]], 0.2, 150, runs=30
)
STARTS = np.array([[3.0, 0.5], [3.4, -0.2]])


@pytest.fixture(scope="module")
def oscillation_model():
    return dk.fit(DEGREES.draw_data(SHORT_OSCILLATION, 0), **FIXED)


@pytest.fixture(scope="module")
def driven_basins():
    return dk.find_basins(RADIANS.draw_data(DRIVEN, 0))


@pytest.fixture(scope="module")
def oscillation_map():
    """The map from the angle in wrapped degrees to the unwrapped angle in radians."""
    pins = [[-160.0, 0.3]], [[math.radians(200), 0.3]]
    return dk.match(DEGREES.draw_data(SHORT_OSCILLATION, 0), SHORT_OSCILLATION.draw(1), pins=pins)


# The benchmark also runs the noisy full turns, whose fit is too slow for a test.
@pytest.mark.parametrize("name", [name for name in CASES if name != "full turns, noisy"])
def test_wrapped_angle_case_gives_expected_result(name):
    assert CASES[name](0)


@pytest.mark.parametrize("turn_count", [0, -1, 3])
@pytest.mark.parametrize(("is_linear", "tolerance"), [(False, 1e-3), (True, 0.02)])
def test_forecast_is_in_data_range_for_any_initial_range(
    oscillation_model, turn_count, is_linear, tolerance
):
    expected = np.stack(dk.simulate(OSCILLATION.system, STARTS, dt=0.1, steps=50).runs)
    starts = DEGREES.wrap_states(STARTS) + np.array([360 * turn_count, 0])
    forecasts = oscillation_model.predict(starts, 50, linear=is_linear)
    assert DEGREES.compute_errors(forecasts[..., 0], expected[..., 0]).max() < tolerance


def test_forecast_gradient_passes_through_circle(driven_basins):
    starts = torch.tensor([[math.pi, 2.0]], dtype=torch.float64, requires_grad=True)
    driven_basins.model.predict(starts, 1)[0, 1, 0].backward()
    neighbors = [[math.pi + 1e-4, 2], [math.pi - 1e-4, 2]]
    ends = np.stack(dk.simulate(DRIVEN.system, neighbors, dt=0.2, steps=1).runs)[:, 1]
    assert float(starts.grad[0, 0]) == pytest.approx((ends[0, 0] - ends[1, 0]) / 2e-4, abs=1e-5)


def test_modes_of_full_turns_reconstruct_complex_exponential():
    model = dk.fit(dk.Trajectories(7 * np.arange(200) % 360, dt=1))
    assert_allclose(model.eigenfunctions([[90.0]]) @ model.modes, [[1j]], atol=1e-9)


def test_update_keeps_angle_and_rejects_new_arc(oscillation_model):
    updated = oscillation_model.update(DEGREES.draw_data(SHORT_OSCILLATION, 1))
    starts = DEGREES.wrap_states(STARTS)
    assert_allclose(updated.predict(starts, 5), oscillation_model.predict(starts, 5), atol=0.05)
    with pytest.raises(dk.DataError, match="Fit all the data again"):
        oscillation_model.update(DEGREES.draw_data(replace(FULL_TURNS, steps=20), 0))


def test_model_without_angle_rejects_wrapped_data():
    model = dk.fit(SHORT_OSCILLATION.draw(0), **FIXED)
    with pytest.raises(dk.DataError, match="periods="):
        dk.find_basins(RADIANS.draw_data(SHORT_OSCILLATION, 0), model=model)


def test_point_and_rotation_have_exact_rates_and_saddle(driven_basins):
    cycle, point = sorted(driven_basins.attractors, key=lambda attractor: attractor.kind)
    (saddle,) = driven_basins.saddles
    assert_allclose(point.location, [math.asin(0.6), 0], atol=1e-5)
    assert_allclose(point.rates, np.roots([1, 0.3, 0.8]), atol=1e-4)
    assert_allclose(saddle.point, [math.pi - math.asin(0.6), 0], atol=1e-5)
    assert_allclose(saddle.rates, np.roots([1, 0.3, -0.8])[::-1], atol=1e-4)
    assert_allclose(cycle.rates, [-0.3], atol=1e-3)
    assert -math.pi <= cycle.points[:, 0].min() < -3.1 < 3.1 < cycle.points[:, 0].max() < math.pi


def test_assign_matches_simulation_on_any_turn(driven_basins):
    states = np.stack(DRIVEN.simulate_test_set(60, 400, 0).runs)
    labels = driven_basins.assign(states[:, 0] + np.array([2 * math.tau, 0]))
    is_rotating = np.array([x.kind == "cycle" for x in driven_basins.attractors])[labels]
    assert (labels >= 0).mean() > 0.9
    assert_array_equal(is_rotating[labels >= 0], states[labels >= 0, -1, 1] > 0.1)


def test_stitched_forecasts_stay_in_range_and_basin(driven_basins):
    data = RADIANS.draw_data(DRIVEN, 0)
    stitched = dk.stitch(data, basins=driven_basins)
    starts = np.array([[0.9, 0.1], [3.0, 2.0]])
    expected = np.stack(dk.simulate(DRIVEN.system, starts, dt=0.2, steps=20).runs)
    errors = RADIANS.compute_errors(stitched.predict(starts, 20)[..., 0], expected[..., 0])
    assert errors.max() < 0.2


def test_location_of_cycle_across_cut_is_circular_mean():
    system = dk.System({"a": "v", "v": "(1 - 4*(a - 3)**2)*v - (a - 3)"})
    data = RADIANS.draw_data(Simulation(system, [[2, 4], [-1, 1]], 0.1, 100, runs=15), 0)
    (cycle,) = dk.find_basins(data, dictionary=dk.Polynomials(7)).attractors
    assert_allclose(cycle.location, [3, 0], atol=1e-3)


def test_declared_phase_oscillator_has_cycle_without_rates():
    unwrapped = dk.simulate(dk.System({"a": "1.5 - sin(a)"}), [[0], [2], [4]], dt=0.1, steps=200)
    data = dk.Trajectories(unwrapped.runs, 0.1, periods={0: "radians"})
    (cycle,) = dk.find_basins(data).attractors
    assert (cycle.period, len(cycle.rates)) == (pytest.approx(math.tau / 1.25**0.5, abs=1e-4), 0)


def test_map_accepts_any_turn_and_returns_data_range(oscillation_map):
    points = DEGREES.wrap_states(STARTS)
    assert_allclose(oscillation_map(points + np.array([720, 0])), STARTS, atol=1e-4)
    assert_allclose(oscillation_map.inverse(STARTS), points, atol=1e-2)
    assert oscillation_map.tested_on(DEGREES.draw_data(SHORT_OSCILLATION, 2)).defect < 1e-3


def test_match_rejects_full_turns():
    data = RADIANS.draw_data(replace(FULL_TURNS, steps=30), 0)
    with pytest.raises(dk.DataError, match="a covers the whole circle"):
        dk.match(data, data, pins=(STARTS, STARTS))


def test_linearize_and_compose_reject_angles(oscillation_map):
    with pytest.raises(dk.DataError, match="without angles"):
        dk.linearize(RADIANS.draw_data(SHORT_OSCILLATION, 0))
    with pytest.raises(dk.ArgumentError, match="no angles"):
        dk.compose(oscillation_map)


@pytest.mark.parametrize("simulation", [SHORT_OSCILLATION, FULL_TURNS], ids=["arc", "circle"])
def test_compare_finds_wrapped_and_unwrapped_data_equal(simulation):
    comparison = dk.compare(DEGREES.draw_data(simulation, 0), SHORT_OSCILLATION.draw(1))
    assert comparison.distance < 1e-4
    assert_allclose([pair.source.real for pair in comparison.paired], PENDULUM_RATES.real, 1e-3)


def test_learned_dictionary_fits_model_of_full_turns():
    data = RADIANS.draw_data(replace(FULL_TURNS, steps=30), 0)
    dictionary = dk.learn(data, hidden=[8], outputs=8, rounds=1, progress=False)
    assert dk.fit(data, dictionary=dictionary).validation_error < 0.2


def test_atlas_suggests_in_data_range_and_keeps_one_regime():
    atlas = dk.Atlas(RADIANS.draw_data(OSCILLATION, 0), dictionary=dk.Polynomials(5))
    suggestions = atlas.suggest(4)
    assert RADIANS.compute_errors(suggestions[:, 0], math.pi).max() < 1.3
    atlas.add(
        RADIANS.wrap_states(dk.simulate(OSCILLATION.system, suggestions, dt=0.1, steps=200).runs)
    )
    assert (len(atlas.regimes), atlas.data.periods) == (1, {"a": math.tau})


def test_saved_results_keep_angles(driven_basins, oscillation_map, tmp_path):
    dk.save(driven_basins, tmp_path / "basins.ckpt")
    dk.save(oscillation_map, tmp_path / "map.ckpt")
    basins, points = dk.load(tmp_path / "basins.ckpt"), DEGREES.wrap_states(STARTS)
    assert repr(basins) == repr(driven_basins)
    assert_array_equal(basins.model.predict(STARTS, 50), driven_basins.model.predict(STARTS, 50))
    assert_array_equal(dk.load(tmp_path / "map.ckpt")(points), oscillation_map(points))


def test_frozen_angle_embedding_decodes_known_angles():
    embedding = dk.load(Path(__file__).parents[1] / "checkpoints/unreleased/angle_embedding.ckpt")
    states = embedding.encode_points([[-90.0, -3.0]])
    assert_allclose(states, [[0, math.tau - 3, -1]], atol=1e-12)
    assert_allclose(embedding.decode_states(states), [[270, -3]])


def test_evaluate_task_measures_error_across_cut(oscillation_model, launch, tmp_path):
    dk.save(oscillation_model, tmp_path / "model.ckpt")
    # At rest on the cut, the noise puts half of the samples at each end of the range.
    states = [math.pi, 0] + 1e-3 * np.random.default_rng(0).standard_normal((200, 2))
    np.savetxt(tmp_path / "rest.csv", DEGREES.wrap_states(states), header="a v", comments="")
    files = f"checkpoint={tmp_path / 'model.ckpt'}", f"data.path={tmp_path / 'rest.csv'}"
    output_directory = launch("task=evaluate", "data=file", "data.dt=0.1", *files)
    metrics = json.loads((output_directory / "metrics.json").read_text(encoding="utf-8"))
    assert metrics["rmse"]["a"] < 3 * math.degrees(1e-3)
