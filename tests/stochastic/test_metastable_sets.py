"""Slow modes and metastable sets, against exact generators."""

import numpy as np
import pytest
from matplotlib import pyplot
from scipy.linalg import expm
from scipy.signal import lfilter

import deepkoop as dk
from deepkoop.basins.rate_matrix import Kinetics, count_transitions


def test_double_well_has_trusted_slow_modes(well_model):
    spectrum = well_model.spectrum
    assert spectrum.trusted[:3].all()
    assert (np.abs(spectrum.rates[1:3] - [-0.1136, -1.23]) < 3 * spectrum.rate_errors[1:3]).all()
    assert well_model.noise is None
    analysis = well_model.lag_analysis
    predicted = spectrum.multipliers[1] ** analysis.horizons
    errors = np.abs(analysis.correlations[:, 0] - predicted)
    assert (errors < 3 * analysis.correlation_errors[:, 0]).all()


def test_predict_is_conditional_mean(well_model, langevin):
    paths = langevin(lambda x: x - x**3, 0.6, np.full((5000, 1), 0.5), 0.25, 40, seed=1)
    assert well_model.predict([[0.5]], 40)[0] == pytest.approx(paths.mean(axis=0), abs=0.06)


def test_units_do_not_change_rates(well_data, well_model):
    scaled = dk.Trajectories(1e4 * np.array(well_data.runs) + 3e5, dt=0.25)
    assert dk.fit(scaled).spectrum.rates[1:4] == pytest.approx(well_model.spectrum.rates[1:4], 1e-5)


def test_double_well_has_symmetric_kinetics(well_sets):
    assert [x.kind for x in well_sets.attractors] == ["metastable"] * 2
    kinetics = well_sets.kinetics
    expected = 0.1136 / 2 * np.array([[-1, 1], [1, -1]])
    assert (np.abs(well_sets.transition_rates - expected) < 3 * kinetics.rate_errors).all()
    assert (np.abs(well_sets.stationary_weights - 0.5) < 3 * kinetics.weight_errors).all()
    assert well_sets.mean_first_passage_times[0, 1] == pytest.approx(2 / 0.1136, rel=0.15)
    memberships = well_sets.compute_memberships([[-1.0], [0.0], [1.0], [9.0]])
    assert memberships[:3, 1] == pytest.approx([0, 0.5, 1], abs=0.05)
    assert np.isnan(memberships[3]).all()
    assert well_sets.assign([[-0.3], [0.3], [9.0]]).tolist() == [0, 1, -1]


def test_few_coarse_trajectories_give_two_sets(double_well):
    data = dk.Trajectories(double_well(0.8, (5, 399, 1), dt=0.5), dt=0.5)
    sets = dk.find_basins(data)
    assert [x.location[0] for x in sets.attractors] == pytest.approx([-1, 1], abs=0.1)
    assert sets.label(data).tolist() == sets.labels.tolist() == [x[-1, 0] > 0 for x in data.runs]


def test_four_wells_through_sensors_give_four_sets(double_well):
    rng = np.random.default_rng(0)
    weights, offsets = rng.normal(size=(2, 40)), rng.normal(size=40)
    values = np.tanh(double_well(0.55, (60, 200, 2)) @ weights + offsets)
    sets = dk.find_basins(dk.Trajectories(rng.normal(values, 0.01), dt=0.25))
    corners = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]])
    assert sorted(sets.assign(np.tanh(corners @ weights + offsets))) == [0, 1, 2, 3]
    assert np.median(sets.model.noise) == pytest.approx(0.01, rel=0.7)


def test_irreversible_jumps_on_circle_give_their_rates():
    rng = np.random.default_rng(0)
    wells = np.cumsum(rng.random((10, 2000)) < 0.02, axis=1) % 3
    angles = rng.normal(120 * wells, 12) % 360
    sets = dk.find_basins(dk.Trajectories(angles[..., None], dt=1.0, periods={0: "degrees"}))
    order = sets.assign([[0.0], [120.0], [240.0]])
    expected = 0.02 * (np.roll(np.eye(3), 1, axis=1) - np.eye(3))
    assert sets.transition_rates[order][:, order] == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("is_reflected", [False, True])
