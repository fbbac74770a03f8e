import numpy as np
import pytest
import torch

import deepkoop as dk
from deepkoop.systems import Duffing, Linear, SecondOrder, VanDerPol, grid_starts

BOUNDS = [[-2, 2], [-2, 2]]


def test_fixed_points_have_correct_eigenvalues_and_shares(data, basins):
    sides = np.array([x[0, 0] > 0 for x in data.runs])
    assert [attractor.kind for attractor in basins.attractors] == ["point", "point"]
    for attractor, x, share in zip(
        basins.attractors, (-1, 1), (1 - sides.mean(), sides.mean()), strict=True
    ):
        np.testing.assert_allclose(attractor.points, [[x, 0]], atol=1e-3)
        np.testing.assert_allclose(attractor.rates, [-1, -2], atol=0.01)
        assert attractor.share == pytest.approx(share)
        assert not attractor.extrapolated
    np.testing.assert_array_equal(basins.labels, sides)
    assert basins.accuracy > 0.95


def test_saddle_separates_basins(basins):
    (saddle,) = basins.saddles
    np.testing.assert_allclose(saddle.point, [0, 0], atol=1e-3)
    np.testing.assert_allclose(saddle.rates, [1, -1], atol=0.01)
    assert saddle.between == (0, 1)


def test_assign_labels_new_points(basins, points):
    np.testing.assert_array_equal(basins.assign(points), points[:, 0] > 0)
    assert isinstance(basins.assign(torch.from_numpy(points)), torch.Tensor)
    assert basins.assign(points[:0]).shape == (0,)


def test_assign_leaves_outside_and_boundary_points_unclassified(basins):
    assert basins.assign([[3, 0], [1, -3], [1e200, 0], [0, 1]]).tolist() == [-1] * 4


def test_find_basins_excludes_repeller_in_one_dimension():
    starts = np.linspace(-2, 2, 21)[:, None]
    basins = dk.find_basins(dk.simulate(dk.System({"x": "x - x**3"}), starts, dt=0.1, steps=100))
    np.testing.assert_allclose([a.location for a in basins.attractors], [[-1], [1]], atol=1e-3)
    assert basins.labels.tolist() == [0] * 10 + [-1] + [1] * 10


def test_trajectories_ending_on_saddle_are_unclassified():
    starts = grid_starts([[-3, 3], [-1, 3]], 7)
    basins = dk.find_basins(dk.simulate(SecondOrder(), starts, dt=0.1, steps=150))
    np.testing.assert_array_equal(
        basins.labels, np.array([-1, 1, 0])[np.sign(starts[:, 0]).astype(int)]
    )


def test_find_basins_is_invariant_to_units_and_origin(data, basins, points):
    scale, shift = np.array([1e-5, 1e4]), np.array([3.0, -1e6])
    rescaled = dk.find_basins(dk.Trajectories(np.array(data.runs) * scale + shift, dt=10.0))
    np.testing.assert_array_equal(rescaled.assign(points * scale + shift), basins.assign(points))
    np.testing.assert_allclose(100 * rescaled.attractors[0].rates, [-1, -2], atol=0.01)


def test_cycle_has_correct_period_and_floquet_exponent(simulate_random):
    (cycle,) = dk.find_basins(simulate_random(VanDerPol(), BOUNDS, runs=20)).attractors
    assert cycle.kind == "cycle"
    assert cycle.period == pytest.approx(6.6632868593, rel=1e-5)
    np.testing.assert_allclose(cycle.rates, [-1.05938], rtol=1e-3)
    assert cycle.points[:, 0].max() == pytest.approx(2.00862, abs=1e-3)


def test_map_cycle_has_integer_period():
    runs = [np.linspace(0.1, 0.9, 30)]
    for _ in range(60):
        runs.append(3.2 * runs[-1] * (1 - runs[-1]))
    (cycle,) = dk.find_basins(dk.Trajectories(np.array(runs).T[..., None], dt=1)).attractors
    assert (cycle.kind, cycle.period) == ("cycle", 2)
    assert np.exp(2 * cycle.rates[0]) == pytest.approx(4 + 2 * 3.2 - 3.2**2, abs=1e-4)


def test_chaotic_attractor_has_correct_lyapunov_exponents(simulate_random):
    lorenz = {"x": "10*(y - x)", "y": "x*(28 - z) - y", "z": "x*y - 8*z/3"}
    data = simulate_random(lorenz, [[-20, 20], [-25, 25], [0, 50]], runs=10, steps=300, dt=0.02)
    (chaotic,) = dk.find_basins(data, dictionary=dk.Polynomials(5)).attractors
    assert chaotic.kind == "other"
    np.testing.assert_allclose(chaotic.rates.real, [0.906, 0, -14.57], atol=0.2)


def test_unreached_attractor_is_marked_extrapolated(simulate_random):
    data = simulate_random(Linear([[-0.1, 2], [-2, -0.1]]), [[1, 2], [1, 2]], runs=10, steps=40)
    (focus,) = dk.find_basins(data).attractors
    assert focus.extrapolated
    np.testing.assert_allclose(focus.rates, [-0.1 + 2j, -0.1 - 2j], atol=1e-6)


def test_find_basins_uses_delays_for_single_channel(simulate_random):
    runs = np.array(simulate_random(Duffing(), BOUNDS, runs=60, steps=300).runs)[..., :1]
    basins = dk.find_basins(dk.Trajectories(runs[:40], dt=0.1), delays=1)
    np.testing.assert_allclose([a.location for a in basins.attractors], [[-1], [1]], atol=1e-3)
    assert np.mean(basins.assign(runs[40:, :2]) == (runs[40:, -1, 0] > 0)) >= 0.9


def test_assign_is_accurate_under_noise(simulate_random, wells, points):
    data = simulate_random(wells, BOUNDS, noise=0.02)
    labels = dk.find_basins(data, dictionary=dk.Polynomials(5)).assign(points)
    assert np.mean(labels == (points[:, 0] > 0)) > 0.97
    assert not np.any(labels == (points[:, 0] < 0))


@pytest.mark.parametrize(
    ("equations", "bounds"),
    [
        ({"x": "v", "v": "-x"}, BOUNDS),
        ({"s": "-s*i", "i": "s*i - 0.3*i"}, [[0, 1], [0, 1]]),
    ],
)
def test_find_basins_raises_on_continuum(simulate_random, equations, bounds):
    with pytest.raises(dk.ContinuumError, match="continuum"):
        dk.find_basins(simulate_random(equations, bounds, runs=12, steps=60, dt=0.5))


def test_find_basins_raises_on_diverging_trajectories(simulate_random):
    with pytest.raises(dk.DeepKoopError, match="No attractor"):
        dk.find_basins(simulate_random({"x": "x", "y": "-y"}, BOUNDS, steps=20))


def test_find_basins_reports_steady_states_of_unpredictable_data():
    random = np.random.default_rng(0)
    faces = random.integers(3, size=60)
    runs = np.repeat(np.eye(3)[faces][:, None, :2], 40, axis=1)
    runs[:, :25] = random.uniform(-1, 2, (60, 25, 2))
    with pytest.warns(dk.AccuracyWarning, match="assign is unreliable"):
        basins = dk.find_basins(dk.Trajectories(runs, dt=1), dictionary=dk.RBF(20))
    np.testing.assert_array_equal(basins.labels, 2 - faces)
    assert basins.accuracy < 0.6


def test_label_uses_final_states(simulate_random, wells, basins):
    others = simulate_random(wells, BOUNDS, runs=10, steps=5, seed=3)
    assert basins.label(others).tolist() == [x[0, 0] > 0 for x in others.runs]
    assert basins.label(dk.Trajectories(np.full((20, 2), 0.5), dt=0.1)).tolist() == [-1]


def test_find_basins_uses_and_checks_given_model(data, basins):
    assert dk.find_basins(data, model=basins.model).model is basins.model
    with pytest.raises(dk.DataError, match="dt"):
        dk.find_basins(dk.Trajectories(data.runs, dt=0.2), model=basins.model)
    with pytest.raises(dk.ArgumentError, match="either `model`"):
        dk.find_basins(data, model=basins.model, delays=1)