def test_diffusion_in_one_region_is_one_set(is_reflected):
    noise = np.random.default_rng(0).normal(size=(10, 2000, 1))
    # Between reflecting walls, the eigenvalues -(pi k sigma)^2 / 2 have a gap of four.
    walk, expected = np.abs(0.1 * noise.cumsum(axis=1) % 2 - 1), -((0.1 * np.pi) ** 2) / 2
    if not is_reflected:
        walk, expected = lfilter([1], [1, -0.8], noise, axis=1), np.log(0.8)
    (attractor,) = dk.find_basins(dk.Trajectories(walk, dt=1.0)).attractors
    assert attractor.kind == "metastable"
    assert abs(attractor.rates[0] - expected) < 3 * attractor.rate_errors[0] < 0.15 * -expected


def test_unobserved_transitions_get_rate_bounds(double_well):
    states = double_well(0.2, (30, 300, 1))[:, 20:]
    sets = dk.find_basins(dk.Trajectories(states, dt=0.25))
    times = 0.25 * 280 * np.bincount(states[:, -1, 0] > 0)
    assert not sets.transition_rates.any()
    assert sets.kinetics.rate_bounds[[0, 1], [1, 0]] == pytest.approx(-np.log(0.05) / times, 0.01)
    assert np.isnan(sets.stationary_weights).all()
    assert sets.mean_first_passage_times[0, 1] == np.inf
    assert "not observed" in repr(sets)


def test_kinetics_of_chain_match_closed_form():
    generator = np.array([[-1.0, 1, 0], [2, -3, 1], [0, 4, -4]])
    counts = 100 * generator.clip(0).astype(int)
    kinetics = Kinetics.from_matrices(
        np.stack([expm(0.1 * generator)] * 2), counts, 100 + np.zeros(3), 0.1
    )
    assert kinetics.rates == pytest.approx(generator)
    assert kinetics.weights == pytest.approx(np.array([8, 4, 1]) / 13)
    assert kinetics.passage_times[0] == pytest.approx([0, 1, 4])


def test_transition_counts_ignore_recrossings_and_trajectory_ends():
    cores = np.array([0, -1, 0, -1, 1, 1, 0, 0])
    assert count_transitions(cores, np.array([6, 2]), 2).tolist() == [[0, 1], [0, 0]]


def test_stitch_gives_operator_for_each_set(well_data, well_sets):
    stitched = dk.stitch(well_data, basins=well_sets)
    means = [np.concatenate(x.runs).mean() for x in well_sets.split_trajectories(well_data)]
    assert stitched.predict([[-0.4], [1.5]], 100)[:, -1, 0] == pytest.approx(means, abs=0.05)
    assert len(stitched.spectrum.unit_multipliers()) == 2


def test_deterministic_model_of_hopping_data_is_refitted(well_data):
    data = well_data.select(range(10))
    model = dk.fit(data, dictionary=dk.RBF(8), ridge=1e-8)
    with pytest.warns(dk.AccuracyWarning, match="stochastic model was fitted"):
        assert len(dk.find_basins(data, model=model).attractors) == 2


def test_stochastic_model_of_other_data_is_refitted(well_model, double_well):
    data = dk.Trajectories(50 + double_well(0.6, (20, 300, 1), seed=1), dt=0.25)
    with pytest.warns(dk.AccuracyWarning, match="the data that `model` was fitted to"):
        sets = dk.find_basins(data, model=well_model)
    assert [x.location[0] for x in sets.attractors] == pytest.approx([49, 51], abs=0.1)


@pytest.mark.parametrize(
    ("rates", "noise"), [((0.02, 0.06), 0.0), ((0.02, 0.06), 0.25), ((0.01, 0.3), 0.05)]
)
def test_two_level_switch_gives_its_rates(rates, noise):
    rng = np.random.default_rng(0)
    durations = rng.geometric(rates, (300, 2)).ravel()
    levels = rng.normal(np.repeat(np.arange(600) % 2, durations), noise)
    sets = dk.find_basins(dk.Trajectories(levels, dt=1.0))
    expected = -np.log(1 - sum(rates)) * np.array(rates) / sum(rates)
    assert sets.transition_rates[[0, 1], [1, 0]] == pytest.approx(expected, rel=0.2)
    assert sets.delays == 0


def test_sets_can_be_saved_and_plotted(well_sets, tmp_path):
    dk.save(well_sets, tmp_path / "sets.ckpt")
    loaded = dk.load(tmp_path / "sets.ckpt")
    assert (repr(loaded), repr(loaded.model)) == (repr(well_sets), repr(well_sets.model))
    assert len(dk.plot(loaded).subfigs) == 3
    pyplot.close("all")