def test_basins_survive_save_and_load(basins, points, tmp_path):
    dk.save(basins, tmp_path / "basins.ckpt")
    loaded = dk.load(tmp_path / "basins.ckpt")
    np.testing.assert_array_equal(loaded.assign(points), basins.assign(points))
    assert repr(loaded) == repr(basins)


def test_weak_damping_under_noise_is_not_continuum(simulate_random):
    damped = {"x": "v", "v": "-x - 0.02*v"}
    data = simulate_random(damped, BOUNDS, runs=6, steps=300, dt=0.2, noise=0.03)
    (focus,) = dk.find_basins(data, dictionary=dk.Identity()).attractors
    assert focus.rates[0].real == pytest.approx(-0.01, rel=0.1)


def test_steady_states_override_inaccurate_model(data):
    with pytest.warns(dk.AccuracyWarning, match="assign is unreliable"):
        basins = dk.find_basins(data, dictionary=dk.Monomials(2))
    np.testing.assert_allclose(
        [a.location for a in basins.attractors], [[-1, 0], [1, 0]], atol=1e-3
    )
    assert np.isnan(basins.attractors[0].rates).all()


def test_find_basins_refits_on_steady_state_mismatch(simulate_random):
    square = "(x**2 + y**2)"
    growth = f"-(1 - {square})*(4 - {square})/(4 + {square}**2)"
    nested = dk.System({"x": f"{growth}*x - y", "y": f"{growth}*y + x"})
    outer = simulate_random(nested, [[1.2, 2.2], [-1, 1]], runs=8, steps=200, noise=0.02)
    inner = simulate_random(nested, [[0.5, 0.6], [0, 0.1]], runs=1, steps=200, noise=0.02)
    basins = dk.find_basins(dk.Trajectories([*outer.runs, *inner.runs], outer.dt))
    assert sorted(attractor.kind for attractor in basins.attractors) == ["cycle", "point"]
    np.testing.assert_allclose(basins.attractors[basins.labels[-1]].location, 0, atol=0.02)


def test_converging_trajectories_override_model_repeller(simulate_random):
    square = "(x**2 + y**2)"
    inner, outer = f"-(1 - {square})*(4 - {square})/(4 + {square}**2)", f"(4 - {square})/4"
    nested, ring = ({"x": f"{g}*x - y", "y": f"{g}*y + x"} for g in (inner, outer))
    model = dk.fit(simulate_random(ring, BOUNDS, runs=60, steps=30), dictionary=dk.Polynomials(7))
    data = simulate_random(nested, BOUNDS, runs=60, steps=200)
    with pytest.warns(dk.AccuracyWarning, match="where the model repels"):
        basins = dk.find_basins(data, model=model)
    kinds = np.array([attractor.kind for attractor in basins.attractors])
    assert sorted(kinds) == ["cycle", "point"]
    inside = [np.hypot(*x[0]) < 1 for x in data.runs]
    np.testing.assert_array_equal(kinds[basins.labels] == "point", inside)
    assert kinds[basins.assign([[0.5, 0.5], [0, -1.2]])].tolist() == ["point", "cycle"]


def test_trajectories_starting_on_repeller_do_not_make_it_attractor():
    starts = np.append(np.linspace(-2, 2, 20), [0, 0, 0])[:, None]
    basins = dk.find_basins(dk.simulate(dk.System({"x": "x - x**3"}), starts, dt=0.1, steps=100))
    assert len(basins.attractors) == 2
    assert basins.labels[-3:].tolist() == [-1] * 3


def test_short_noisy_trajectories_near_repeller_do_not_make_it_attractor(simulate_random):
    wells = {"x": "x - x**3 + 0.2*y", "y": "y - y**3 - 0.2*x"}
    data = simulate_random(wells, BOUNDS, runs=1000, steps=10, noise=0.1)
    assert len(dk.find_basins(data, dictionary=dk.Polynomials(5)).attractors) == 4
